"""An fsspec file system, and how long a store may fail."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from trainer.errors import InputError, TrainerError, number_from_env
from trainer.messages import warn
from trainer.process import progress
from trainer.storage.retries import diagnose

RENEWING_THREAD = "lease"
T = TypeVar("T")
_FIRST_PATIENCE_SECONDS, _LONGEST_WAIT_SECONDS = 15, 10


@dataclass
class Connection:
    system: Any
    has_answered: bool = False
    answered_at: float = -math.inf
    warned_at: float = -math.inf

    @property
    def protocols(self) -> set[str]:
        return {self.system.protocol} if isinstance(self.system.protocol, str) else set(self.system.protocol)

    @property
    def time_limit(self) -> dict[str, float]:
        """For a small request. The libraries' own waits and retries would add up to minutes on a store that hangs."""
        return {"timeout": min(max(_patience(), 5), 30)} if self.system.async_impl else {}

    def call(self, url: str, attempt: Callable[[], T]) -> T:
        """Tries again until the store has failed for TRAINER_STORE_SECONDS. One that never answered gets less time."""
        with progress.waiting_for(f"the store at {url}"):
            return self._call(url, attempt)

    def _call(self, url: str, attempt: Callable[[], T]) -> T:
        patience, failing_for, wait = _patience(), 0.0, 0.1
        while True:
            began = time.monotonic()
            try:
                result = attempt()
                self.has_answered, self.answered_at = True, time.monotonic()
                if threading.current_thread().name != RENEWING_THREAD:  # it goes on while the run stands still
                    progress.made()
                return result
            except (FileNotFoundError, FileExistsError):
                self.has_answered = True
                raise
            except TrainerError:
                raise
            except Exception as error:  # each store's library has errors of its own
                failure = diagnose(error)
            cause, took = failure.cause, time.monotonic() - began
            self.has_answered |= failure.status is not None
            if failure.kind == "denied":
                raise InputError(f"no access to {url}: {cause}. Check the credentials and their rights")
            if failure.kind == "lasting":
                raise InputError(f"the store refuses {url}: {cause}. Check the address and the store's endpoint")
            if failing_for:  # a transfer that broke off at its end was sound for most of its time
                failing_for += took if failure.is_a_timeout or not self.has_answered else min(took, patience / 10)
            if not self.has_answered and failing_for >= min(patience, _FIRST_PATIENCE_SECONDS):
                raise InputError(f"cannot reach {url}: {cause}. Check the address and the store's endpoint")
            if failing_for >= patience:
                raise TrainerError(
                    f"the store has failed for {patience:g} s at {url}: {cause}. Its checkpoints are untouched; give "
                    "the same command when it is back"
                )
            if self.has_answered and time.monotonic() - self.warned_at > 60:
                self.warned_at = time.monotonic()
                warn(f"the store fails at {url}: {cause}. It is tried again for {patience:g} s")
            time.sleep(wait := min(2 * wait, _LONGEST_WAIT_SECONDS))
            failing_for += wait


def _patience() -> float:
    return number_from_env("TRAINER_STORE_SECONDS", 300)
