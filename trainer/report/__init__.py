"""Where figures go: the console, metrics.jsonl, TensorBoard and other trackers."""
