"""Deferred models under FSDP, HSDP, ZeRO-3 and offloading; the index of a checkpoint; exports in shards."""

import json
import shutil
from dataclasses import replace
from functools import cache

import large_jobs
import pytest
import samples
import torch
import toy
from harness import assert_follows, assert_identical, cli, events, launcher, rewound, run, weights
from hypothesis import given
from hypothesis import strategies as st
from large_jobs import RUNS
from safetensors.torch import load_file, save_file

import trainer
from trainer import Config, InputError, make_accelerator
from trainer.checkpoint.index import index_of, parts_within
from trainer.checkpoint.manifest import find_damage
from trainer.checkpoint.tensor_file import CODES, TensorFile, write_tensors

OFFLOADED = ["--offload_optimizer_device", "cpu"]
LAUNCHES = {
    "fsdp": (
        ["fsdp", "--fsdp_offload_params", "true"],
        ["toy", "warm", "distillation", "adversarial", "lm", "warm-lm", "lora", "full"],
        "FSDP2 in 3 units, offloaded",
    ),
    "hsdp": (["hsdp"], ["toy", "distillation", "full"], "FSDP2 in 3 units, 2 replicas of 2 shards"),
    "zero3": (
        ["deepspeed_zero3", *OFFLOADED, "--offload_param_device", "cpu"],
        ["toy", "toy-bf16", "distillation", "lora"],
        "ZeRO-3, optimizer and weights offloaded",
    ),
    "zero2": (["deepspeed_zero2", *OFFLOADED], ["toy"], "ZeRO-2, optimizer offloaded"),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    samples.text_file(folder / "text.txt")
    samples.sums_file(folder / "sums.jsonl")
    samples.tiny_language_model(folder / "Llama")
    toy.train(replace(large_jobs.TOY, out=folder / "earlier", seed=3))
    RUNS["lm"](folder, folder / "earlier-lm")
    return folder


@pytest.fixture(scope="module")
def reference(home):
    return cache(lambda name: (RUNS[name](home, home / name), home / name)[1])


@pytest.fixture(scope="module")
def launch(home, reference, tmp_path_factory):
    @cache
    def launched(name):
        folder, (flags, runs, _) = tmp_path_factory.mktemp(name), LAUNCHES[name]
        # Each takes over a run: HSDP from one process, and the others from HSDP.
        rewound(reference("toy") if name == "hsdp" else launched("hsdp")[0] / "toy", folder / "toy:moved", 5)
        refused = large_jobs.REFUSED if name == "fsdp" else ()
        return folder, run(*launcher(*flags), large_jobs.__file__, home, folder, *runs, "toy:moved", *refused)

    return launched


def noted(folder, name, rank=1):
    return json.loads((folder / f"{name}.{rank}").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "name"), [(key, name) for key, own in LAUNCHES.items() for name in own[1]])
def test_a_deferred_model_follows_one_process_and_resumes_bit_for_bit(strategy, name, launch, reference):
    folder, output = launch(strategy)
    assert LAUNCHES[strategy][2] in output
    if not name.endswith("16"):
        assert_follows(folder / name, reference(name), 5e-4)
    assert_identical(folder / f"{name}:resumed", folder / name)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", LAUNCHES)
def test_checkpoints_move_to_and_from_hsdp(strategy, launch, reference, home, tmp_path):
    assert_follows(launch(strategy)[0] / "toy:moved", reference("toy"))
    RUNS["toy"](home, rewound(launch(strategy)[0] / "toy", tmp_path / "run", 5))
    assert_follows(tmp_path / "run", reference("toy"))


@pytest.mark.slow
def test_a_process_reads_its_shard_alone_and_a_resume_makes_no_first_weights(launch, home):
    folder, _ = launch("fsdp")
    earlier = sum(tensor.nbytes for tensor in weights(home / "earlier-lm").values())
    assert noted(folder, "warm-lm")["read"]["model.safetensors"] == pytest.approx(earlier / 2, rel=0.02)
    assert noted(folder, "lm")["replays"] > 10 > noted(folder, "lm:resumed")["replays"]
    read = noted(folder, "toy:resumed")["read"]
    assert read["rank-00000.safetensors"] < 0.05 * read["rank-00001.safetensors"]


@pytest.mark.slow
def test_a_large_model_that_fsdp_cannot_cut_is_warned_of_until_its_blocks_have_a_class(tmp_path):
    output = run(*launcher("fsdp"), large_jobs.__file__, tmp_path, tmp_path, "bare-blocks:once", "own-blocks:once")
    before, after = output.split("bare-blocks:once/model")
    assert "found no repeated blocks" in before
    assert "found no repeated blocks" not in after and "FSDP2 in 3 units" in after


@pytest.mark.slow
def test_what_fsdp_cannot_keep_is_refused_by_name(launch):
    assert "seeded the deferred Model differently" in launch("fsdp")[1]
    assert "--same-bits does not work under FSDP" in launch("fsdp")[1]


@pytest.mark.slow
def test_the_replicas_of_hsdp_share_the_writing_and_count_once_in_a_histogram(launch, reference):
    folder, _ = launch("hsdp")
    files = sorted((folder / "toy" / "checkpoints" / "step-00000010").glob("*.safetensors"))
    written = [sum(v.numel() for key, v in load_file(file).items() if key.startswith("optimizer/")) for file in files]
    trainable = sum(p.numel() for p in toy.Model(large_jobs.TOY).parameters() if p.requires_grad)
    assert sum(written) == 2 * trainable and max(written) < 1.3 * min(written)
    ours, theirs = (events(f).Histograms("weights/embedding.weight")[0] for f in (folder / "toy", reference("toy")))
    assert ours.histogram_value.num == theirs.histogram_value.num


@pytest.mark.slow
def test_a_changed_list_of_tensors_in_a_manifest_is_damage(launch, tmp_path):
    folder = shutil.copytree(launch("hsdp")[0] / "toy" / "checkpoints" / "step-00000010", tmp_path / "step-00000010")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["tensors"]["model/head.bias"]["runs"][0][0] += 1
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert "list of tensors" in find_damage(folder)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"TP": 2, "DP_SHARD": 2}, "tensor parallelism"),
        ({"CP": 2, "DP_SHARD": 2}, "context parallelism"),
        ({"DP_REPLICATE": 4}, "dp_shard_size above 1"),
        ({"DP_REPLICATE": 3, "DP_SHARD": 2}, "need 6 processes, and there are 4"),
    ],
)
def test_other_kinds_of_parallelism_are_refused_by_name(sizes, message, monkeypatch):
    env = {"ACCELERATE_USE_FSDP": "true", "ACCELERATE_USE_PARALLELISM_CONFIG": "true", "WORLD_SIZE": 4}
    for name, value in (env | {f"PARALLELISM_CONFIG_{key}_SIZE": size for key, size in sizes.items()}).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InputError, match=message):
        make_accelerator(Config())


@given(st.lists(st.sampled_from([0, 3, 3, 3, 5]), min_size=1, max_size=12), st.data())
def test_the_index_finds_any_range_of_any_division(lengths, data):
    order, elements = data.draw(st.permutations(range(len(lengths))) | st.just(range(len(lengths)))), {}
    for rank in order:
        elements[rank] = range(start := sum(map(len, elements.values())), start + lengths[rank])
    layouts = ({"t": ("F32", [sum(lengths)], own.start, len(own))} for _, own in sorted(elements.items()))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, sum(lengths))] * 2)))
    parts = parts_within(index_of(layouts)["t"]["runs"], start, stop)
    assert [at for part in parts for at in elements[part.rank][part.start : part.stop]] == list(range(start, stop))


def test_the_index_does_not_grow_with_the_processes():
    layouts = ({"t": ("F32", [4090], 8 * rank, min(8, 4090 - 8 * rank))} for rank in range(512))
    assert index_of(layouts)["t"]["runs"] == [[0, 511, 0, 8], [511, 1, 4088, 2]]


@given(st.lists(st.tuples(st.sampled_from(list(CODES)), st.lists(st.integers(0, 4), max_size=3)), max_size=6))
def test_our_files_and_those_of_safetensors_are_read_by_both(tmp_path, kinds):
    def noise(dtype, shape):
        count = int(torch.tensor(shape).prod()) * dtype.itemsize
        return (
            torch.randint(2 if dtype == torch.bool else 100, (count + 8,), dtype=torch.uint8)[:count]
            .view(dtype)
            .view(shape)
        )

    def as_bytes(state):
        return {
            name: (t.dtype, t.shape, t.flatten().contiguous().view(torch.uint8).tolist()) for name, t in state.items()
        }

    tensors = {
        f"é{at}": noise(*kind)
        for at, kind in enumerate(kinds)
        if "float8_e8" not in str(kind) and "uz" not in str(kind)
    }
    write_tensors(tensors, tmp_path / "ours", {})
    save_file(tensors, tmp_path / "theirs")
    ours = {name: stored.tensor() for name, stored in TensorFile(tmp_path / "theirs").tensors().items()}
    assert as_bytes(load_file(tmp_path / "ours")) == as_bytes(ours) == as_bytes(tensors)


@pytest.mark.slow
def test_a_large_model_is_exported_in_shards_that_stock_transformers_loads(home, reference, tmp_path, monkeypatch):
    import transformers

    expected = weights(reference("full"))
    merged = trainer.load(reference("lora")).model.merge_and_unload().state_dict()
    monkeypatch.setenv("TRAINER_SHARD_MB", "0.03")
    RUNS["full"](home, tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "export", "--checkpoint", "last")
    cli("export", reference("lora"), tmp_path / "merged", "--merge")
    for folder, state in (("run/model", expected), ("export", expected), ("merged", merged)):
        assert len(list((tmp_path / folder).glob("model-0*-of-0*.safetensors"))) > 2
        stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(stock.state_dict(), state, rtol=0, atol=0)
        torch.testing.assert_close(trainer.load(tmp_path / folder).weights, dict(state), rtol=0, atol=0)
    monkeypatch.delenv("TRAINER_SHARD_MB")
    cli("export", tmp_path / "export", tmp_path / "in-one")
    assert [path.name for path in (tmp_path / "in-one").glob("model*")] == ["model.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [None, "last"])
def test_a_loaded_model_outlives_its_files(checkpoint, launch, tmp_path):
    trained = trainer.load(shutil.copytree(folder := launch("hsdp")[0] / "toy", tmp_path / "run"), checkpoint)
    shutil.rmtree(tmp_path / "run")
    torch.testing.assert_close(trained.weights, weights(folder), rtol=0, atol=0)
