# One process on one GPU. If the batch does not fit, lower the trainer's --micro-batch-size.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
mixed_precision: bf16  # the launcher's `--mixed_precision no` gives fp32
