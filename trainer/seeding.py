"""Seeds derived from where something stands in the run, and the state of the global generators."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on these parts only, on any machine and in any release."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def derive_each(*parts: int | str, last: range) -> np.ndarray:
    """`derive(*parts, number)` for each number of `last`, several times as fast."""
    prefix, digests = hashlib.blake2b("/".join(map(str, (*parts, ""))).encode(), digest_size=8), []
    for number in last:
        (own := prefix.copy()).update(b"%d" % number)
        digests.append(own.digest())
    return (np.frombuffer(b"".join(digests), "<u8") >> np.uint64(1)).astype(np.int64)


def permutation(size: int, *parts: int | str) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState(divmod(derive(*parts), 2**32)).permutation(size)


def permuted(places: np.ndarray, size: int, *parts: int | str) -> np.ndarray:
    """These entries of a permutation that is never made whole: a Feistel cipher, repeated until it lands in range."""
    half = np.uint64(max((size - 1).bit_length() + 1, 8) // 2)
    keys, mask = [np.uint64(derive(*parts, turn)) for turn in range(6)], (np.uint64(1) << half) - np.uint64(1)
    values, waiting = places.astype(np.uint64), np.arange(len(places))
    while len(waiting):
        left, right = values[waiting] >> half, values[waiting] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> (np.uint64(64) - half)
        values[waiting] = left << half | right
        waiting = waiting[values[waiting] >= size]
    return values.astype(np.int64)


def seed_globals(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed visits every backend and takes 200 times as long.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def global_state(device: torch.device = CPU) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_global_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def borrowed_globals(device: torch.device = CPU) -> Iterator[None]:
    """Whatever is drawn or seeded inside leaves no trace on the global generators."""
    state = global_state(device)
    try:
        yield
    finally:
        set_global_state(state, device)


@contextmanager
def watching_for_draws(device: torch.device = CPU) -> Iterator[list[str]]:
    """After the block, the list names the global generators that it has drawn from."""

    def states() -> dict[str, Any]:
        state = global_state(device)
        state["numpy"] = (state["numpy"][1].tobytes(), *state["numpy"][2:])
        return {name: own.numpy().tobytes() if isinstance(own, torch.Tensor) else own for name, own in state.items()}

    before, drawn = states(), list[str]()
    yield drawn
    drawn += [name for name, state in states().items() if state != before[name]]
