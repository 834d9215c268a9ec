"""Packed rows and the head in chunks give each model's own loss and gradients, or are not used."""

import numpy as np
import pytest
import torch
import transformers
from packed_rows import WINDOW, rows, tiny

from trainer.causal.model_trial import choose_batches
from trainer.recipes.finetune.adapter import assembled
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.step import hints_for

LLAMA_4 = {"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2}
# The settings, whether rows are packed, and what follows the head.
FAMILIES = {
    "llama": ({}, True, (1.0, None)),
    "mistral": (WINDOW, True, (1.0, None)),
    "gemma3_text": (WINDOW | {"final_logit_softcapping": 2.0}, True, (1.0, 2.0)),
    "cohere": ({"logit_scale": 0.25}, True, (0.25, None)),
    "granite": ({"logits_scaling": 8.0}, True, (0.125, None)),
    "phi": ({}, True, (1.0, None)),
    "mixtral": ({"num_local_experts": 4}, True, (1.0, None)),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False, (1.0, None)),
    "llama4_text": (LLAMA_4, False, (1.0, None)),
}


def assert_as_row_by_row(model, batches):
    batch, learning = batches.collate(rows()), [p for p in model.parameters() if p.requires_grad]
    total, each = batches(model, batch)["loss"], batches.losses(model, batch, "none")
    model.set_attn_implementation("eager")
    expected = 0
    for row in rows():
        tokens, labels = (torch.tensor(a).long()[None] for a in (row.tokens, np.where(row.learnt, row.tokens, -100)))
        expected += model(input_ids=tokens, labels=labels).loss * row.learnt.sum()
    theirs = torch.autograd.grad(expected, learning, materialize_grads=True)
    for loss in (total, each.sum()):
        torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
        ours = torch.autograd.grad(loss, learning, materialize_grads=True)
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_loss_and_the_gradients_are_those_of_one_row_at_a_time(kind):
    settings, is_packed, (scale, cap) = FAMILIES[kind]
    batches = choose_batches(model := tiny(kind, **settings), 64)
    assert (batches.packed, batches.after_the_head) == (is_packed, {"scale": scale, "cap": cap})
    assert getattr(model.config, "sliding_window", None) == settings.get("sliding_window")
    assert_as_row_by_row(model, batches)


def test_a_leak_too_small_for_bf16_to_show_is_found():
    model = tiny("lfm2", layer_types=["conv", "full_attention"], initializer_range=0.001).bfloat16()
    assert not choose_batches(model, 64).packed


def test_a_window_that_attention_is_not_told_of_keeps_the_rows_padded(monkeypatch):
    from transformers.models.mistral import modeling_mistral

    class Untold:
        def get_interface(self, *names):
            usual = transformers.AttentionInterface().get_interface(*names)
            return lambda *args, sliding_window, **options: usual(*args, **options)

    monkeypatch.setattr(modeling_mistral, "ALL_ATTENTION_FUNCTIONS", Untold())
    batches = choose_batches(model := tiny("mistral", **WINDOW), 64)
    assert not batches.packed
    assert_as_row_by_row(model, batches)


def test_a_head_with_an_adapter_makes_logits_for_the_targets_only():
    import peft

    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    batches, made = choose_batches(model.get_base_model(), 64), []
    assert batches.packed and batches.after_the_head is None
    with model.get_output_embeddings().register_forward_hook(lambda _, __, logits: made.append(logits.shape[1])):
        batches(model, batch := batches.collate(rows()))
    assert made == [len(batch["targets"])]
    assert_as_row_by_row(model, batches)


@pytest.mark.parametrize("kind", ["llama", "phi", "gpt2"])
def test_lean_adapters_give_the_bits_of_pefts_own(kind):
    config = FinetuneConfig(model="any", data="any", lora_dropout=0.1)
    model, tokens = assembled(tiny(kind), config, None), torch.arange(24).view(2, 12)
    learning = [p for p in model.parameters() if p.requires_grad]
    for parameter in learning:
        torch.nn.init.normal_(parameter, std=0.1)

    def loss_and_gradients():
        torch.manual_seed(0)
        loss = model(input_ids=tokens, labels=tokens).loss
        return loss, *torch.autograd.grad(loss, learning)

    plain = loss_and_gradients()
    with hints_for(config, model).fast_paths["lean adapters"]():
        assert any(getattr(layer, "lora_variant", None) for layer in model.modules())
        torch.testing.assert_close(loss_and_gradients(), plain, rtol=0, atol=0)
    assert not any(getattr(layer, "lora_variant", None) for layer in model.modules())
