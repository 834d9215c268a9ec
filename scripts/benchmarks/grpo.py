"""GRPO on a small chat model: a step beside TRL's, and what a short run learns."""

import itertools
import json
import random
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import trainer
from benchmarks.lora import MODEL
from benchmarks.measuring import isolated, print_ratios, print_table
from benchmarks.peers import DEVICE
from benchmarks.steps import run_ours
from benchmarks.turns import Clock, taking_turns
from trainer.process.allocator import keep_freed_memory
from trainer.recipes.finetune import task as finetune
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.report.metrics import latest, read_metrics

_PROMPTS, _GROUP, _ANSWER_TOKENS = 2, 8, 64


def _written(path: Path, rows: list[Any]) -> str:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def _trl(rows: list[Any], clock: Clock) -> None:
    """With our adapter and precision, and without recomputing."""
    import datasets
    import peft
    import trl

    def reward(completions: list[Any], **_: Any) -> list[float]:
        clock.tick()
        return [float(len(own[0]["content"])) for own in completions]

    keep_freed_memory(sharded=False)
    is_on_a_gpu = DEVICE.type != "cpu"
    settings = trl.GRPOConfig(
        "out",
        per_device_train_batch_size=_PROMPTS * _GROUP,
        num_generations=_GROUP,
        max_completion_length=_ANSWER_TOKENS,
        beta=FinetuneConfig.kl_weight,
        model_init_kwargs={"dtype": "bfloat16" if is_on_a_gpu else "float32"},
        gradient_checkpointing=False,
        bf16=is_on_a_gpu,
        use_cpu=not is_on_a_gpu,
        max_steps=10**6,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    prompts = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows])
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear")
    trl.GRPOTrainer(MODEL, reward, settings, prompts, peft_config=adapter).train()


def step(data: Path, rounds: int) -> None:
    """Every step has the same two questions, so that the order of the data favours neither."""
    rows = [json.loads(line) for line in (data / "gsm8k" / "train.jsonl").read_text().splitlines()[:_PROMPTS]]
    with tempfile.TemporaryDirectory() as folder:
        (reward := Path(folder, "reward.py")).write_text("def length(answer, row):\n    return len(answer)\n")
        file = _written(Path(folder, "questions.jsonl"), rows)
        sizes: dict[str, Any] = {"batch_size": _PROMPTS, "group_size": _GROUP, "answer_tokens": _ANSWER_TOKENS}
        config = FinetuneConfig(
            model=MODEL, data=file, val_data=file, objective="grpo", reward=f"{reward}:length", **sizes
        )
        results = taking_turns({"ours": partial(run_ours, config), "TRL": partial(_trl, rows)}, 1, 1, rounds)
    print_ratios(results, "ms", "ms a step", 0, ("memory", "peak MB"))


def _learn() -> list[list[str]]:
    pairs = list(itertools.combinations_with_replacement(range(30), 2))
    random.Random(0).shuffle(pairs)
    turns = [(f"{first} + {second} =", str(first + second)) for first, second in pairs]
    rows = [{"system": "Add.", "prompt": prompt, "response": response} for prompt, response in turns]
    train, val = _written(Path("train.jsonl"), rows[100:]), _written(Path("val.jsonl"), rows[:100])
    config = FinetuneConfig(model=MODEL, data=train, val_data=val, objective="grpo", answer_pattern=r"\d+")
    table = []
    # At such a rate the adapter stays empty.
    for name, steps, lr in (("before", 1, 1e-30), ("after", 40, 3e-4)):
        trainer.train(
            finetune.build, replace(config, out=Path(name), steps=steps, lr=lr, batch_size=4, answer_tokens=16)
        )
        logged = latest(read_metrics(Path(name)))
        table.append([name, *(f"{logged[f'val/{tag}']:.2f}" for tag in ("reward", "answer_tokens", "cut_off"))])
    return table


def learning(_data: Path, _rounds: int) -> None:
    print_table(["", "held-out exact match", "tokens an answer", "cut off"], isolated(_learn))
