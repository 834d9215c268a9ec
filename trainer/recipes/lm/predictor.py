import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.gpt import GPT
from trainer.models.lstm import LSTMModel
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.tokenizers import Tokenizer, saved_tokenizer
from trainer.recipes.predictor import Encoded, Predictor
from trainer.recipes.sampling import Sampling, generate
from trainer.recipes.saved import read_recipe, write_recipe


class LMPredictor(Predictor):
    def __init__(self, config: LMConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.model = self.module = _model(config, tokenizer.size)

    def encode(self, inputs: Sequence[Any], config: LMConfig) -> Iterator[Encoded]:
        for text in inputs:
            prompt = self.tokenizer.encode([str(text)])[0].tolist()
            yield [text], (torch.tensor([self.tokenizer.separator, *prompt] if config.lines or not prompt else prompt),)

    def compute(self, arguments: Sequence[Tensor], sampling: Sampling) -> Tensor:
        return torch.tensor(self.continuation(self.module, arguments[0], sampling))

    def continuation(self, model: nn.Module, prompt: Tensor, sampling: Sampling) -> list[int]:
        def next_logits(tokens: list[int]) -> Tensor:
            return model(prompt.new_tensor([tokens[-self.config.context :]]))[0, -1]

        return generate(next_logits, prompt.tolist(), [self.tokenizer.separator], sampling)

    def decode(self, output: Tensor) -> list[dict[str, Any]]:
        return [{"output": self.tokenizer.decode(output.tolist())}]

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, **self.tokenizer.save(folder))


def load(config: LMConfig, assets: Path) -> LMPredictor:
    return LMPredictor(config, saved_tokenizer(assets, read_recipe(assets)))


def _model(config: LMConfig, vocabulary: int) -> nn.Module:
    if config.arch == "lstm":
        # FSDP warns against changing an LSTM's output in place, which this model does not do.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPLSTM(Model)?\) returned a view")
        return LSTMModel(vocabulary, config.layers, config.width, config.dropout)
    return GPT(vocabulary, config.layers, config.heads, config.width, config.context, config.dropout)
