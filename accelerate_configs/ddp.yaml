# Each process holds the whole model and takes its share of the batch. The fastest choice when the model fits.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2  # one for each GPU; the launcher's --num_processes overrides it
mixed_precision: bf16  # the launcher's `--mixed_precision no` gives fp32
