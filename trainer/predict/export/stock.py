"""What the recipes share for exports that stock `transformers` or `peft` loads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.checkpoint.manifest import ADAPTER_CONFIG
from trainer.predict.export import checks
from trainer.predict.predictor import Generating, logits_of
from trainer.sources.pretrained import from_pretrained, transformers
from trainer.training.deferred_init import deferring


def reader_of(folder: Path) -> str:
    return "peft" if (folder / ADAPTER_CONFIG).exists() else "transformers"


def stock_model(kind: str, folder: Path) -> Any:
    with deferring():
        return from_pretrained(kind, folder, dtype="auto").eval()


def stock_logits(model: Any, predictor: Generating, inputs: list[Any], folder: Path) -> Tensor:
    """Of a language model, once its tokenizer and its stop tokens are known to be ours."""
    tokenizer = from_pretrained("AutoTokenizer", folder)
    prompts = [_prompt(tokenizer, text, predictor.converses)[: predictor.config.context] for text in inputs]
    if prompts != predictor.trial_prompts(inputs):
        raise checks.failure("its tokenizer gives other tokens than the trainer's")
    stops = transformers("this export").GenerationConfig.from_pretrained(folder).eos_token_id
    if set(stops if isinstance(stops, list) else [stops]) != set(predictor.stops):
        raise checks.failure("it stops at other tokens than the trainer's")
    return logits_of(model, prompts)


def _prompt(tokenizer: Any, text: str, converses: bool) -> list[int]:
    if not converses:
        return list(tokenizer(text)["input_ids"])
    messages = [{"role": "user", "content": text}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"])


def lines_that_load(kind: str, using: str, loading: str = "", imports: str = "", names: Sequence[str] = ()) -> str:
    """A model with its tokenizer. `names` are imported from `transformers` too."""
    imports += f"from transformers import {', '.join([kind, 'AutoTokenizer', *names])}"
    loading = loading or f'model = {kind}.from_pretrained(".")'
    return f'{imports}\n\n{loading}\ntokenizer = AutoTokenizer.from_pretrained(".")\n{using}'


def lines_that_generate(converses: bool, prompt: str = "Once upon", length: str = "max_new_tokens=200") -> str:
    inputs = f'inputs = tokenizer({prompt!r}, return_tensors="pt")'
    if converses:
        inputs = """messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
    return f"""{inputs}
output = model.generate(**inputs.to(model.device), {length})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
