# DDP over several machines. Run the same command on each, with its own --machine_rank and the first one's
# --main_process_ip. The trainer's --out must be on a disk that they all share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2  # over all machines together
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16  # the launcher's `--mixed_precision no` gives fp32
