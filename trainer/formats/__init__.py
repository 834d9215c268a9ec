"""What reads the files of older releases. Every other module knows today's format only."""
