"""Ready-made tasks, a package each. docs/contributing.md says what one must have."""
