"""How the processes are arranged under FSDP: each replica of the model is cut into shards, one for each process."""

import os
from typing import Any, NamedTuple

from accelerate import ParallelismConfig

from trainer.errors import InputError
from trainer.process.launcher import env_flag, number

_REFUSED = {"tp": "tensor", "cp": "context", "sp": "sequence", "pp": "pipeline"}


class Mesh(NamedTuple):
    """This process's place. Data is divided by the process index, which is a shard's only if there is one replica."""

    shard: int = 0
    shards: int = 1
    replica: int = 0
    replicas: int = 1

    @staticmethod
    def of(sharded: Any) -> "Mesh":
        """Of a tensor that FSDP has cut."""
        mesh, last = sharded.device_mesh, sharded.device_mesh.ndim - 1
        replicas = (mesh.get_local_rank(0), mesh.size(0)) if last else ()
        return Mesh(mesh.get_local_rank(last), mesh.size(last), *replicas)


def asked_parallelism(strategy: str) -> ParallelismConfig | None:
    """The launcher's parallelism_config, which may ask for HSDP and nothing else."""
    if not env_flag("ACCELERATE_USE_PARALLELISM_CONFIG"):
        return None
    for key, kind in _REFUSED.items():
        if _size(key) > 1:
            raise InputError(
                f"{kind} parallelism (parallelism_config_{key}_size) is not supported. Use "
                "accelerate_configs/fsdp.yaml or hsdp.yaml"
            )
    replicas, shards, processes = _size("dp_replicate"), _size("dp_shard"), int(os.environ.get("WORLD_SIZE", 1))
    if strategy != "FSDP" or shards == 1:
        raise InputError(
            "parallelism_config is for HSDP, which needs FSDP and a dp_shard_size above 1. Use "
            "accelerate_configs/hsdp.yaml, or ddp.yaml for replicas alone"
        )
    if replicas * shards != processes:
        raise InputError(
            f"{replicas} replica(s) of {shards} shards need {replicas * shards} processes, and there are {processes}. "
            "Give the launcher --parallelism_config_dp_replicate_size and --parallelism_config_dp_shard_size to fit"
        )
    return ParallelismConfig(dp_replicate_size=replicas, dp_shard_size=shards)


def _size(key: str) -> int:
    return number(os.environ.get(f"PARALLELISM_CONFIG_{key.upper()}_SIZE"), int) or 1
