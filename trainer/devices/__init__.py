"""All that differs between CPUs and GPUs: memory, precision, and the kernels that layers use."""
