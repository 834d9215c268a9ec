"""What scripts/gpu-report runs."""
