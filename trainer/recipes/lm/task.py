import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer import InputError, deferred_init
from trainer.recipes.kit import (
    IGNORED,
    Earlier,
    Hints,
    RecipeTask,
    Sampling,
    Splits,
    choose_batches,
    inherited,
    listing,
    open_splits,
    read_recipe,
)
from trainer.recipes.lm import data, shards, stock_arch
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.predictor import LMPredictor
from trainer.recipes.lm.tokenizers import Characters, Pretrained, Tokenizer, saved_tokenizer


def build(config: LMConfig, earlier: Earlier | None = None) -> RecipeTask:
    config = replace(config, data=config.data or data.standard_library())
    if config.tokens is not None:
        config = replace(config, steps=config.steps_for_the_tokens(), tokens=None)
    splits = _open(config)
    if earlier and (recipe := inherited(config, earlier)):
        name, tokenizer = recipe["settings"]["tokenizer"], saved_tokenizer(earlier.assets, recipe)
        if config.tokenizer not in (None, name):
            raise InputError(f"the weights were trained with --tokenizer {name}. Drop --tokenizer {config.tokenizer}")
    else:
        name = config.tokenizer or _usual_tokenizer(config, splits)
        tokenizer = _new_tokenizer(name, splits, config)
        if earlier and splits and len(splits.train) > 1:
            tokenizer = _with_the_runs_characters(
                tokenizer, saved_tokenizer(earlier.assets, read_recipe(earlier.assets))
            )
    with deferred_init():
        predictor = LMPredictor(
            config := replace(config, tokenizer=name), tokenizer, earlier.assets if earlier else None
        )
    predictor.config = config = _with_usual_rates(config)
    return task_for(predictor, config, splits)


def _open(config: LMConfig) -> Splits | None:
    """None for files of tokens."""
    return None if shards.are_tokens(config) else open_splits(config, "text", by_line=config.lines)


def task_for(predictor: LMPredictor, config: LMConfig, splits: Splits | None = None) -> RecipeTask:
    tokenizer, splits = predictor.tokenizer, splits or _open(config)
    train_data, val_data = (
        data.load_data(splits, tokenizer, config) if splits else shards.load_shards(config, tokenizer)
    )
    separator = tokenizer.separator if config.within_documents else None
    task = RecipeTask(
        config=config,
        model=predictor.model,
        train_data=train_data,
        val_data=val_data,
        loss=_Loss(tokenizer, partial(_of_our_model, {} if separator is None else {"separator": separator})),
        transform=None if config.lines or (splits and config.streaming) else data.Shifted(config.context, config.seed),
        val_transform=data.Unchanged(),
        collate=data.Collate(1),
        count=data.count_targets,
        preview=partial(_preview, predictor),
        show=lambda tokens: tokenizer.decode(tokens.tolist()),
        assets=predictor.save,
        flops=_flops(predictor.model, config),
        hints=Hints(
            tokens=config.context,
            counts_tokens=True,
            validation_sums=("bits_per_byte",),
            suits_compiling=config.arch == "gpt",  # the compiler does not trace an LSTM
            collate_of_one_shape=data.Collate(config.context),
            uses_every_parameter=True,
        ),
    )
    if not config.is_stock:
        return task
    batches = choose_batches(predictor.model, config.context)
    has_experts = any(name.endswith("experts") for name, _ in predictor.model.named_modules())
    paths = {"variable-length attention": batches.with_varlen} if batches.suits_varlen(config.precision) else {}
    hints = replace(task.hints, suits_compiling=not has_experts, shapes_vary=True, fast_paths=paths)
    hints = replace(hints, collate_of_one_shape=None, uses_every_parameter=False)
    collate = stock_arch.Collate(batches, separator)
    return replace(task, loss=_Loss(tokenizer, batches), collate=collate, flops=None, hints=hints)


def _of_our_model(options: dict[str, int], model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"loss": model(batch["inputs"], targets=batch["targets"], **options)}


@dataclass
class _Loss:
    """Validation also gets bits per byte, which does not depend on how long the tokens are."""

    tokenizer: Tokenizer
    sums: Callable[[nn.Module, dict[str, Tensor]], dict[str, Any]]

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
        sums, targets = self.sums(model, batch), batch["targets"]
        if not model.training:
            counts = self._byte_counts.to(targets.device)[targets.clamp(min=0)] * (targets != IGNORED)
            sums["bits_per_byte"] = (sums["loss"] - sums.get("router_loss", 0)) / math.log(2), counts.sum()
        return sums

    @cached_property
    def _byte_counts(self) -> Tensor:
        return torch.tensor(self.tokenizer.byte_counts())


def _usual_tokenizer(config: LMConfig, splits: Splits | None) -> str:
    if config.is_stock and stock_arch.has_a_tokenizer(config.arch):
        return config.arch
    return "byte" if config.streaming and not _are_ids(splits, config) else "char"


def _are_ids(splits: Splits | None, config: LMConfig) -> bool:
    return splits is None or any(data.Documents.of(source, config).column == data.IDS for source in splits.all)


def _with_usual_rates(config: LMConfig) -> LMConfig:
    optimizer = config.optimizer or ("fast-muon" if config.arch == "gpt" else "adamw")
    if optimizer != "fast-muon":
        schedule: Any = config.schedule or ("constant" if config.cooldown else "cosine")
        lr = config.lr or (6e-4 if config.is_stock else 3e-3)
        return replace(config, optimizer=optimizer, lr=lr, schedule=schedule)
    # The spectral norm of a step grows with the root of the width.
    lr = round(1e-2 * min(1, 128 / config.width) ** 0.5, 4)
    return replace(config, optimizer=optimizer, lr=config.lr or lr, schedule=config.schedule or "trapezoid")


def _new_tokenizer(name: str, splits: Splits | None, config: LMConfig) -> Tokenizer:
    if name == "char":
        if splits is None or _are_ids(splits, config):
            raise InputError(
                "the data holds token ids, and nothing says what they stand for. Name the tokenizer that made them, "
                "as in --tokenizer openai-community/gpt2"
            )
        found = set().union(*(data.characters_in(source, config) for source in splits.all))
        return Characters("".join(sorted(found)) or " ")
    return Tokenizer() if name == "byte" else Pretrained(name)


def _with_the_runs_characters(new: Tokenizer, saved: Tokenizer) -> Tokenizer:
    """A resume may add a source or drop one, and the model's vocabulary stays."""
    if not (isinstance(new, Characters) and isinstance(saved, Characters)):
        return new
    if unknown := sorted(set(new.characters) - set(saved.characters)):
        raise InputError(
            f"the data now has characters that this run's vocabulary lacks: {listing(list(map(repr, unknown)))}. "
            "Nothing was changed. Take them out, or start a new run; --tokenizer byte takes any later source"
        )
    return saved


def _flops(model: nn.Module, config: LMConfig) -> float:
    """Six for each weight that multiplies, and attention over the whole context, as model FLOP/s are usually given."""
    named = model.named_parameters(remove_duplicate=False)
    weights = sum(p.numel() for name, p in named if p.ndim == 2 and name != "embedding.weight")
    attention = 12 * config.layers * config.width * config.context if config.arch == "gpt" else 0
    return 6 * weights + attention


def _preview(predictor: LMPredictor, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, str]:
    config, tokenizer, inputs = predictor.config, predictor.tokenizer, batch["inputs"]
    if config.lines:
        tries = (Sampling(min(config.context, 64), seed=seed) for seed in range(8))
        lines = (predictor.answers([[tokenizer.separator]], sampling, model, inputs.device)[0] for sampling in tries)
        return {"sample": "\n".join(tokenizer.decode(line.tokens) for line in lines)}
    prompt = inputs[0, : min(8, int((batch["targets"] != IGNORED).sum(-1).flatten()[0]))].tolist()
    (answer,) = predictor.answers([prompt], Sampling(128), model, inputs.device)
    return {"sample": tokenizer.decode(prompt + answer.tokens)}
