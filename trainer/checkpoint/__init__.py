"""Checkpoints and exported models on disk. docs/checkpoints.md describes the format."""
