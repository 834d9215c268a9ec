# One process on the CPU, also where there is a GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_processes: 1
mixed_precision: "no"
