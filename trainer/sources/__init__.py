"""Finding and reading the files that the recipes train on. Every reader gives rows as dicts."""
