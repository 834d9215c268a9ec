"""Samples a group of answers for each prompt, and makes them a batch with their advantages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.grpo.prompts import Prompt
from trainer.recipes.finetune.grpo.rewards import Reward
from trainer.recipes.kit import (
    CachedLogits,
    CausalBatches,
    Example,
    asked_strategy,
    default_device,
    seed_globals,
    to_device,
)

# A group whose rewards are all equal has a deviation of 0.
_LEAST_DEVIATION = 1e-4


@dataclass
class Rollouts:
    predictor: Any
    config: FinetuneConfig
    causal: CausalBatches
    reward: Reward

    def __call__(self, model: nn.Module, prompts: list[Prompt]) -> dict[str, Any]:
        groups = self.sample(model, prompts)
        rewards = []
        for prompt, group in zip(prompts, groups, strict=True):
            seed_globals(prompt.seed or 0)  # for a reward that draws
            rewards.append(self.reward(prompt, list(map(self._text, group))))
        return self.batch_of(prompts, groups, torch.tensor(rewards, dtype=torch.float64))

    def batch_of(self, prompts: list[Prompt], groups: list[list[list[int]]], rewards: Tensor) -> dict[str, Any]:
        """`rewards` has a row for each group."""
        examples = [
            Example(tokens := np.append(prompt.tokens, answer), np.arange(len(tokens)) >= len(prompt.tokens))
            for prompt, group in zip(prompts, groups, strict=True)
            for answer in group
        ]
        deviations = rewards.std(1, keepdim=True) if rewards.shape[1] > 1 else 0
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (deviations + _LEAST_DEVIATION)
        batch = self.causal.collate(examples) | {"advantages": advantages.flatten().float()}
        cut_off = sum(answer[-1] not in self.predictor.stops for group in groups for answer in group)
        sums = {"reward": float(rewards.sum()), "answer_tokens": len(batch["targets"]), "cut_off": cut_off}
        return {**to_device(batch, self._device), "figures": {name: (own, len(examples)) for name, own in sums.items()}}

    @property
    def _device(self) -> torch.device:
        """Offloaded weights lie elsewhere than the batches."""
        return default_device() if dist.is_initialized() else self.predictor.device

    def sample(self, model: nn.Module, prompts: list[Prompt]) -> list[list[list[int]]]:
        """Each answer has its stop token, unless it was cut off."""
        is_greedy, stops = prompts[0].seed is None, self.predictor.stops
        size, starts = 1 if is_greedy else self.config.group_size, [prompt.tokens.tolist() for prompt in prompts]
        rooms = [min(self.config.answer_tokens, self.predictor.longest - len(start)) for start in starts]
        shape = (size, self.config.answer_tokens)
        draws = np.concatenate([np.random.RandomState(divmod(own.seed or 0, 2**32)).rand(*shape) for own in prompts])
        answers: list[list[int]] = [[] for _ in draws]
        with _in_step(model, self._device) as call:
            next_logits, unfinished = CachedLogits(call, self.predictor.base, self._device), list(range(len(answers)))
            logits = next_logits.fan_out(starts, size)
            for place in range(self.config.answer_tokens):
                tokens = logits.argmax(1) if is_greedy else _drawn(logits, torch.from_numpy(draws[unfinished, place]))
                for number, token in zip(unfinished, tokens.tolist(), strict=True):
                    answers[number].append(token)
                unfinished = [at for at in unfinished if answers[at][-1] not in stops and place + 1 < rooms[at // size]]
                if not unfinished:
                    break
                logits = next_logits({at: starts[at // size] + answers[at] for at in unfinished})
        return [answers[first : first + size] for first in range(0, len(answers), size)]

    def _text(self, answer: list[int]) -> str:
        known = len(self.predictor.tokenizer)  # a head may have spare rows
        return str(self.predictor.text([own for own in answer if own not in self.predictor.stops and own < known]))

    def preview(self, model: nn.Module, prompts: list[Prompt]) -> dict[str, str]:
        answers = list(map(self._text, self.sample(model, [first := replace(prompts[0], seed=0)])[0]))
        scored = (f"[{reward:g}] {answer}" for reward, answer in zip(self.reward(first, answers), answers, strict=True))
        return {"sample": "\n\n".join([self.predictor.text(first.tokens.tolist()), *scored])}


def _drawn(logits: Tensor, uniform: Tensor) -> Tensor:
    """By the inverse of each row's distribution. On the CPU, since a GPU has no deterministic running sum."""
    sums = logits.float().nan_to_num().softmax(1).cpu().cumsum(1)
    tokens = torch.searchsorted(sums, uniform.float()[:, None] * sums[:, -1:], right=True)
    return tokens[:, 0].clamp(max=sums.shape[1] - 1)


@contextmanager
def _in_step(model: nn.Module, device: torch.device) -> Iterator[Callable[..., Any]]:
    """A sharded model needs every process for each pass. So one that is done goes on with empty passes."""
    if not dist.is_initialized() or asked_strategy() not in ("FSDP", "DeepSpeed"):
        yield model
        return

    def any_is_busy(is_busy: bool) -> bool:
        dist.all_reduce(busy := torch.tensor(int(is_busy), device=device))
        return bool(busy)

    def call(**inputs: Any) -> Any:
        any_is_busy(True)
        return model(**inputs)

    yield call
    while any_is_busy(False):
        model(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=device), use_cache=False)
