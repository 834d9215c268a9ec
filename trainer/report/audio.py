"""A sound to log, as a WAV file."""

import io
import wave
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

_MOST_CHANNELS = 8


class Audio(NamedTuple):
    wav: bytes
    rate: int
    channels: int
    frames: int


def as_audio(value: Any) -> Audio | None:
    """Of (samples, rate), or of the dict in which `datasets` keeps those. Floats lie between -1 and 1."""
    if isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys():
        value = np.asarray(value["array"]), value["sampling_rate"]
    is_a_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Integral)
    if not is_a_pair or getattr(value[0], "ndim", 0) not in (1, 2):
        return None
    given = torch.as_tensor(value[0].copy() if isinstance(value[0], np.ndarray) else value[0]).detach().cpu()
    samples = given.float() if given.is_floating_point() else given / torch.iinfo(given.dtype).max
    samples = samples[:, None] if samples.ndim == 1 else samples.T if len(samples) <= _MOST_CHANNELS else samples
    with wave.open(wav := io.BytesIO(), "wb") as file:
        file.setparams((samples.shape[1], 2, int(value[1]), 0, "NONE", ""))
        file.writeframes((samples.nan_to_num().clamp(-1, 1) * 32767).round().short().numpy().tobytes())
    return Audio(wav.getvalue(), int(value[1]), samples.shape[1], len(samples))
