"""Reward models and GRPO."""

import copy
import json
from collections import Counter
from dataclasses import replace

import datasets
import numpy as np
import pytest
import samples
import torch
import transformers
from harness import ROOT, assert_follows, assert_identical, cli, curve, events, in_turn, launcher, python, rewound, run

import trainer
from trainer.private.accelerator import AccelerateState
from trainer.recipes.finetune import task as finetune
from trainer.recipes.finetune.config import FinetuneConfig

REWARDS = """
def letters(answer, row):
    return sum(map(str.islower, answer)) / 4 * row["weight"]
def failing(answer, row):
    return 1 / (row["prompt"] != "3+1")
def endless(answer, row):
    return float("inf")
"""
BRIEF = ["--steps", 4, "--batch-size", 4, "--log-every", 1, "--save-every", 2, "--lr", 0.003, "--val-rows", 3]
SAMPLING = ["--objective", "grpo", "--group-size", 4, "--answer-tokens", 6]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    llama = samples.tiny_language_model(folder / "llama")
    # So that some answers end before they are cut off.
    transformers.GenerationConfig(eos_token_id=[257, *range(0, 40, 2)]).save_pretrained(llama)
    samples.preferences_file(folder / "pairs.jsonl")
    rows = [{"prompt": f"{number}+1" + "?" * (number % 3), "weight": 1} for number in range(24)]
    samples.jsonl_file(folder / "prompts.jsonl", rows)
    (folder / "rewards.py").write_text(REWARDS)
    return folder


def commands(home):
    common = [ROOT / "scripts" / "train.py", "finetune", "--model", home / "llama", *BRIEF]
    grpo = [*common, *SAMPLING, "--data", home / "prompts.jsonl", "--reward", f"{home}/rewards.py:letters"]
    return {
        "reward": [*common, "--objective", "reward", "--data", home / "pairs.jsonl"],
        "grpo": grpo,
        "full": [*grpo, "--method", "full", "--lr", 0.0003],
    }


@pytest.fixture(scope="module")
def trained(home):
    for name, command in commands(home).items():
        python(*command, "--out", home / name)
    return home


@pytest.mark.parametrize("name", ["reward", "grpo", "full"])
def test_it_resumes_exactly_follows_any_split_and_is_exported(name, trained, tmp_path):
    command = commands(trained)[name]
    python(*command, "--out", rewound(trained / name, tmp_path / "resumed", 2))
    assert_identical(tmp_path / "resumed", trained / name)
    python(*command, "--micro-batch-size", 1, "--out", tmp_path / "split")
    assert_follows(tmp_path / "split", trained / name)
    cli("export", trained / name, tmp_path / "exported", *["--merge"] * (name != "full"))
    assert "rewards.py" not in (tmp_path / "exported" / "recipe.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_any_launch_follows_one_process(strategy, trained, tmp_path):
    run(
        *launcher(strategy),
        *in_turn([*command, "--out", tmp_path / name] for name, command in commands(trained).items()),
    )
    for name in commands(trained):
        assert_follows(tmp_path / name, trained / name)


def test_grpo_logs_its_figures_and_samples_and_learns(trained, tmp_path):
    figures = {tag: curve(trained / "grpo", f"train/{tag}") for tag in ("reward", "answer_tokens", "cut_off", "kl")}
    assert min(figures["cut_off"]) > 0 and max(figures["cut_off"]) < 1 < min(figures["answer_tokens"])
    assert figures["kl"][0] == 0 < figures["kl"][-1] and events(trained / "grpo").Tensors("sample")
    python(*commands(trained)["full"], "--steps", 40, "--lr", 0.01, "--kl-weight", 0, "--out", tmp_path)
    assert np.mean(curve(tmp_path, "train/reward")[-5:]) > 3 * np.mean(curve(tmp_path, "train/reward")[:5])


def test_a_reward_run_and_the_datas_answer_are_rewards_too(trained, tmp_path):
    common = ["train", "finetune", "--model", trained / "llama", *BRIEF, *SAMPLING, "--steps", 2]
    cli(*common, "--data", trained / "prompts.jsonl", "--reward", trained / "reward", "--out", tmp_path / "a")
    assert trainer.load(tmp_path / "a").evaluate()["reward"] == pytest.approx(curve(tmp_path / "a", "val/reward")[-1])
    rows = [{"question": f"{number}?", "answer": "So it is b."} for number in range(12)]
    data = samples.jsonl_file(tmp_path / "a.jsonl", rows)
    cli(*common, "--data", data, "--answer-pattern", "(?=[a-z])()[a-z]", "--out", tmp_path / "b")
    assert all(0 < share < 1 for share in curve(tmp_path / "b", "train/reward"))
    assert trainer.load(tmp_path / "b").evaluate(exact_match=True, max_tokens=2)["questions"] == 1


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        ("rewards.py:failing", "prompts.jsonl, line 4 and the answer"),
        ("rewards.py:endless", "gave inf for"),
        ("rewards.py:other", "has no function other"),
        ("grpo", "is no reward model"),
        (None, "it has no answer"),
    ],
)
def test_a_reward_that_cannot_be_had_is_named_with_its_row(reward, words, trained, tmp_path, capsys):
    flags = ["--data", trained / "prompts.jsonl", "--val-data", trained / "prompts.jsonl", "--batch-size", 24]
    flags += ["--reward", trained / reward] if reward else []
    cli("train", "finetune", "--model", trained / "llama", *SAMPLING, *flags, "--out", tmp_path, code=2)
    assert words in capsys.readouterr().err


def test_a_row_without_the_answer_is_corrupt_from_the_start_unless_a_function_judges(home, tmp_path):
    rows = [{"prompt": f"{number}?", "answer": "#### 1" if number != 7 else "one"} for number in range(20)]
    data = str(samples.jsonl_file(tmp_path / "a.jsonl", rows))
    config = FinetuneConfig(model=str(home / "llama"), data=data, objective="grpo", answer_pattern="#### (.+)")
    with pytest.raises(trainer.InputError, match="line 8: --answer-pattern finds nothing"):
        finetune.build(config)
    task = finetune.build(replace(config, skip_bad_rows=True))
    assert len(task.train_data) + len(task.val_data) == 19
    samples.jsonl_file(tmp_path / "a.jsonl", [row | {"answer": {"tests": [1]}} for row in rows])
    task = finetune.build(replace(config, answer_pattern=None, reward=f"{home}/rewards.py:letters"))
    assert json.loads(task.train_data.row(0).facts)["row"]["answer"] == {"tests": [1]}


def test_a_resume_sees_an_edited_reward_and_not_a_comment(home, tmp_path, capsys):
    flags = ["--model", home / "llama", "--data", home / "prompts.jsonl", "--reward", f"{tmp_path}/own.py:letters"]
    for code, exit_code in ((REWARDS, 0), (f"# edited{REWARDS}", 0), (REWARDS.replace("4", "5"), 2)):
        (tmp_path / "own.py").write_text(code)
        cli("train", "finetune", *BRIEF, *SAMPLING, *flags, "--steps", 1, "--out", tmp_path / "run", code=exit_code)
    assert "the reward was code" in capsys.readouterr().err


def test_a_reward_model_sees_the_answer_after_a_prompt_of_any_length(trained):
    first, second = trainer.load(trained / "reward").predict(*({"prompt": "a b" * 900, "completion": c} for c in "xy"))
    assert first["value"] != second["value"]


def built(home, **settings):
    judge = {"reward": f"{home}/rewards.py:letters"} if settings["objective"] == "grpo" else {}
    task = finetune.build(
        FinetuneConfig(model=str(home / "llama"), method="full", val_data=settings["data"], **settings | judge)
    )
    with torch.no_grad():
        for parameter in task.model.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    return task


def test_answers_are_drawn_from_the_models_own_distribution(home):
    data = str(home / "prompts.jsonl")
    task = built(home, objective="grpo", data=data, group_size=4000, answer_tokens=1, kl_weight=0)
    prompt = task.transform(task.train_data.row(0), 5)
    with torch.no_grad():
        counts = Counter(answer[0] for answer in task.rollout.sample(task.model, [prompt])[0])
        expected = task.model(torch.tensor(prompt.tokens[None], dtype=torch.int64)).logits[0, -1].softmax(0) * 4000
    assert sum((counts[token] - own) ** 2 / own for token, own in enumerate(expected.tolist())) < 350


@pytest.mark.slow
def test_a_reward_models_loss_is_that_of_trl(home, tmp_path):
    import trl

    rows = [json.loads(line) for line in (home / "pairs.jsonl").read_text().splitlines()[8:13]]
    rows = [
        {
            side: [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
            for side in ("chosen", "rejected")
        }
        for row in rows
    ]
    task = built(home, objective="reward", data=str(samples.jsonl_file(tmp_path / "a.jsonl", rows)))
    ours = task.loss(task.model, task.collate([task.train_data.row(index) for index in range(5)]))["loss"].item() / 5
    settings = trl.RewardConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[])
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(home / "llama"), copy.deepcopy(task.model)
    with AccelerateState().installed():
        theirs = trl.RewardTrainer(
            model, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
        )
        expected = theirs.compute_loss(model, theirs.data_collator(list(theirs.train_dataset))).item()
    assert abs(expected - np.log(2)) > 0.01 and ours == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_on_trls_own_samples_grpos_loss_and_gradient_are_trls(home, tmp_path):
    import trl

    task = built(home, objective="grpo", data=str(home / "prompts.jsonl"), group_size=4, kl_weight=0.3)
    prompts, given = [task.train_data.row(index) for index in range(2)], []

    def reward(completion_ids, **_):
        given.extend(sum(ids) % 7 / 3 for ids in completion_ids)
        return list(given)

    rows = [{"prompt": json.loads(prompt.facts)["messages"]} for prompt in prompts for _ in range(4)]
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 9, "beta": 0.3}
    settings = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, **sizes)
    with AccelerateState().installed():
        theirs = trl.GRPOTrainer(str(home / "llama"), reward, settings, datasets.Dataset.from_list(rows))
        theirs.model.load_state_dict(task.model.state_dict())
        theirs.model.train()
        theirs.current_gradient_accumulation_steps = 1
        inputs = theirs._generate_and_score_completions(rows)
        (expected := theirs.compute_loss(theirs.model, inputs)).backward()

    answers = [
        ids[mask.bool()].tolist() for ids, mask in zip(inputs["completion_ids"], inputs["completion_mask"], strict=True)
    ]
    batch = task.rollout.batch_of(prompts, [answers[:4], answers[4:]], torch.tensor(given).view(2, 4))
    (ours := task.loss(task.model, batch)["loss"] / task.count(batch)).backward()
    assert abs(expected.item()) > 0.001 and ours.item() == pytest.approx(expected.item(), abs=1e-5)
    gradients = ({name: own.grad for name, own in model.named_parameters()} for model in (task.model, theirs.model))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_any_task_may_complete_its_batches_with_the_model_and_count_them_after(tmp_path):
    def build(config):
        return trainer.Task(
            model=torch.nn.Linear(1, 1),
            train_data=(rows := torch.linspace(-1, 1, 16)[:, None]),
            val_data=rows,
            rollout=lambda model, batch: batch[model(batch)[:, 0] > model.bias],
            count=len,
            loss=lambda model, batch: {"loss": (model(batch) - 1).square().sum()},
        )

    for parts in (1, 4):
        trainer.train(
            build, trainer.Config(out=tmp_path / str(parts), steps=3, batch_size=8, grad_accum=parts, log_every=1)
        )
    assert_follows(tmp_path / "4", tmp_path / "1", 1e-6)
    assert curve(tmp_path / "4", "val/count") == [8]


def test_a_reward_model_keeps_no_cache(home, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.DynamicCache, "update", None)
    python(*commands(home)["reward"], "--out", tmp_path)
    assert len(curve(tmp_path)) == 4
