"""The model behind the page and the API. It runs in one thread, where answers take turns token by token."""

import asyncio
import io
import re
import threading
from collections.abc import AsyncGenerator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from trainer.errors import InputError
from trainer.parallel.blocks import repeated_blocks
from trainer.predict.predictor import PromptTooLong
from trainer.predict.remedies import remedies_after_training
from trainer.predict.sampling import Answer, Sampling

T = TypeVar("T")
MOST_BYTES = 20 << 20
MOST_INPUTS = 256
MOST_CHARACTERS = 200_000
MOST_TOKENS = 4096
_ANSWERS_AT_ONCE = 8
"""Each holds its keys and values. Further ones wait."""
_LOOK_SECONDS = 0.5


@dataclass
class Reply:
    """As far as it has come. Its text only ever grows."""

    answer: Answer
    text: str = ""
    has_stopped: bool = False
    """By itself or at one of the stop texts, and not for lack of room."""
    is_waiting: bool = False
    """For its turn, behind other answers."""


class _Abandoned(Exception):
    """Ends a pass through the model that nobody waits for any more."""


class Served:
    def __init__(self, predictor: Any, name: str, title: str) -> None:
        self.predictor, self.name, self.title = predictor, name, title
        # Prompts are tokenised apart, so that one is accepted or refused while the model reads another.
        self._thread, self._for_prompts = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._abandoned = threading.Event()
        """That of the answer that the model is at."""
        for block in repeated_blocks(predictor.model) if predictor.generates else ():
            for part in block.children():
                part.register_forward_pre_hook(self._give_up_if_abandoned)
        self._under_way = 0

    def _give_up_if_abandoned(self, *_: Any) -> None:
        if self._abandoned.is_set():
            raise _Abandoned

    async def _prompt(self, given: Any) -> list[int]:
        return await asyncio.wrap_future(self._for_prompts.submit(self.predictor.prompt, self._as_data(given)))

    async def takes(self, given: Any) -> bool:
        with suppress(InputError):
            return bool(await self._prompt(given))
        return False

    async def remark_on(self, given: Any) -> str:
        return str(self.predictor.remark_on(await self._prompt(given)))

    async def label(self, inputs: Sequence[Any]) -> tuple[list[dict[str, Any]], list[str]]:
        """The predictions, and the remarks that `trainer predict` would print, as on a category that is new."""
        if not 1 <= len(inputs) <= MOST_INPUTS:
            raise InputError(f"there are {len(inputs):,} inputs. Send 1 to {MOST_INPUTS} at a time")
        checked = [self._as_data(given) for given in inputs]

        def work() -> tuple[list[dict[str, Any]], list[str]]:
            with redirect_stdout(io.StringIO()) as said, redirect_stderr(said), remedies_after_training():
                rows = list(self.predictor.predict(checked, self.predictor.config, Sampling()))
            remarks = [line.removeprefix("warning: ") for line in said.getvalue().splitlines()]
            return [{name: value for name, value in row.items() if name != "input"} for row in rows], remarks

        return await asyncio.wrap_future(self._thread.submit(torch.inference_mode()(work)))

    def _as_data(self, given: Any) -> Any:
        if not isinstance(given, bytes):
            _refuse_long(given)
        return self.predictor.from_a_request(given)

    async def reply(self, given: Any, sampling: Sampling, stop_texts: Sequence[str] = ()) -> AsyncGenerator[Reply]:
        """Yields once the prompt has been accepted, after each token, and while it waits. Closing it ends the work."""
        if sampling.max_tokens > MOST_TOKENS:
            raise InputError(f"max_tokens is {sampling.max_tokens:,}. Ask for at most {MOST_TOKENS:,}")
        (answer,), steps = self.predictor.start([await self._prompt(given)], sampling)
        yield (reply := Reply(answer))
        abandoned, is_running = threading.Event(), threading.Event()

        @torch.inference_mode()
        def step() -> str:
            self._abandoned = abandoned
            is_running.set()
            with suppress(_Abandoned):
                next(steps)
            is_running.clear()
            return str(self.predictor.text(answer.tokens))

        while self._under_way >= _ANSWERS_AT_ONCE:
            reply.is_waiting = True
            yield reply
            await asyncio.sleep(_LOOK_SECONDS)
        self._under_way += 1
        try:
            while answer.is_open and not reply.has_stopped:
                job = asyncio.wrap_future(self._thread.submit(step))
                while not (await asyncio.wait([job], timeout=_LOOK_SECONDS))[0]:
                    reply.is_waiting = not is_running.is_set()
                    yield reply
                text = job.result()
                ends = [text.index(stop) for stop in stop_texts if stop in text]
                reply.has_stopped, reply.is_waiting = answer.has_stopped or bool(ends), False
                reply.text = text[: min(ends)] if ends else _settled(text, stop_texts) if answer.is_open else text
                yield reply
        finally:
            abandoned.set()
            self._under_way -= 1


def _settled(text: str, stop_texts: Sequence[str]) -> str:
    """Without half a character, or what may turn out to begin a stop text."""
    text = text.rstrip("\ufffd")
    begun = (n for stop in stop_texts for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)]


def _refuse_long(given: Any) -> None:
    if (length := len(str(given))) > MOST_CHARACTERS:
        raise PromptTooLong(too_long(length))


def too_long(length: int) -> str:
    return f"the input has {length:,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it"


def in_own_terms(error: Exception, labels: Mapping[str, str] | None = None) -> str:
    """A request has settings, and a page `labels` for them, where the command line has flags."""
    text = re.sub(r",? or [^,.]* --(?!max-tokens|temperature|top-[kp]|seed)[a-z][^,.]*", "", str(error))
    text = re.sub(r"--(max-tokens|temperature|top-[kp]|seed)\b", lambda flag: flag[1].replace("-", "_"), text)
    return re.sub(r"^\w+", lambda word: (labels or {}).get(word[0], word[0]), text)
