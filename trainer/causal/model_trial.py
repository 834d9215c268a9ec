"""Tries a model on three short rows: whether it takes them packed, and what it does to the logits of its head."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.causal.packing import CausalBatches, Example
from trainer.causal.router_loss import RouterLoss, unknown_term
from trainer.data.placement import to_device
from trainer.lazy.deferred_models import is_deferred
from trainer.parallel.blocks import repeated_blocks
from trainer.private.modules import attention_of
from trainer.rules import current_rules
from trainer.scoped import replaced, setting
from trainer.sources.pretrained import transformers
from trainer.speed.attention import attend
from trainer.training.evaluation import evaluation_mode
from trainer.training.wrappers import plain_layer

_ATTENTION = "trainer_packed"
_TRIED_BLOCKS, _TRIED_WINDOW = 4, 3
# The first token of each row, and its length. The middle row gives way to NaN, so that the least leak shows.
_ROWS = ((3, 7), (11, 3), (15, 6))
_SMALL, _HUGE = 2.0**-16, 2.0**30
REFUSALS = (TypeError, ValueError, RuntimeError, IndexError)


def choose_batches(model: Any, context: int) -> CausalBatches:
    """Packed if the model gives the same logits that way. The model is left with the attention that suits them."""
    runs = [np.arange(first, first + min(length, context), dtype=np.int32) for first, length in _ROWS]
    rows = [Example(tokens, np.full(len(tokens), number != 1)) for number, tokens in enumerate(runs)]
    router = RouterLoss.of(model) if current_rules().matches_libraries else None
    padded, packed = CausalBatches(False, context, router=router), CausalBatches(True, context, router=router)
    with (
        evaluation_mode([model], model.device),
        torch.no_grad(),
        shortened(model),
        _narrowed(model, context) as window,
    ):
        expected, after_the_head = _logits_of(model, padded, rows)
        padded.after_the_head = packed.after_the_head = after_the_head
        if router:
            _require_its_own_router_loss(model, padded, rows[0])
        if attention_of(model) not in ("sdpa", _ATTENTION):
            return padded

        def agrees(batches: CausalBatches) -> bool:
            with suppress(*REFUSALS):
                model.set_attn_implementation(_ATTENTION)
                error = (_logits_of(model, batches, rows)[0] - expected).norm() / expected.norm()
                return bool(error < (1e-4 if model.dtype == torch.float32 else 3e-2))
            return False

        with _our_attention() as told_windows:
            with _with_nan(model, slice(*packed.collate(rows)["bounds"][1:3].tolist())):
                packs = not _depends_on_the_index(model, context) and agrees(packed)
            if packs and (not window or any(told_windows)):
                return packed
            if not agrees(padded):
                model.set_attn_implementation("sdpa")
    return padded


def _require_its_own_router_loss(model: Any, batches: CausalBatches, row: Example) -> None:
    tokens = torch.from_numpy(row.tokens).long()[None].to(model.device)
    with suppress(*REFUSALS):
        ours = batches.with_router_losses(model, to_device(batches.collate([row]), model.device), "sum")[1]
        own = model(input_ids=tokens, labels=tokens, use_cache=False, output_router_logits=True)
        term = own.loss - F.cross_entropy(own.logits[0, :-1].float(), tokens[0, 1:])
        if ours is not None and abs(float(ours[0] - term)) <= 1e-4 + 0.05 * abs(float(term)):
            return
    raise unknown_term(model, "output_router_logits to false")


def _depends_on_the_index(model: Any, context: int) -> bool:
    """In ways that short rows do not reach: attention in chunks, and Llama 4's temperature from token 8,191 on."""
    settings = model.config.get_text_config()
    chunk = getattr(settings, "attention_chunk_size", None)
    return bool((chunk and chunk < context) or getattr(settings, "attn_temperature_tuning", False))


def _logits_of(model: Any, batches: CausalBatches, rows: list[Example]) -> tuple[Tensor, dict[str, Any] | None]:
    """The head's own logits. The rest of the model gets a ramp in their place, which shows what it does to them."""
    head, seen = model.get_output_embeddings(), []

    def swap(_head: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
        values = torch.tensor([_SMALL, _HUGE, -300, -20, -3, 1, 9, 60], device=logits.device)
        ramp = values[torch.arange(logits.numel(), device=logits.device) % len(values)].view(logits.shape)
        seen.append((logits.flatten(0, 1).float(), ramp.flatten(0, 1)))
        return ramp.clone()

    with ExitStack() as stack:
        if head is not None:
            stack.enter_context(head.register_forward_hook(swap))
        final = batches.logits(model, to_device(batches.collate(rows), model.device)).float()
    if not seen:
        return final, None
    logits, ramp = seen[0]
    is_plain = type(plain_layer(head)) is nn.Linear
    return logits, _scale_and_cap(ramp, final) if is_plain and len(seen) == 1 else None


def _scale_and_cap(given: Tensor, found: Tensor) -> dict[str, Any] | None:
    if given.shape != found.shape:
        return None
    scale, largest = float(f"{found[0, 0] / _SMALL:.7g}"), float(found[0, 1])
    cap = largest if largest < scale * _HUGE / 2 else None
    fitted = cap * torch.tanh(given * scale / cap) if cap else given * scale
    return {"scale": scale, "cap": cap} if torch.allclose(fitted, found, rtol=1e-5, atol=0) else None


@contextmanager
def _our_attention() -> Iterator[list[int | None]]:
    """Registers it for good. Inside the block it also lists the window that each layer tells it of."""
    library, windows = transformers("fine-tuning"), []

    def listening(*args: Any, **options: Any) -> Any:
        windows.append(options.get("sliding_window"))
        return attend(*args, **options)

    library.AttentionMaskInterface.register(_ATTENTION, library.AttentionMaskInterface()["sdpa"])
    library.AttentionInterface.register(_ATTENTION, listening)
    try:
        yield windows
    finally:
        library.AttentionInterface.register(_ATTENTION, attend)


def _with_nan(model: Any, places: slice) -> Any:
    def spoil(_embedding: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
        embedded[:, places] = torch.nan
        return embedded

    return model.get_input_embeddings().register_forward_hook(spoil)


@contextmanager
def _narrowed(model: Any, context: int) -> Iterator[bool]:
    """A sliding window that real rows would exceed becomes one that the trial's do. It gives whether there is one."""
    window = getattr(settings := model.config.get_text_config(), "sliding_window", None)
    with ExitStack() as stack:
        for owner in (settings, *model.modules()) if (is_reached := bool(window and window < context)) else ():
            if getattr(owner, "sliding_window", None) == window:
                stack.enter_context(setting(owner, "sliding_window", _TRIED_WINDOW))
        yield is_reached


@contextmanager
def shortened(model: nn.Module) -> Iterator[None]:
    """Deferred weights are read for the trial, by every process. A few blocks of each kind show as much as all do."""
    seen: Counter[tuple[Any, ...]] = Counter()
    outputs: list[Any] = []

    def skip(hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return (hidden_states, *outputs[-1][1:]) if isinstance(outputs[-1], tuple) else hidden_states

    with ExitStack() as stack:
        for block in repeated_blocks(model) if is_deferred(model) else ():
            seen[kind := tuple((type(m), getattr(m, "sliding_window", None)) for m in block.modules())] += 1
            if seen[kind] > _TRIED_BLOCKS:
                stack.enter_context(replaced(block, "forward", skip))
            else:
                stack.enter_context(block.register_forward_hook(lambda _, __, output: outputs.append(output)))
        yield
