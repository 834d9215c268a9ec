"""What surrounds training: check, profile, replay, inspect, new, and using a trained model."""
