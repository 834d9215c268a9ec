"""--objective grpo: the model learns from the rewards of the answers that it samples."""
