"""Real launches of real processes. One launch trains several runs in turn, since starting takes longer than they do."""

import json
import re
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest
import torch
import toy
from harness import (
    BIN,
    TOY,
    assert_follows,
    assert_identical,
    checkpoints,
    curve,
    free_port,
    launcher,
    rewound,
    run,
    started,
    weights,
)
from manual import documented_reader
from safetensors.torch import load_file
from toy import ToyConfig

import trainer
from trainer.cli.arguments import parse

pytestmark = pytest.mark.slow
LAUNCHES = {
    "ddp": ["ddp"],
    "ddp3": ["ddp", "--num_processes", 3],
    "fsdp": ["fsdp"],
    "zero2": ["deepspeed_zero2"],
    "zero3": ["deepspeed_zero3"],
}
RUNS = {
    "indexed": "--keep 9",
    "stream": "--stream --workers 1",
    "two-held": "--held 2 --steps 3",
    "nan-on-one": "--steps 5 --fault nan-input@2:1",
    "inf-loss-on-one": "--steps 5 --fault nan-loss@2:1",
    "recomputed": "--steps 5 --activation-checkpointing",
    "averaged": "--ema 0.9 --clip 0.3",
    "fast-muon": "--optimizer fast-muon --steps 8 --save-every 4 --keep 9 --fault nan-input@2:1",
    "bad-buffer-on-one": "--steps 5 --fault nan-buffer@2:1",
    "bf16": "--precision bf16 --steps 6 --save-every 3 --eval-every 0",
}


def arguments(folder, flags):
    return ["--out", folder, "--micro-batch-size", 2, "--no-background-save", *flags.split()]


def in_turn(*groups):
    return [word for group in groups for word in (*group, "THEN")]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")

    @cache
    def in_one_process(name):
        words = arguments(folder / name, RUNS[name].replace(":1", ""))
        return toy.train(parse(ToyConfig, list(map(str, words)))[0]).folder

    return in_one_process


@pytest.fixture(scope="module", params=LAUNCHES)
def launched(request, tmp_path_factory):
    """Every run of RUNS; then `averaged` again, whose last rank is killed, and which a second launch resumes."""
    folder, launch = tmp_path_factory.mktemp(request.param), LAUNCHES[request.param]
    killed = arguments(folder / "killed", RUNS["averaged"] + " --fault SIGKILL@13:1")
    runs = (arguments(folder / name, flags) for name, flags in RUNS.items())
    first = run(*launcher(*launch), TOY, *in_turn(*runs, killed), code=None)
    assert (folder / "killed.struck").exists(), first
    rewound(folder / "bf16", folder / "bf16-resumed", 3)
    rewound(folder / "fast-muon", folder / "fast-muon-resumed", 4)
    resumed = (arguments(folder / f"{name}-resumed", RUNS[name]) for name in ("bf16", "fast-muon"))
    second = run(*launcher(*launch), TOY, *in_turn(killed, *resumed))
    return request.param, folder, first, second


@pytest.mark.parametrize("name", [name for name in RUNS if name != "bf16"])
def test_the_launch_does_not_change_the_run(launched, name, reference):
    """Losses, rates, norms, the rows of each step, validation figures and counts, weights and BatchNorm statistics."""
    assert_follows(launched[1] / name, reference(name))


def test_a_kill_resumes_bit_for_bit(launched):
    _, folder, _, second = launched
    assert second.count("resumed from step 10") == 1
    assert_identical(folder / "killed", folder / "averaged")
    assert_identical(folder / "fast-muon-resumed", folder / "fast-muon")


def test_bf16_is_near_fp32_and_resumes_bit_for_bit(launched, reference):
    _, folder, _, _ = launched
    assert curve(folder / "bf16") == pytest.approx(curve(reference("bf16")), abs=0.05)
    assert_identical(folder / "bf16-resumed", folder / "bf16")


def test_one_process_speaks_and_names_the_strategy(launched):
    name, _, _, second = launched
    strategy = {"fsdp": "FSDP2 in 3 units", "zero2": "DeepSpeed ZeRO-2", "zero3": "DeepSpeed ZeRO-3"}.get(name, "DDP")
    assert second.count(f"| {2 + (name == 'ddp3')} processes | {strategy} | fp32") == 2  # one for each fp32 run
    assert "find_unused_parameters" not in second


def test_each_rank_holds_and_writes_its_share(launched, reference):
    name, folder, _, _ = launched
    trainable = sum(p.numel() for p in toy.Model(ToyConfig()).parameters() if p.requires_grad)
    everything = sum(p.numel() for p in toy.Model(ToyConfig()).parameters())
    for rank in (0, 1):
        held = json.loads((folder / f"indexed.held-{rank}").read_text())
        assert held["parameters"] / everything == pytest.approx(0.5 if name in ("fsdp", "zero3") else 1, abs=0.02)
        assert held["optimizer"] / trainable / 2 == pytest.approx(1 if "ddp" in name else 0.5, abs=0.02)
        saved = load_file(folder / "indexed" / "checkpoints" / "step-00000020" / f"rank-{rank:05d}.safetensors")
        written = sum(value.numel() for key, value in saved.items() if key.startswith(("model/", "optimizer/")))
        assert written / (everything + 2 * trainable) == pytest.approx(1 / (2 + (name == "ddp3")), abs=0.08)
        assert f"rng/{rank}/torch" in saved


def test_the_documented_reader_puts_the_pieces_together(launched):
    tensors = documented_reader()(launched[1] / "indexed" / "checkpoints" / "step-00000020")
    for name, value in weights(launched[1] / "indexed").items():
        assert torch.equal(tensors["model/" + name.replace("head.weight", "embedding.weight")], value)


def test_the_saved_model_gives_the_logged_validation_loss_in_one_process(launched):
    from trainer.data.examples import Examples, Job

    model = toy.Model(ToyConfig()).eval()
    model.load_state_dict(weights(launched[1] / "indexed"), strict=True)
    loaded = Examples(None, toy.augment, toy.collate, toy.count, 10, 0, False, False)[Job(toy.make_rows(1000, 10), 0)]
    assert curve(launched[1] / "indexed", "val/count")[-1] == loaded.counts[0]
    expected = toy.loss(model, loaded.batches[0])["loss"].item() / loaded.counts[0]
    assert curve(launched[1] / "indexed", "val/loss")[-1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("indexed", [LAUNCHES["fsdp"], LAUNCHES["zero3"], LAUNCHES["ddp"]]),
        ("stream", [["deepspeed_zero2", "--zero_stage", 1], [*LAUNCHES["fsdp"], "--num_processes", 3]]),
    ],
)
def test_one_run_passes_from_strategy_to_strategy(name, launches, reference, tmp_path):
    words = arguments(tmp_path / "run", RUNS[name])
    for number, launch in enumerate(launches, 1):
        output = run(*launcher(*launch), TOY, *words, "--fault", f"SIGUSR1@{4 * number}:1", code=None)
        assert f"stopped at step {4 * number} by SIGUSR1" in output
        (tmp_path / "run.struck").unlink()
    toy.train(parse(ToyConfig, list(map(str, words)))[0])
    assert_follows(tmp_path / "run", reference(name))


def test_two_machines(reference, tmp_path):
    port, runs = free_port(), in_turn(*(arguments(tmp_path / name, RUNS[name]) for name in ("indexed", "stream")))
    with ExitStack() as stack:
        launches = (launcher("multi_node", "--machine_rank", rank, "--main_process_port", port) for rank in (0, 1))
        machines = [stack.enter_context(started(*launch, TOY, *runs)) for launch in launches]
        outputs = [machine.communicate(timeout=300)[0] for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], outputs
    for name in ("indexed", "stream"):
        assert_follows(tmp_path / name, reference(name))


def test_torchrun_restarts_a_job_whose_rank_died_and_it_resumes(reference, tmp_path):
    torchrun = [BIN / "torchrun", "--nproc_per_node", 2, "--master_port", free_port(), "--max_restarts", 1]
    output = run(*torchrun, TOY, *arguments(tmp_path / "run", "--fault SIGKILL@13:1"))
    assert "resumed from step 10" in output
    assert_follows(tmp_path / "run", reference("indexed"))


def test_an_exception_on_one_rank_ends_all_with_its_cause(tmp_path):
    output = run(*launcher("ddp"), TOY, *arguments(tmp_path / "run", "--fault raise@7:1"), code=None)
    assert re.search(r"rank 1 failed:.*the planted fault", output, re.DOTALL)
    assert checkpoints(tmp_path / "run") == [5]


def test_when_rank_0_cannot_write_all_stop_with_the_cause(tmp_path):
    (tmp_path / "limited").write_text(f'#!/bin/bash\n[[ $RANK == 0 ]] && ulimit -f 100\nexec {sys.executable} "$@"\n')
    (tmp_path / "limited").chmod(0o755)
    output = run(*launcher("ddp", "--no_python"), tmp_path / "limited", TOY, "--out", tmp_path / "run", code=None)
    assert "error: cannot write the checkpoint of step 5" in output and checkpoints(tmp_path / "run") == []


def test_a_model_that_the_main_process_alone_could_build_first(tmp_path):
    """The main process builds before the others, and FSDP starts from its weights even if theirs differ."""
    script = f"""
import os, sys, time, torch, trainer
sys.path.insert(0, {str(TOY.parent)!r})
import toy
def build(config):
    if os.environ["RANK"] == "0":
        time.sleep(1)
        open({str(tmp_path / "downloaded")!r}, "x")
    else:
        open({str(tmp_path / "downloaded")!r})
        torch.manual_seed(99)
    return toy.build(config)
trainer.main(build, toy.ToyConfig)
"""
    (tmp_path / "script.py").write_text(script)
    run(*launcher("fsdp"), tmp_path / "script.py", *arguments(tmp_path / "run", "--steps 3"))
    toy.train(replace(ToyConfig(), out=tmp_path / "reference", steps=3, micro_batch_size=2))
    torch.testing.assert_close(
        trainer.load(tmp_path / "run").weights, weights(tmp_path / "reference"), rtol=0, atol=1e-4
    )
