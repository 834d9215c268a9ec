"""What an answer is worth: by the data's own answer, by a function of the user's, or by a reward model."""

import ast
import json
import math
import re
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import trainer
from trainer import InputError
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.grpo.prompts import Prompt
from trainer.recipes.kit import ExactMatch, compiled, digest, quiet, setting

Reward = Callable[[Prompt, list[str]], list[float]]
"""For one prompt's answers."""


def matching_for(config: FinetuneConfig, predictor: Any) -> ExactMatch | None:
    return None if config.reward else ExactMatch(predictor, compiled(config.answer_pattern), 1, 1)


def reward_for(config: FinetuneConfig, predictor: Any, for_training: bool) -> tuple[Reward, str]:
    """With its fingerprint, since a file or a run may change under its name."""
    if matching := matching_for(config, predictor):
        return partial(_by_the_answer, matching), "the data's answer"
    assert config.reward
    if (named := re.fullmatch(r"(.+\.py)(?::(\w+))?", config.reward)) is None:
        return partial(_by_a_model, trained := _reward_model(config.reward)), f"weights {digest([trained.weights])}"
    if not for_training:
        raise InputError(f"this run's reward is the code in {named[1]}, which only its command runs. Give --data")
    function = _function_in(file := Path(named[1]), named[2])
    code = ast.unparse(ast.parse(file.read_bytes()))  # without comments and layout
    return partial(_by_a_function, config.reward, function), f"code {digest([code])}"


def _by_the_answer(matching: ExactMatch, prompt: Prompt, answers: list[str]) -> list[float]:
    right = matching.answer_in(prompt.answer or "")
    return [float(matching.answer_in(answer) == right) for answer in answers]


def _function_in(file: Path, name: str | None) -> Callable[[str, Any], Any]:
    if not file.is_file():
        raise InputError(f"--reward names {file}, and there is no such file. Check the path")
    with setting(sys, "path", [str(file.resolve().parent), *sys.path]):
        names = runpy.run_path(str(file))
    if not callable(function := names.get(name or "")):
        raise InputError(
            f"{file} has no function {name or 'named'}. Give --reward {file}:NAME, for def NAME(answer, row)"
        )
    return function


def _by_a_function(name: str, function: Callable[[str, Any], Any], prompt: Prompt, answers: list[str]) -> list[float]:
    rewards = []
    for answer in answers:
        facts = json.loads(prompt.facts)  # anew, since the function may change its row
        place = f"for {facts['where']} and the answer {answer[:200]!r}"
        try:
            rewards.append(float(reward := function(answer, facts["row"])))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"{name} has failed {place}: {cause}. Mend it, and add --allow-change") from error
        if not math.isfinite(rewards[-1]):
            raise InputError(f"{name} gave {reward} {place}. Let it be finite, and add --allow-change")
    return rewards


def _reward_model(place: str) -> Any:
    trained, chat = trainer.load(place), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    try:
        float(trained.predict(chat, max_tokens=1)[0]["value"])
    except (InputError, KeyError) as error:
        raise InputError(f"--reward {place} is no reward model. Train one with --objective reward") from error
    return trained


def _by_a_model(trained: Any, prompt: Prompt, answers: list[str]) -> list[float]:
    facts = json.loads(prompt.facts)
    with quiet():
        rows = trained.predict(*([*facts["messages"], {"role": "assistant", "content": answer}] for answer in answers))
    if not all(math.isfinite(row["value"]) for row in rows):
        raise InputError(f"the reward model's score for {facts['where']} is not finite. Train it again")
    return [row["value"] for row in rows]
