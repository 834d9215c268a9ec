"""How the processes of a job find each other: after restarts, and on machines whose names resolve to loopback."""

import ipaddress
import os
import socket
import time
import uuid
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from trainer.config import Config, seconds
from trainer.errors import InputError
from trainer.messages import warn
from trainer.process.launcher import asked_strategy, env_flag, is_elastic
from trainer.process.progress import waiting_for

_PATIENCE = timedelta(days=7)  # it is the watchdog that gives up, and says why


def collective_timeout(config: Config) -> timedelta:
    """NCCL spins while it waits, so it keeps a limit. That comes well after the watchdog's, which names the cause."""
    stall = seconds(config.stall_timeout or 0, "stall_timeout")
    return min(_PATIENCE, timedelta(seconds=2 * stall + 120)) if 0 < stall < _PATIENCE.total_seconds() else _PATIENCE


def join_process_group(on_cpu: bool, with_host_tensors: bool, timeout: timedelta) -> None:
    """`with_host_tensors`: offloaded gradients are exchanged too, for their norm."""
    if dist.is_initialized():
        return
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    except ValueError as error:
        raise InputError(f"{error}. Start {asked_strategy()} with `accelerate launch` or torchrun") from error
    _warn_if_none_can_join()
    store = dist.PrefixStore(name_this_attempt(store, rank, size), store)
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < size:
        choose_gloo_interface(store, rank, size)
    device = torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator()
    assert device is not None
    backend = dist.get_default_backend_for_device(device)
    if with_host_tensors and backend in ("nccl", "xccl"):
        backend = f"cpu:gloo,{device.type}:{backend}"
    timeout = _PATIENCE if backend == "gloo" else timeout
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _warn_if_none_can_join() -> None:
    """A torchrun that shares its store announces its address only at the first meeting, so no latecomer finds it."""
    if is_elastic() and env_flag("TORCHELASTIC_USE_AGENT_STORE"):
        warn(
            "torchrun may fail when a machine joins this job later. Start it on every machine with "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
        )


def name_this_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that only these processes know, for their keys.

    torchrun's store outlives a restart, and still holds the dead ranks' addresses. Its count of restarts cannot tell
    attempts apart: each machine keeps its own, and one that joins does not raise it.
    """
    if rank:
        name = store.get(f"trainer/answer/{store.add('trainer/calls', 1)}").decode()
        store.add(f"{name}/arrived", 1)
        return name
    name, answered = uuid.uuid4().hex, 0
    while (arrived := 1 + store.add(f"{name}/arrived", 0)) < size:
        calls = store.add("trainer/calls", 0)
        for call in range(answered + 1, calls + 1):
            store.set(f"trainer/answer/{call}", name)
        answered = calls
        with waiting_for(f"{size - arrived} of the job's {size} processes to start"):
            time.sleep(0.02)
    return name


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """The one by which this machine reaches the others. gloo would go by its host name, which often means loopback."""
    address = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", address)
    if _is_loopback(address):  # this is the main machine, so it needs another's address to find its way out
        others = (store.get(f"address/{other}").decode() for other in reversed(range(size)))
        address = _address_towards(next((other for other in others if not _is_loopback(other)), address))
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_towards(host: str) -> str:
    """Connecting a UDP socket looks up the route, and sends nothing."""
    family, kind, _, _, target = min(socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0]).partition("%")[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
