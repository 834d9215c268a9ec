"""Tiny random models of many families, and a fine-tuning of each against `transformers` and `peft` themselves."""

import contextlib
import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import samples
import torch
import torch.nn.functional as F
import transformers
from harness import assert_identical, cli, rewound

import trainer
from trainer.cli.arguments import parse
from trainer.recipes.finetune import task as finetune
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.experts import stacked_weights


class Family(NamedTuple):
    kind: str
    settings: dict
    is_in_ci: bool = False


SHAPE = {"vocab_size": 1031, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "max_position_embeddings": 128}
SHAPE |= {"bos_token_id": None, "eos_token_id": 257, "pad_token_id": 0, "tie_word_embeddings": False}
TIED, WINDOW = {"tie_word_embeddings": True}, {"sliding_window": 8}
SOME_WINDOWS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
LOCAL, EXPERTS = ROUTED | {"num_local_experts": 4}, ROUTED | {"num_experts": 4, "moe_intermediate_size": 32}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 16}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
SHARED = {"shared_expert_intermediate_size": 32}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
GROUPED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32}
GROUPED |= {"first_k_dense_replace": 1}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
FAMILIES = {
    "llama": Family("dense", {}),
    "qwen2": Family("dense, tied", TIED),
    "qwen3": Family("dense", {}),
    "phi3": Family("dense", {}),
    "olmo2": Family("dense", {}),
    "smollm3": Family("dense, tied", TIED),
    "gpt2": Family("dense, tied", TIED),
    "gpt_neox": Family("dense", {}),
    "cohere": Family("scaled logits, tied", TIED | {"logit_scale": 0.25}),
    "granite": Family("scaled logits", {"logits_scaling": 8.0}, True),
    "mistral": Family("sliding window", WINDOW),
    "gemma2": Family(
        "sliding window, capped logits, tied", TIED | SOME_WINDOWS | {"final_logit_softcapping": 2.0}, True
    ),
    "gemma3": Family("multimodal, tied", TIED | SOME_WINDOWS, True),
    "mixtral": Family("experts", LOCAL),
    "qwen2_moe": Family("experts", EXPERTS | SHARED),
    "qwen3_moe": Family("experts", EXPERTS, True),
    "olmoe": Family("experts", EXPERTS),
    "gpt_oss": Family("experts, sliding window", LOCAL | SOME_WINDOWS),
    "deepseek_v3": Family("experts", GROUPED | LATENT | {"num_key_value_heads": 4, "head_dim": 8}),
    "glm4_moe": Family("experts", GROUPED),
    "llama4_text": Family("experts", {"intermediate_size_mlp": 64, "num_local_experts": 2}),
    "qwen3_next": Family("hybrid, experts", EXPERTS | SHARED | DELTA),
    "qwen3_5_moe_text": Family("hybrid, experts", EXPERTS | SHARED | DELTA),
    "granitemoehybrid": Family("hybrid, experts", LOCAL | MAMBA | {"layer_types": ["mamba", "attention"]}),
    "jamba": Family("hybrid, experts", EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "falcon_h1": Family("hybrid", MAMBA | {"mamba_d_ssm": 128}, True),
    "lfm2": Family("hybrid, tied", TIED | {"layer_types": ["conv", "full_attention"]}),
    "mamba": Family("state-space, tied", TIED, True),
    "mamba2": Family("state-space", {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16}),
}
METHODS = {
    "LoRA": "--data sums.jsonl",
    "QLoRA": "--data sums.jsonl --quantize nf4",
    "full": "--data sums.jsonl --method full",
    "DPO": "--data pairs.jsonl --objective dpo",
}
_RUN = "--steps 2 --batch-size 3 --val-rows 1 --lr 3e-3 --warmup 0 --schedule constant --save-every 1 --log-every 1"


def make_model(name, folder, **changes):
    settings = SHAPE | FAMILIES[name].settings | changes
    if name == "gemma3":
        settings = {
            "text_config": settings,
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
            "image_token_index": 999,
        }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **settings))
    model.save_pretrained(folder)
    samples.tiny_tokenizer().save_pretrained(folder)
    return folder


def command(name, method):
    """In the current folder, which gets the model and the data."""
    if not (folder := Path(name)).exists():
        make_model(name, folder)
        samples.sums_file(folder.with_name("sums.jsonl"))
        samples.preferences_file(folder.with_name("pairs.jsonl"))
    return ["--model", name, *METHODS[method].split(), *_RUN.split()]


def check(name, method):
    """Returns how its batches are laid out, or raises."""
    words, run = command(name, method), Path(f"{name}-{method}")
    with contextlib.redirect_stdout(io.StringIO()) as said:
        cli("train", "finetune", *words, "--out", run)
        cli("train", "finetune", *words, "--out", again := rewound(run, run.with_suffix(".resumed"), 1))
        assert_identical(again, run)
        trained, task = trainer.load(run), finetune.build(parse(FinetuneConfig, words)[0])
        stock = loaded_as_its_card_says(trained.export(run.with_suffix(".export")))

    learning = {key: weight for key, weight in task.model.named_parameters() if weight.requires_grad}
    first = trainer.load(run, 1).weights
    still = [key for key in learning if torch.equal(first[key], trained.weights[key])]
    assert not still, f"these are trained and have not moved: {still}"
    if method == "QLoRA":
        _assert_packed(task.model, said.getvalue())
    task.model.load_state_dict(trained.weights, strict=False)
    _assert_same_loss_and_gradients(task, stock, learning, method == "DPO")
    return "packed" if task.loss.packed else "padded"


def loaded_as_its_card_says(export):
    lines = re.search(r"```python\n(.*?)\ntokenizer = ", (export / "README.md").read_text(), re.DOTALL)[1]
    with contextlib.chdir(export):
        exec(lines, scope := {})
    for layer in scope["model"].modules():
        layer.training = hasattr(layer, "quant_state")  # or bitsandbytes may multiply in bf16
    return scope["model"]


def _assert_packed(model, said):
    packed, whole = (int(n.replace(",", "")) for n in re.search(r"([\d,]+) frozen .* and ([\d,]+) stay", said).groups())
    assert whole == sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    base = transformers.AutoModelForCausalLM.from_pretrained(model.peft_config["default"].base_model_name_or_path)
    assert packed + whole == base.num_parameters() and not any(stacked_weights(model))


def _own(model, row):
    """The summed cross-entropy of one row alone, and what the model's own loss adds to its mean."""
    tokens, labels = (torch.tensor(a).long()[None] for a in (row.tokens, np.where(row.learnt, row.tokens, -100)))
    output = model(input_ids=tokens, labels=labels, use_cache=False)
    entropy = F.cross_entropy(output.logits[0, :-1], labels[0, 1:], reduction="sum")
    return entropy, output.loss - entropy / int(row.learnt.sum())


def _assert_same_loss_and_gradients(task, stock, learning, in_pairs):
    rows, theirs = [task.train_data.row(index) for index in (0, 5, 14)], dict(stock.named_parameters())
    theirs = [theirs[key].requires_grad_() for key in learning]
    expected = 0
    for row in rows:
        if in_pairs:
            with torch.no_grad(), stock.disable_adapter():
                before = [_own(stock, side)[0] for side in row]
            [weight.requires_grad_() for weight in theirs]
            (chosen, first_term), (rejected, second_term) = (_own(stock, side) for side in row)
            margin = 0.1 * ((before[0] - chosen) - (before[1] - rejected))
            expected += (first_term + second_term) / 2 - F.logsigmoid(margin)
        else:
            entropy, term = _own(stock, row)
            expected += entropy + term * int(row.learnt.sum())
    ours = task.loss(task.model.eval(), task.collate(rows))["loss"]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(loss, list(own)) for loss, own in ((ours, learning.values()), (expected, theirs)))
    for key, found, wanted in zip(learning, *gradients, strict=True):
        assert (found - wanted).norm() <= 2e-3 * wanted.norm() + 1e-5, f"the gradient of {key} differs"
