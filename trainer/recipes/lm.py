"""The `lm` recipe: a GPT or an LSTM, from scratch."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.gpt import GPT
from trainer.models.lstm import LSTMModel
from trainer.recipes import lm_data
from trainer.recipes.configs import LMConfig
from trainer.recipes.sampling import IGNORED, Sampling, generate
from trainer.recipes.saved import inherited_assets, read_recipe, write_recipe
from trainer.recipes.tokenizers import Characters, Pretrained, Tokenizer, saved_tokenizer
from trainer.sources.source import Source, open_sources
from trainer.task import Task


def build(config: LMConfig, saved: Path | None = None) -> Task:
    if config.data is None and saved is None:
        config.data = lm_data.standard_library()
    train, val = open_sources(config, "text", by_line=config.lines)
    tokenizer = _tokenizer(config, saved or inherited_assets(config), [train, val] if val else [train])
    train_data, val_data = lm_data.load_data(train, val, tokenizer, config)
    model = _model(config, tokenizer.size)
    return Task(
        model=model,
        train_data=train_data,
        val_data=val_data,
        loss=loss,
        transform=None if config.lines or config.streaming else lm_data.Shifted(config.context, config.seed),
        val_transform=lm_data.Unchanged(),
        # Compiled, every batch has the full length, so that there is one shape.
        collate=lm_data.Collate(config.context if config.compile else 1),
        count=lm_data.count_targets,
        preview=partial(_preview, tokenizer, config),
        show=lambda tokens: tokenizer.decode(tokens.tolist()),
        assets=lambda folder: write_recipe(folder, config, **tokenizer.save(folder)),
        flops=_flops(model, config),
    )


def loss(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    logits = model(batch["inputs"])
    return {"loss": F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")}


def _tokenizer(config: LMConfig, saved: Path | None, sources: list[Source]) -> Tokenizer:
    if saved is not None:
        recipe = read_recipe(saved)
        if config.tokenizer not in (None, theirs := recipe["settings"]["tokenizer"]):
            raise InputError(f"the weights were trained with --tokenizer {theirs}. Drop --tokenizer {config.tokenizer}")
        config.tokenizer = theirs
        return saved_tokenizer(saved, recipe)
    config.tokenizer = config.tokenizer or ("byte" if config.streaming else "char")
    if config.tokenizer == "char":
        found = set().union(*(lm_data.characters_in(source, config) for source in sources))
        return Characters("".join(sorted(found)) or " ")
    return Tokenizer() if config.tokenizer == "byte" else Pretrained(config.tokenizer)


def _model(config: LMConfig, vocabulary: int) -> nn.Module:
    if config.arch == "lstm":
        # FSDP warns against changing an LSTM's output in place, which this model does not do.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPLSTM(Model)?\) returned a view")
        return LSTMModel(vocabulary, config.layers, config.width, config.dropout)
    return GPT(vocabulary, config.layers, config.heads, config.width, config.context, config.dropout)


def make_model(config: LMConfig, saved: Path) -> nn.Module:
    return _model(config, saved_tokenizer(saved, read_recipe(saved)).size)


def _flops(model: nn.Module, config: LMConfig) -> float:
    """Six for each weight that multiplies, and attention over the whole context, as model FLOP/s are usually given."""
    named = model.named_parameters(remove_duplicate=False)
    weights = sum(p.numel() for name, p in named if p.ndim == 2 and name != "embedding.weight")
    return 6 * weights + 12 * config.layers * config.width * config.context * (config.arch == "gpt")


def _continue(
    model: nn.Module, prompt: list[int], tokenizer: Tokenizer, config: LMConfig, sampling: Sampling, device: Any
) -> str:
    def next_logits(tokens: list[int]) -> Tensor:
        return model(torch.tensor([tokens[-config.context :]], device=device))[0, -1]

    return tokenizer.decode(generate(next_logits, prompt, [tokenizer.separator], sampling))


def _preview(tokenizer: Tokenizer, config: LMConfig, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, str]:
    device = batch["inputs"].device
    if config.lines:
        tries = (Sampling(min(config.context, 64), seed=seed) for seed in range(8))
        return {
            "sample": "\n".join(_continue(model, [tokenizer.separator], tokenizer, config, s, device) for s in tries)
        }
    prompt = batch["inputs"][0, : min(8, int((batch["targets"][0] != IGNORED).sum()))].tolist()
    return {"sample": tokenizer.decode(prompt) + _continue(model, prompt, tokenizer, config, Sampling(128), device)}


def predict(
    model: nn.Module, config: LMConfig, saved: Path, inputs: Sequence[Any], sampling: Sampling
) -> Iterator[dict[str, Any]]:
    tokenizer, device = saved_tokenizer(saved, read_recipe(saved)), next(model.parameters()).device
    for text in inputs:
        prompt = tokenizer.encode([str(text)])[0].tolist()
        prompt = [tokenizer.separator, *prompt] if config.lines or not prompt else prompt
        yield {"input": text, "output": _continue(model, prompt, tokenizer, config, sampling, device)}
