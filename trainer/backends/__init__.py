"""All that differs between one process, DDP, FSDP and DeepSpeed, and the library workarounds."""
