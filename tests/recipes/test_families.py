"""One family of each kind against the stock libraries. scripts/model_families.py runs them all."""

import json
import math
import shutil

import families
import pytest
import samples
import torch
import transformers
from families import FAMILIES, METHODS, command, loaded_as_its_card_says, make_model
from harness import TRAIN, assert_follows, assert_identical, cli, curve, in_turn, launcher, rewound, run

import trainer
from trainer.recipes.finetune.layers import untrained_among

pytestmark = pytest.mark.slow
ANSWERS = "--steps 120 --batch-size 4 --lr 1e-2 --eval-every 0 --save-every 60"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def trained(home, out, *words):
    if not (home / out).exists():
        cli("train", "finetune", *words, "--out", out)
    return home / out


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.is_in_ci])
def test_the_loss_the_gradients_a_resume_and_the_export_are_right(name, method):
    assert families.check(name, method) in ("packed", "padded")


def test_the_router_loss_is_logged_and_does_not_depend_on_the_split(home):
    whole, split = (
        trained(home, f"split-{size}", *command("qwen3_moe", "full"), "--micro-batch-size", size) for size in (3, 1)
    )
    assert_follows(split, whole, 1e-3)
    assert curve(whole, "train/router_loss")[0] > 0.9
    assert trainer.load(whole).predict("1 plus 1?", "2?", max_tokens=3)[1]["input"] == "2?"


def test_a_term_of_the_models_own_loss_that_we_lack_is_refused(home, capsys):
    words = command("falcon_h1", "LoRA")
    shutil.copytree(home / "falcon_h1", home / "with-z")
    settings = json.loads((home / "with-z/config.json").read_text()) | {"z_loss_coefficient": 1e-4}
    (home / "with-z/config.json").write_text(json.dumps(settings))
    cli("train", "finetune", *words, "--model", "with-z", "--out", "z", code=2)
    assert "set z_loss_coefficient to 0" in capsys.readouterr().err


@pytest.mark.parametrize("targets", [[], ["--lora-targets", "q_proj", "down_proj"]], ids=["default", "named"])
def test_experts_get_adapters_also_with_dropout_and_can_be_merged(targets, home, tmp_path):
    cli("train", "finetune", *command("qwen3_moe", "QLoRA"), "--lora-dropout", 0.5, *targets, "--out", tmp_path / "run")
    model = trainer.load(tmp_path / "run").model
    assert any(".experts.lora_B" in name for name, _ in model.named_parameters())
    assert {layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)} == {0.5}
    for merge in (False, True):
        assert trainer.load(tmp_path / "run").export(tmp_path / str(merge), merge).exists()


def test_a_mixture_classifies(tmp_path):
    words = [
        *command("qwen3_moe", "QLoRA"),
        "--objective",
        "classify",
        "--data",
        samples.labelled_file(tmp_path / "a.jsonl"),
    ]
    cli("train", "finetune", *words, "--out", tmp_path / "run")
    assert any(".experts.lora_B" in name for name in trainer.load(tmp_path / "run").weights)
    assert trainer.load(tmp_path / "run").export(tmp_path / "export").exists()


def test_weights_that_were_saved_in_4_bits_take_lora_and_refuse_more(home, capsys):
    words, rounding = command("granite", "LoRA"), transformers.BitsAndBytesConfig(load_in_4bit=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    load("granite", quantization_config=rounding, device_map="cpu").save_pretrained("rounded")
    samples.tiny_tokenizer().save_pretrained("rounded")
    for flags, cause in (("--method full", "cannot be trained"), ("--quantize nf4", "Drop --quantize")):
        cli("train", "finetune", *words, "--model", "rounded", *flags.split(), "--out", "on-rounded", code=2)
        assert cause in capsys.readouterr().err
    cli("train", "finetune", *words, "--model", "rounded", "--out", "on-rounded")
    assert math.isfinite(curve("on-rounded")[-1])


def base_model(home, is_tied=False):
    """Its pretraining has never told the rows from 256 on apart, of which the template uses two."""
    if not (folder := home / f"base-{is_tied}").exists():
        make_model("llama", folder, tie_word_embeddings=is_tied, initializer_range=0.2, vocab_size=280)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[256:] = layer.weight.data[270] + 1e-3 * torch.randn(24, 64)
        assert untrained_among({5, 256, 257}, model) == [256, 257]
        model.save_pretrained(folder)
        samples.jsonl_file(home / "yes.jsonl", [{"prompt": f"Is {n} one?", "completion": "Yes."} for n in range(20)])
    return folder


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_end_token_that_was_never_trained_is_trained_so_the_model_stops(is_tied, home, tmp_path):
    words = ["--model", base_model(home, is_tied), "--data", "yes.jsonl", *ANSWERS.split()]
    first = trained(home, f"stops-{is_tied}", *words)
    cli("train", "finetune", *words, "--out", rewound(first, tmp_path / "again", 60))
    assert_identical(tmp_path / "again", first)
    for merge in (False, True):
        model = loaded_as_its_card_says(trainer.load(first).export(tmp_path / str(merge), merge))
        prompt = samples.tiny_tokenizer()("<|im_start|>user\nIs 3 one?<|im_end|>\n<|im_start|>assistant\n")["input_ids"]
        answer = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=9, do_sample=False)[0, len(prompt) :]
        assert samples.tiny_tokenizer().decode(answer) == "Yes.<|im_end|>"


def starts(home):
    """Runs whose adapters are no plain linear layers, and DPO from each."""
    sft = {"experts": command("qwen3_moe", "LoRA"), "packed": command("qwen3_moe", "QLoRA")}
    sft |= {"rows": [*sft["experts"], "--model", base_model(home, is_tied=True)]}
    sft = {name: [*words, "--batch-size", 4, "--micro-batch-size", 2] for name, words in sft.items()}
    dpo = ["--objective", "dpo", "--data", "pairs.jsonl", "--init-from"]
    return sft | {f"dpo-{name}": [*sft[name], *dpo, trained(home, name, *sft[name])] for name in ("experts", "rows")}


@pytest.mark.parametrize("name", ["experts", "rows"])
def test_the_reference_of_dpo_is_the_model_that_it_started_from(name, home):
    dpo = trained(home, f"dpo-{name}", *starts(home)[f"dpo-{name}"], "--val-rows", 2)
    row = json.loads((home / "pairs.jsonl").read_text().splitlines()[0])
    tokenizer, margin = samples.tiny_tokenizer(), 0.0
    prompt = tokenizer(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")["input_ids"]
    for folder, sign in ((dpo, 1), (home / name, -1)):
        for side, own_sign in (("chosen", sign), ("rejected", -sign)):
            answer = torch.tensor(tokenizer(row[side] + "<|im_end|>")["input_ids"])
            logits = trainer.load(folder).model(torch.cat([torch.tensor(prompt), answer])[None]).logits[0]
            entropy = torch.nn.functional.cross_entropy(logits[len(prompt) - 1 : -1], answer, reduction="sum")
            margin -= 0.1 * own_sign * entropy.item()
    scores = trainer.load(dpo).evaluate(samples.jsonl_file(home / "one-pair.jsonl", [row]))
    assert abs(margin) > 0.01 and scores["reward_margin"] == pytest.approx(margin, abs=1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_any_launch_follows_the_same_losses(strategy, home, tmp_path):
    commands = {name: [*words, "--val-rows", 2] for name, words in starts(home).items()}
    references = {name: trained(home, f"alone-{name}", *words) for name, words in commands.items()}
    launched = ([TRAIN, "finetune", *words, "--out", tmp_path / name] for name, words in commands.items())
    run(*launcher(strategy), *in_turn(launched), cwd=home)
    for name, reference in references.items():
        assert_follows(tmp_path / name, reference, 1e-3)
