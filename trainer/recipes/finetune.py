"""The `finetune` recipe: LoRA or full fine-tuning of a Hugging Face causal language model."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.data.fingerprint import digest
from trainer.data.indexed import Rows
from trainer.errors import InputError, require
from trainer.messages import say, tallies
from trainer.recipes.chat import PLAIN_TEMPLATE, ChatEncoder, Layout, marked_text
from trainer.recipes.configs import FinetuneConfig
from trainer.recipes.lm_data import Lines
from trainer.recipes.packing import choose_batches, count_targets
from trainer.recipes.pretrained import from_pretrained, transformers
from trainer.recipes.sampling import Sampling, generate
from trainer.recipes.saved import inherited_assets, own_assets, read_recipe, write_recipe
from trainer.sources.blobs import cached_blobs
from trainer.sources.files import File, files_fingerprint
from trainer.sources.rows import WHERE
from trainer.sources.source import Source, open_sources
from trainer.task import Task


def build(config: FinetuneConfig, saved: Path | None = None) -> Task:
    train, val = open_sources(config, "json")
    layout = Layout.of(train.first_row, config)
    config.lr = config.lr or (2e-4 if config.method == "lora" else 2e-5)
    if saved is None:
        _pin_base(config)
    tokenizer = _tokenizer(saved or config.model or "", None if saved else _hub_revision(config))
    base = _base(config, saved)
    context = min(config.context, getattr(base.config.get_text_config(), "max_position_embeddings", config.context))
    train_data, val_data = (
        _examples(source, tokenizer, context, config) if source else "holdout" for source in (train, val)
    )
    batches = choose_batches(base, context)
    if saved is None:
        first = (
            train_data.row(0) if isinstance(train_data, Rows) else _first_of_stream(train, tokenizer, context, config)
        )
        how = "packed" if batches.packed else "padded (this model cannot take packed ones)"
        say(f"batches are {how}, rows cut at {context} tokens. What stands between ⟦ and ⟧ is learnt:")
        say(marked_text(first, tokenizer) if first is not None else "(none of the first rows has a target)")
    model = _adapted(base, config)

    def write_assets(folder: Path) -> None:
        write_recipe(folder, config, converses=layout.text is None)
        tokenizer.save_pretrained(folder)
        if config.method == "lora":
            model.peft_config["default"].save_pretrained(folder)
        else:
            base.config.save_pretrained(folder)
            base.generation_config.save_pretrained(folder)

    return Task(
        model=model,
        train_data=train_data,
        val_data=val_data,
        loss=batches,
        collate=batches.collate,
        count=count_targets,
        preview=partial(_preview, tokenizer, _stop_tokens(base, tokenizer)),
        show=partial(marked_text, tokenizer=tokenizer),
        assets=write_assets,
        save_frozen=config.method != "lora",
    )


def _revision_now(model: str, revision: str | None) -> str | None:
    """The Hub's commit, or for a folder a fingerprint of its weights."""
    if os.path.isdir(model):
        weights = sorted(Path(model).glob("*.safetensors"))
        return files_fingerprint([File(str(path)) for path in weights]) if weights else None
    from_pretrained("AutoConfig", model, revision=revision)
    # The Hub's cache keeps a file under the commit that it came from.
    path = transformers("fine-tuning").utils.cached_file(model, "config.json", revision=revision)
    return Path(path).parent.name


def _pin_base(config: FinetuneConfig) -> None:
    """An adapter is only good for the weights that it was trained on."""
    if os.path.isdir(config.model or ""):  # so that the adapter finds its base from any directory
        config.model = os.path.abspath(config.model or "")
    model, earlier = config.model or "", own_assets(config.out) or inherited_assets(config)
    pinned = read_recipe(earlier)["settings"]["revision"] if earlier else None
    if os.path.isdir(model) and config.revision is not None:
        raise InputError(f"--revision applies to Hub models, and {model} is a folder. Drop the flag")
    config.revision = _revision_now(model, config.revision or pinned)
    _refuse_other_base(model, pinned, config.revision)


def _refuse_other_base(model: str, pinned: str | None, now: str | None) -> None:
    if pinned not in (None, now):
        raise InputError(f"the base model {model} was [{pinned}] for this run and is now [{now}]. Put that one back")


def _hub_revision(config: FinetuneConfig) -> str | None:
    return None if os.path.isdir(config.model or "") else config.revision


def _tokenizer(name: str | Path, revision: str | None) -> Any:
    tokenizer = from_pretrained("AutoTokenizer", name, revision=revision)
    if tokenizer.eos_token_id is None:
        raise InputError(f"the tokenizer of {name} has no end token, so the model could never stop. Choose another")
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return tokenizer


def _base(config: FinetuneConfig, saved: Path | None) -> Any:
    model = config.model or ""
    if saved is not None and config.method == "full":
        settings = from_pretrained("AutoConfig", saved)
        return transformers("this model").AutoModelForCausalLM.from_config(settings, trust_remote_code=False)
    if saved is not None and os.path.isdir(model):
        _refuse_other_base(model, config.revision, _revision_now(model, None))
    dtype = torch.bfloat16 if config.base_dtype == "bf16" else torch.float32
    return from_pretrained("AutoModelForCausalLM", model, revision=_hub_revision(config), dtype=dtype)


def _adapted(base: Any, config: FinetuneConfig) -> Any:
    if config.method == "full":
        return base.train()
    peft = require("peft", "finetune", "LoRA")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=2 * config.lora_rank,
        lora_dropout=config.lora_dropout,
        target_modules=list(config.lora_targets) or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in base.modules()),
    )
    try:
        model = peft.get_peft_model(base, settings, revision=_hub_revision(config))
    except ValueError as error:
        raise InputError(f"cannot put LoRA on {config.model}: {error} Check --lora-targets") from error
    if odd := [name for name, p in model.named_parameters() if p.requires_grad and ".default." not in name]:
        raise InputError(f"--lora-targets may name linear layers only, and {odd[0]} belongs to another kind")
    return model.train()


def make_model(config: FinetuneConfig, saved: Path) -> nn.Module:
    return _adapted(_base(config, saved), config)


def _encoder(source: Source, tokenizer: Any, context: int, config: FinetuneConfig) -> ChatEncoder:
    return ChatEncoder(tokenizer, Layout.of(source.first_row, config), context, config.skip_bad_rows)


def _examples(source: Source, tokenizer: Any, context: int, config: FinetuneConfig) -> Any:
    encoder = _encoder(source, tokenizer, context, config)
    if config.streaming:
        return source.stream(encoder)
    spelling = digest([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token_id])
    key = [source.cache_key, asdict(encoder.layout), spelling, context]
    blobs = cached_blobs("chat", key, lambda n: (example.tobytes() for example in encoder.examples(source.rows(n), n)))
    if not len(blobs):
        raise InputError(
            f"no row of {source.name} has a target within {context} tokens ({tallies(blobs.counts)}). "
            "Raise --context, or check that the rows have answers"
        )
    rows = Lines(blobs, np.int32)
    rows.fingerprint = f"{len(rows):,} rows, {source.fingerprint}"
    return rows


def _first_of_stream(source: Source, tokenizer: Any, context: int, config: FinetuneConfig) -> np.ndarray | None:
    rows = islice(source.rows(Counter()), 100)
    return next(_encoder(source, tokenizer, context, config).examples(rows, Counter()), None)


def _stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    configured = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    # The token that ends a turn in training need not be among those.
    row = {"prompt": "a", "completion": "b", WHERE: "a trial conversation"}
    trial = ChatEncoder(tokenizer, Layout(prompt="prompt", response="completion"), 1 << 20, False)([row], Counter())
    return stops | {int(trial[0][-1])} & tokenizer.added_tokens_decoder.keys()


def _answer(model: Any, prompt: list[int], stops: set[int], sampling: Sampling, device: torch.device) -> list[int]:
    cache, fed = None, 0

    def next_logits(tokens: list[int]) -> Tensor:
        nonlocal cache, fed
        output = model(input_ids=torch.tensor([tokens[fed:]], device=device), cache=cache, use_cache=True)
        cache = getattr(output, "cache", None)
        fed = len(tokens) if cache is not None else 0
        return output.logits[0, -1]

    return generate(next_logits, prompt, stops, sampling)


def _preview(tokenizer: Any, stops: set[int], model: Any, batch: dict[str, Tensor]) -> dict[str, str]:
    """The answer to the first validation prompt, for no longer than the true one, so that it fits the context."""
    inputs, first = batch["inputs"], int(batch["at"][0]) + 1
    length = int((batch["grid"][0] > 0).sum()) + 1 if "grid" in batch else int(batch["real"][0].sum())
    prompt, sampling = inputs[0, :first].tolist(), Sampling(min(48, length - first + 1), temperature=0)
    return {"sample": tokenizer.decode(prompt + _answer(model, prompt, stops, sampling, inputs.device))}


def predict(
    model: Any, config: FinetuneConfig, saved: Path, inputs: Sequence[Any], sampling: Sampling
) -> Iterator[dict[str, Any]]:
    tokenizer, converses = _tokenizer(saved, None), read_recipe(saved)["converses"]
    stops, longest = _stop_tokens(model, tokenizer), getattr(model.config, "max_position_embeddings", 1 << 30)
    for given in inputs:
        messages = given if isinstance(given, list) else [{"role": "user", "content": str(given)}]
        text = (
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) if converses else given
        )
        prompt = tokenizer(text, add_special_tokens=not converses)["input_ids"] or [tokenizer.eos_token_id]
        if len(prompt) >= longest:
            raise InputError(f"the prompt has {len(prompt)} tokens, and the model takes {longest}. Shorten it")
        fitting = replace(sampling, max_tokens=min(sampling.max_tokens, longest - len(prompt)))
        yield {"input": given, "output": tokenizer.decode(_answer(model, prompt, stops, fitting, model.device))}
