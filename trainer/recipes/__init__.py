"""Ready-made tasks: each is a config and a `build`, and none has a loop."""
