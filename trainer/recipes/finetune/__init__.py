"""The `finetune` recipe: LoRA or full fine-tuning of a Hugging Face causal language model."""
