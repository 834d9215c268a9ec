"""mpirun's and DeepSpeed's variables in the words of torchrun, which is all that the rest of the trainer reads."""

import os

from trainer.errors import InputError

# Open MPI, MPICH with Intel MPI, MVAPICH, and Slurm's PMI
_OF_MPI = {
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"),
    "LOCAL_WORLD_SIZE": (
        *("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"),
    ),
}
MPI_VARIABLES = [name for names in _OF_MPI.values() for name in names]


def missing_variables() -> dict[str, str]:
    """Those that torchrun would have set, and this launcher has under other names."""
    found = {}
    for ours, theirs in _OF_MPI.items():
        if value := next(filter(None, map(os.environ.get, theirs)), None):
            found[ours] = value
    if "TORCHELASTIC_RUN_ID" in os.environ:  # it may itself have been started by srun or mpirun
        return {}
    if "LOCAL_SIZE" in os.environ and "CROSS_RANK" in os.environ:  # DeepSpeed's
        found = {"LOCAL_WORLD_SIZE": os.environ["LOCAL_SIZE"]}
    elif found.get("WORLD_SIZE", "1") == "1":
        return {}
    elif "MASTER_ADDR" not in os.environ and found.get("LOCAL_WORLD_SIZE") != found["WORLD_SIZE"]:
        raise InputError(
            "under MPI on several machines, the processes need the first machine's name. Give mpirun "
            "`-x MASTER_ADDR=HOST`, or `-genv MASTER_ADDR HOST` if it is MPICH's or Intel's"
        )
    else:
        found |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    return {name: value for name, value in found.items() if name not in os.environ}
