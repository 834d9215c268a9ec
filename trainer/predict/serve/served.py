"""The model behind the page and the API. It runs in one thread, where answers take turns token by token."""

import asyncio
import io
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from trainer.errors import InputError
from trainer.predict.remedies import remedies_after_training
from trainer.predict.sampling import Answer, Sampling

T = TypeVar("T")
MOST_BYTES = 20 << 20
MOST_INPUTS = 256
MOST_CHARACTERS = 200_000
MOST_TOKENS = 4096
_ANSWERS_AT_ONCE = 8
"""Each holds its keys and values. Further ones wait."""


@dataclass
class Reply:
    """As far as it has come. Its text only ever grows."""

    answer: Answer
    text: str = ""
    has_stopped: bool = False
    """By itself or at one of the stop texts, and not for lack of room."""


class Served:
    def __init__(self, predictor: Any, name: str) -> None:
        self.predictor, self.name = predictor, name
        self._thread = ThreadPoolExecutor(1)
        self._places = asyncio.Semaphore(_ANSWERS_AT_ONCE)

    async def _in_turn(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, torch.inference_mode()(work))

    async def label(self, inputs: Sequence[Any]) -> tuple[list[dict[str, Any]], list[str]]:
        """The predictions, and the remarks that `trainer predict` would print, as on a category that is new."""
        if not 1 <= len(inputs) <= MOST_INPUTS:
            raise InputError(f"there are {len(inputs):,} inputs. Send 1 to {MOST_INPUTS} at a time")
        checked = [self._as_data(given) for given in inputs]

        def work() -> tuple[list[dict[str, Any]], list[str]]:
            with redirect_stdout(io.StringIO()) as remarks, remedies_after_training():
                rows = list(self.predictor.predict(checked, self.predictor.config, Sampling()))
            return [{k: v for k, v in row.items() if k != "input"} for row in rows], remarks.getvalue().splitlines()

        return await self._in_turn(work)

    def _as_data(self, given: Any) -> Any:
        if not isinstance(given, bytes):
            _refuse_long(given)
        return self.predictor.from_a_request(given)

    async def reply(self, given: Any, sampling: Sampling, stop_texts: Sequence[str] = ()) -> AsyncGenerator[Reply]:
        """Yields once the prompt has been accepted, and after each token. Closing it ends the work."""
        given = self._as_data(given)
        if sampling.max_tokens > MOST_TOKENS:
            raise InputError(f"max_tokens is {sampling.max_tokens:,}. Ask for at most {MOST_TOKENS:,}")
        (answer,), steps = await self._in_turn(lambda: self.predictor.start([self.predictor.prompt(given)], sampling))
        yield (reply := Reply(answer))

        def step() -> str:
            next(steps)
            return str(self.predictor.text(answer.tokens))

        async with self._places:
            while answer.is_open and not reply.has_stopped:
                text = await self._in_turn(step)
                ends = [text.index(stop) for stop in stop_texts if stop in text]
                reply.has_stopped = answer.has_stopped or bool(ends)
                reply.text = text[: min(ends)] if ends else _settled(text, stop_texts) if answer.is_open else text
                yield reply


def _settled(text: str, stop_texts: Sequence[str]) -> str:
    """Without half a character, or what may turn out to begin a stop text."""
    text = text.rstrip("\ufffd")
    begun = (n for stop in stop_texts for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)]


def _refuse_long(given: Any) -> None:
    if (length := len(str(given))) > MOST_CHARACTERS:
        raise InputError(f"the input has {length:,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it")
