from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.kit import (
    CachedLogits,
    ExactMatch,
    Generating,
    NextLogits,
    Question,
    Questions,
    examples_in,
    filter_warnings,
    from_pretrained,
    open_sources,
    read_recipe,
    text_cell,
    usual_columns,
    write_recipe,
)
from trainer.recipes.lm import stock_arch, stock_files
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.data import Documents
from trainer.recipes.lm.gpt import GPT, KeyValueCache
from trainer.recipes.lm.lstm import LSTMModel
from trainer.recipes.lm.tokenizers import Tokenizer, saved_tokenizer


class LMPredictor(Generating):
    continues = True
    model: Any

    def __init__(self, config: LMConfig, tokenizer: Tokenizer, assets: Path | None = None) -> None:
        """`assets` has the config of a stock architecture, once it has been trained."""
        self.config, self.tokenizer = config, tokenizer
        if config.is_stock:
            settings = from_pretrained("AutoConfig", assets) if assets else stock_arch.settings_for(config, tokenizer)
        self.model = self.module = stock_arch.new_model(settings) if config.is_stock else _model(config, tokenizer.size)

    def prompt(self, given: Any) -> list[int]:
        prompt = self.tokenizer.encode([str(given)])[0].tolist()
        return [self.tokenizer.separator, *prompt] if self.config.lines or not prompt else prompt

    def remark_on(self, prompt: list[int]) -> str:
        if len(prompt) <= self.config.context:
            return ""
        return (
            f"the prompt is cut to the last {self.config.context:,} of its {len(prompt):,} tokens, the model's context"
        )

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens)

    def next_logits(self, model: nn.Module, device: torch.device) -> NextLogits:
        return _StockWindows(model, self, device) if self.config.is_stock else _Windows(model, self.config, device)

    @property
    def stops(self) -> Collection[int]:
        return [self.tokenizer.separator]

    def questions(self, matching: ExactMatch, config: LMConfig, is_own: bool, open_sets: Any) -> Questions:
        if is_own and not config.lines:
            raise InputError("--exact-match needs rows, and this run's validation data is one text. Give --data")
        if is_own:
            sets = open_sets(config).items()
            return Questions({n: (matching.in_tokens(row.tolist()) for row in examples_in(data)) for n, data in sets})
        # A model from scratch has no template: it gets prompts beside their answers, or else lines.
        source, _ = open_sources(config, "text", by_line=True)
        rows, columns = source.rows(source.tally()), usual_columns(source.first_row)
        if "prompt" in columns:
            exchanges = ((text_cell(row, columns["prompt"]), text_cell(row, columns["response"])) for row in rows)
            return Questions({"": (Question(self.prompt(text), answer) for text, answer in exchanges)}, has_text=False)
        column = Documents.of(source, config).column
        return Questions({"": map(matching.in_a_line, filter(None, (text_cell(row, column).strip() for row in rows)))})

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, **self.tokenizer.save(folder))
        if self.config.is_stock:
            self.model.config.save_pretrained(folder)
            positions = getattr(self.model.config, "max_position_embeddings", None)
            stock_files.save_tokenizer(self.config, self.tokenizer, folder, positions)


class _StockWindows:
    """As `_Windows`, with the model's own cache."""

    def __init__(self, model: nn.Module, predictor: LMPredictor, device: torch.device) -> None:
        self._anew, self._context = partial(CachedLogits, model, predictor.model, device), predictor.config.context
        self._cached = self._anew()

    def __call__(self, sequences: dict[int, list[int]]) -> Tensor:
        if max(map(len, sequences.values())) <= self._context:
            return self._cached(sequences)
        return self._anew()({number: tokens[-self._context :] for number, tokens in sequences.items()})


class _Windows:
    """The model sees the last --context tokens. Once that window moves, every key changes, so none can be kept."""

    def __init__(self, model: nn.Module, config: LMConfig, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device
        self._caches = [KeyValueCache() for _ in range(config.layers)]
        self._numbers: list[int] = []

    def __call__(self, sequences: dict[int, list[int]]) -> Tensor:
        windows = [sequence[-self._config.context :] for sequence in sequences.values()]
        last, width = self._tensor([len(window) - 1 for window in windows]), max(map(len, windows))
        if max(map(len, sequences.values())) > width or self._config.arch == "lstm":
            self._caches = []
        if self._caches and self._numbers:
            self._keep(list(sequences))
            return self._model(self._tensor([window[-1:] for window in windows]), last, self._caches)
        self._numbers, tokens = list(sequences), self._tensor([w + [0] * (width - len(w)) for w in windows])
        if self._config.arch == "lstm":
            return self._model(tokens)[self._tensor(range(len(last))), last]
        return self._model(tokens, last, self._caches)

    def _keep(self, numbers: list[int]) -> None:
        if numbers != self._numbers:
            rows = self._tensor([self._numbers.index(number) for number in numbers])
            for cache in self._caches:
                cache.states = None if cache.states is None else cache.states[rows]
            self._numbers = numbers

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._device)


def load(config: LMConfig, assets: Path) -> LMPredictor:
    return LMPredictor(config, saved_tokenizer(assets, read_recipe(assets)), assets)


def _model(config: LMConfig, vocabulary: int) -> nn.Module:
    if config.arch == "lstm":
        # FSDP warns against changing an LSTM's output in place, which this model does not do.
        filter_warnings("ignore", r"FSDP2-wrapped module \(FSDPLSTM(Model)?\) returned a view")
        return LSTMModel(vocabulary, config.layers, config.width, config.dropout)
    return GPT(vocabulary, config.layers, config.heads, config.width, config.context, config.dropout)
