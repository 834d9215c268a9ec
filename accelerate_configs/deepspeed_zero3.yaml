# DeepSpeed ZeRO-3: weights, gradients and optimizer state are sharded. Needs the deepspeed extra.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2  # one for each GPU; the launcher's --num_processes overrides it
mixed_precision: bf16  # the launcher's `--mixed_precision no` gives fp32
deepspeed_config:  # accumulation and clipping come from the trainer's flags
  zero_stage: 3
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
