"""Measures the trainer beside its peers, interleaved in one run, and prints Markdown tables.

    python scripts/benchmark.py --data FOLDER [BENCHMARK...]

FOLDER holds tinyshakespeare.txt, cifar10/ (Parquet), gsm8k/train.jsonl and adult.data.
The peers come with the `peers` extra. Run it on an idle machine.
"""

import argparse
import multiprocessing
import os
import platform
from pathlib import Path

import torch
from benchmarks import (
    cluster_plan,
    fast_paths,
    growth,
    grpo,
    large_model,
    lora,
    own_scripts,
    pretraining,
    processes,
    qlora,
    races,
    resume,
    same_bits,
    saves,
    steps,
    streams,
    tables,
    targets,
)
from benchmarks.peers import DEVICE

from trainer.devices.cpu import cpu_features, usable_cores
from trainer.devices.device import device_name

BENCHMARKS = {
    "targets": targets.measure,
    "mlp": steps.mlp,
    "cifar": steps.cifar,
    "gpt": steps.gpt,
    "lora": lora.measure,
    "qlora": qlora.measure,
    "grpo": grpo.step,
    "grpo-learning": grpo.learning,
    "shards": pretraining.shards,
    "compile": steps.compiled,
    "scaling": steps.scaling,
    "growth": growth.measure,
    "start": processes.start,
    "time-to-loss": targets.time_to_loss,
    "tables": tables.measure,
    "resume": resume.compare,
    "own-loop": own_scripts.checkpoints_cost,
    "lengths": own_scripts.lengths,
    "streams": streams.measure,
    "saves": saves.measure,
    "store-saves": saves.on_a_store,
    "evaluation-saves": saves.before_evaluations,
    "same-bits": same_bits.measure,
    "large-model": large_model.measure,
    "cluster-plan": cluster_plan.measure,
    "step": targets.steps_alone,
    "head": fast_paths.head_memory,
    "feed": fast_paths.feed,
    "compilations": fast_paths.compilations,
    "precision": steps.precisions,
    "races": races.most_telling,
    "race-gpt2": races.gpt2,
    "race-lm": races.small_lm,
    "race-image": races.small_image,
    "race-lora-short": races.lora_short,
    "race-lora-long": races.lora_long,
    "race-cifar": races.cifar,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", help=f"by default all of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("TRAINER_TEST_DATA"))
    parser.add_argument("--rounds", type=int, default=3, help="how often to repeat each measurement")
    options = parser.parse_args()
    if unknown := set(options.benchmarks) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if options.data is None or not options.data.is_dir():
        parser.error("--data must name the folder with the data")
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "trainer.loop", "datasets"])
    on_gpu = DEVICE.type != "cpu"
    device = device_name(DEVICE) if on_gpu else cpu_features().get("cpu_name", platform.machine())
    print(f"{device}, {usable_cores()} cores, torch {torch.__version__}; medians (lowest to highest)")
    parts_of_others = {"lora", "time-to-loss", "tables", "step", "races"}
    for_a_gpu = {"precision", *(name for name in BENCHMARKS if name.startswith("race-"))}
    left_out = parts_of_others if on_gpu else parts_of_others | for_a_gpu
    for name in options.benchmarks or [name for name in BENCHMARKS if name not in left_out]:
        print(f"\n## {name}\n", flush=True)
        BENCHMARKS[name](options.data.resolve(), options.rounds)


if __name__ == "__main__":
    main()
