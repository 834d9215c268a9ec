"""Which examples each step sees, and how they become batches."""

WEIGHTS, SOURCE = "weights", "source "
"""Among a run's fingerprints, the key of a mixture's shares, and the start of each source's key."""
