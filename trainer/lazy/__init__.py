"""Tensors that get their memory only when a process needs its shard of them."""
