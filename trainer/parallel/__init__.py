"""All that differs between one process, DDP, FSDP and DeepSpeed, behind one `Strategy` protocol."""
