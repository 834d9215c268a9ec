"""One process of 512 with a Llama of 70B parameters: start-up, the plan of a save, and a load from 384 processes.

The other processes are torch's fake process group, so no time is spent on the network. The files have real headers and
holes for data, and this process really allocates, fills and reads its shard.
"""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist

import trainer
from benchmarks.measuring import isolated, print_table
from trainer.checkpoint.index import Layout, index_of
from trainer.checkpoint.manifest import MANIFEST, STATE, make_manifest, rank_files
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.share import Share, Snapshot
from trainer.checkpoint.tensor_file import CODES, DTYPES, TensorFile
from trainer.devices.device import peak_memory
from trainer.parallel.ranks import Ranks

RANK, PROCESSES, EARLIER_PROCESSES = 300, 512, 384
LLAMA_70B = {
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def _hollow_file(path: Path, tensors: dict[str, tuple[str, list[int]]]) -> None:
    header, end = {}, 0
    for name, (code, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * DTYPES[code].itemsize
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def _hollow_base(folder: Path, files: int = 30) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_70B))
    model.config.save_pretrained(folder)
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    homes = {
        name: f"model-{at * files // len(shapes) + 1:05d}-of-{files:05d}.safetensors" for at, name in enumerate(shapes)
    }
    for file in set(homes.values()):
        _hollow_file(folder / file, {name: ("BF16", shapes[name]) for name in shapes if homes[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def _layout(snapshot: Snapshot, rank: int, processes: int) -> Layout:
    """What that process of so many would write. The small tensors are the first one's."""
    layout = Layout()
    for name, piece in snapshot.pieces.items():
        if piece.mesh.shards > 1:
            (rows, *rest), each = piece.shape, math.ceil(piece.shape[0] / processes)
            if (own := min(each, rows - rank * each)) > 0:
                layout[name] = "F32", list(piece.shape), rank * each * math.prod(rest), own * math.prod(rest)
        elif rank == 0:
            layout[name] = CODES[piece.data.dtype], list(piece.shape), 0, piece.data.numel()
    return layout


def _manifest(processes: int, index: Any) -> str:
    names = [STATE, *(name for rank in range(processes) for name in rank_files(rank))]
    files = {name: {"bytes": 10**9, "sha256": "0" * 64} for name in names}
    return json.dumps(make_manifest(1, processes, files, index))


def _hollow_checkpoint(folder: Path, snapshot: Snapshot) -> None:
    def layouts() -> Iterator[Layout]:
        for rank in range(EARLIER_PROCESSES):
            layout = _layout(snapshot, rank, EARLIER_PROCESSES)
            _hollow_file(folder / rank_files(rank)[0], {name: (own[0], [own[3]]) for name, own in layout.items()})
            (folder / rank_files(rank)[1]).write_text("{}")
            yield layout

    folder.mkdir()
    (folder / MANIFEST).write_text(_manifest(EARLIER_PROCESSES, index_of(layouts())))
    (folder / STATE).write_text(json.dumps(snapshot.state))


@contextmanager
def _among_fakes() -> Iterator[None]:
    """The others answer as this process does, which also does the main process's work."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def join(ranks: Ranks, alone: bool = False) -> None:
        ranks.rank, ranks.size, ranks.is_main, ranks._group = RANK, PROCESSES, True, None

    launch = {"RANK": RANK, "LOCAL_RANK": 0, "WORLD_SIZE": PROCESSES, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    strategy = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": 2, "ACCELERATE_USE_CPU": "true"}
    os.environ.update({name: str(value) for name, value in (launch | strategy).items()})
    dist.init_process_group("fake", rank=RANK, world_size=PROCESSES, store=FakeStore())
    with patch.multiple(
        Ranks,
        __init__=join,
        _reduced=lambda _, values, operation: list(values),
        _from_main=lambda _, value: value,
        gather=lambda _, value: [value] * PROCESSES,
    ):
        yield


def _rehearse() -> list[list[str]]:
    from transformers import LlamaForCausalLM

    _hollow_base(Path("base"))
    before = psutil.Process().memory_info().rss
    rows, opened, open_file = [], set(), TensorFile.__init__

    def noting(file: TensorFile, path: Any, *options: Any) -> None:
        opened.add(path)
        open_file(file, path, *options)

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        opened.clear()
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        began = time.perf_counter()
        yield
        added = peak_memory(torch.device("cpu")) - before
        rows.append([name, f"{time.perf_counter() - began:.1f}", f"{added / 1e6:,.0f}", str(len(opened))])

    def build(_: Any) -> trainer.Task:
        with trainer.deferred_init():
            model = LlamaForCausalLM.from_pretrained("base", dtype=torch.float32)
        return trainer.Task(model=model, train_data=torch.zeros(PROCESSES, 8), loss=lambda *_: {})

    config = trainer.Config(batch_size=PROCESSES, steps=2)
    with _among_fakes(), patch.object(TensorFile, "__init__", noting), ExitStack() as stack:
        with phase("start-up from Hugging Face's files"):
            accelerator = trainer.make_accelerator(config)
            run = stack.enter_context(trainer.Run(accelerator, build, config))
            model, optimizer = accelerator.prepare(run.task.model, trainer.make_optimizer(run.task, run.config))
            run.restore(model, optimizer)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        with phase("the plan of a save, on every process"):
            Share.of(snapshot := run._state.snapshot(0, {}), RANK, PROCESSES).metadata()
        messages = [json.dumps(_layout(snapshot, rank, PROCESSES)) for rank in range(PROCESSES)]
        with phase("the index, on the main process, at its first save only"):
            manifest = _manifest(PROCESSES, index_of(map(json.loads, messages)))
        _hollow_checkpoint(Path("earlier"), snapshot)
        del messages, snapshot
        optimizer.state.clear()
        with phase(f"a load of the checkpoint of {EARLIER_PROCESSES} processes"):
            run._state.load(Checkpoint(Path("earlier")))
    return [*rows, [f"(the manifest has {len(manifest) / 1e6:.2f} MB)", "", "", ""]]


def measure(_data: Path, _rounds: int) -> None:
    print_table(["phase", "seconds", "peak MB above the bare process", "tensor files opened"], isolated(_rehearse))
