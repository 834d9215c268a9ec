"""`trainer.Checkpoints` with the loaders, samplers and loops that scripts have. An exception stands in for the kill."""

import gc
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from harness import checkpoints, cli, contents
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Sampler, get_worker_info

import trainer
from trainer.private.accelerator import AccelerateState

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler", "ignore:Seems like `optimizer.step")
READ = []


class Killed(Exception):
    pass


class Noisy(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 22

    def __getitem__(self, index):
        READ.append(index)
        noise = random.random() + np.random.rand() + torch.rand(()).item() + self.generator.random()
        return {"x": float(index) + noise / 8}


class InPlace(Sampler):
    def __init__(self):
        self.order, self.epochs = list(range(22)), 0

    def __len__(self):
        return 22

    def __iter__(self):
        self.epochs += 1
        random.shuffle(self.order)
        return iter(self.order[self.epochs :] + self.order[: self.epochs])


class AsItGoes:
    def __len__(self):
        return 7

    def __iter__(self):
        return (random.sample(range(22), random.randint(1, 4)) for _ in range(7))


class OwnStream(IterableDataset):
    start, stride = 0, 1

    def __iter__(self):
        return ({"x": number + random.random()} for number in range(self.start, 25, self.stride))


def split_among_workers(_):
    info = get_worker_info()
    info.dataset.start, info.dataset.stride = info.id, info.num_workers


def counted(row):
    READ.append(row["x"])
    return row


def noisy(row):
    return {"x": row["x"] + random.random()}


def noisy_rows(rows):
    return {"x": [x + random.random() for x in rows["x"][1:]]}


def generated(shards):
    yield from ({"x": float(100 * shard + number)} for shard in shards for number in range(7 + shard))


def stream(rows=40):
    return datasets.Dataset.from_dict({"x": np.arange(rows, dtype=float)}).to_iterable_dataset(3)


def from_a_generator():
    return datasets.IterableDataset.from_generator(generated, gen_kwargs={"shards": [0, 1, 2]})


LOADERS = {
    "shuffled": lambda **o: DataLoader(Noisy(), 3, shuffle=True, **o),
    "own generator": lambda **o: DataLoader(Noisy(), 3, True, generator=torch.Generator().manual_seed(1), **o),
    "with replacement": lambda **o: DataLoader(d := Noisy(), 3, sampler=RandomSampler(d, True, 100), **o),
    "in place": lambda **o: DataLoader(Noisy(), 3, sampler=InPlace(), drop_last=True, **o),
    "as it goes": lambda **o: DataLoader(Noisy(), batch_sampler=AsItGoes(), **o),
    "unbatched": lambda **o: DataLoader([{"x": torch.rand(2)} for _ in range(9)], None, shuffle=True, **o),
    "own stream": lambda **o: DataLoader(OwnStream(), 3, worker_init_fn=split_among_workers, **o),
    "stream": lambda **o: DataLoader(stream().shuffle(0, buffer_size=6), 3, **o),
    "noisy stream": lambda **o: DataLoader(from_a_generator().shuffle(0, buffer_size=5).map(noisy), 3, **o),
    "noisy batches": lambda **o: DataLoader(stream().map(noisy_rows, batched=True, batch_size=7), 3, **o),
}


def loop(folder, make_loader, kill_at=None, *, prepares=True, most_batches=None, every=1, lr=0.1, name_it=True):
    """Returns the weights and the batches seen. Without a folder it is the plain loop."""
    seen = []
    with AccelerateState().installed(), suppress(Killed):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        set_seed(0)
        model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr)
        scheduler, loader, totals = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), make_loader(), {"n": 0}
        model, optimizer = accelerator.prepare(model, optimizer)
        loader = accelerator.prepare(loader) if prepares else loader
        named = {"totals": totals, "every": every} | ({"scheduler": scheduler} if name_it else {})
        saved = folder and trainer.Checkpoints(
            accelerator, folder, model=model, optimizer=optimizer, loader=loader, **named
        )
        torch.rand(1)
        for epoch in saved.epochs(3) if saved else range(3):
            if epoch:  # at the top, where a resume runs it a second time
                scheduler.step()
            totals["n"] = 0
            for number, batch in enumerate(saved.batches(), saved.batch) if saved else enumerate(loader):
                if len(seen) == kill_at:
                    raise Killed
                seen.append((epoch, number, batch["x"].tolist()))
                totals["n"] += 1
                with accelerator.accumulate(model):
                    accelerator.backward((model(batch["x"].float()[:, None]) - totals["n"]).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                if number == most_batches:
                    break
    return model.state_dict(), seen


def assert_resumes(make_loader, kills, **options):
    weights, seen = loop(tempfile.mkdtemp(), make_loader, **options)
    folder = tempfile.mkdtemp()
    for kill_at in (*kills, None):
        resumed, rest = loop(folder, make_loader, kill_at, **options)
        assert all(batch in seen for batch in rest)
    assert rest == seen[len(seen) - len(rest) :] and len(rest) < len(seen)
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
    return weights


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    READ.clear()
    gc.freeze()  # each start looks through all objects, and the test suite has millions
    yield
    gc.unfreeze()


@pytest.mark.parametrize(
    "workers", ["none", pytest.param("two", marks=pytest.mark.slow), pytest.param("persistent", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", LOADERS)
def test_any_loader_resumes_bit_for_bit_and_gives_the_plain_loops_run(kind, workers):
    def make():
        return LOADERS[kind](num_workers=0 if workers == "none" else 2, persistent_workers=workers == "persistent")

    weights = assert_resumes(make, kills=(3, 5, 2, 4))
    draws_apart = kind == "as it goes" or (
        workers == "none" and kind in ("own stream", "noisy stream", "noisy batches")
    )
    if not draws_apart:
        torch.testing.assert_close(loop(None, make)[0], weights, rtol=0, atol=0)


@settings(max_examples=15)
@given(
    kind=st.sampled_from(list(LOADERS)),
    kills=st.lists(st.integers(5, 7), min_size=1, max_size=2),
    prepares=st.booleans(),
    most_batches=st.sampled_from([None, 4, 5]),
)
def test_so_does_an_unprepared_one_and_a_loop_that_leaves_its_epochs_early(kind, kills, prepares, most_batches):
    assert_resumes(LOADERS[kind], kills, prepares=prepares, most_batches=most_batches, every=2)


def test_a_resume_reads_no_example_that_is_done(tmp_path):
    done = loop(tmp_path, LOADERS["shuffled"], kill_at=4)[1]
    READ.clear()
    loop(tmp_path, LOADERS["shuffled"], kill_at=1)
    assert READ and not set(READ) & {int(x) for _, _, batch in done for x in batch}


def test_a_stream_transforms_no_row_that_is_done_and_reads_a_few_buffers_again(tmp_path):
    below = []

    def make():
        rows = stream(3000).map(lambda row: below.append(row) or row)
        return DataLoader(rows.shuffle(0, buffer_size=20).map(counted), 50)

    done = {x for _, _, batch in loop(tmp_path, make, kill_at=40)[1] for x in batch}
    READ.clear(), below.clear()
    loop(tmp_path, make, kill_at=0)
    assert len(READ) == 100 and not set(READ) & done and len(below) < 100 + 10 * 20


def test_what_a_resume_would_lose_or_ignore_is_refused(tmp_path):
    with pytest.raises(trainer.InputError, match="as in scheduler=scheduler"):
        loop(tmp_path / "a", LOADERS["shuffled"], name_it=False)
    loop(folder := tmp_path / "b", LOADERS["shuffled"], kill_at=5)
    before = contents(folder)
    with pytest.raises(trainer.InputError, match=r"lr was 0\.1 and is now 0\.2"):
        loop(folder, LOADERS["shuffled"], lr=0.2)
    with pytest.raises(trainer.InputError, match="batch_size was 3 and is now 4"):
        loop(folder, lambda: DataLoader(Noisy(), 4))
    with pytest.raises(trainer.InputError, match="a script with its own loop"):
        trainer.train(lambda _: None, trainer.Config(out=folder))
    assert contents(folder) == before


def two_models(folder, steps, **names):
    with AccelerateState().installed():
        accelerator = Accelerator(cpu=True)
        set_seed(0)
        model, things = nn.Linear(1, 1), {"critic": nn.Linear(1, 1), "scale": nn.Parameter(torch.ones(()))}
        optimizer = torch.optim.Adam([*model.parameters(), things["scale"]], 0.1)
        things |= {"other": torch.optim.Adam(things["critic"].parameters(), 0.1), "draws": np.random.default_rng(0)}
        named = {name: thing for name, thing in things.items() if names.get(name, True)}
        loader = DataLoader(torch.arange(9.0)[:, None])
        saved = trainer.Checkpoints(
            accelerator, folder, model=model, optimizer=optimizer, loader=loader, every=1, **named
        )
        for batch in saved.batches():
            (things["critic"](model(batch)) * things["scale"] - things["draws"].random()).square().sum().backward()
            for own in (optimizer, things["other"]):
                own.step()
                own.zero_grad()
            if saved.step == steps:
                break
        return saved, [*model.parameters(), *things["critic"].parameters(), things["scale"]]


def test_further_models_optimizers_tensors_and_generators_are_saved_or_missed_by_name(tmp_path):
    two_models(tmp_path / "a", 5)
    saved, weights = two_models(tmp_path / "a", None)
    torch.testing.assert_close(weights, two_models(tmp_path / "b", None)[1], rtol=0, atol=0)
    assert checkpoints(tmp_path / "a") == [8, 9] and "critic" in trainer.load(tmp_path / "a").others
    with pytest.raises(trainer.InputError, match="two passes"):
        next(saved.batches())
    with pytest.raises(trainer.InputError, match="start the loop's Adam anew"):
        two_models(tmp_path / "c", None, other=False)
    with pytest.raises(trainer.InputError, match="a parameter of no model"):
        two_models(tmp_path / "d", None, scale=False)


def test_the_folder_may_hold_the_scripts_own_files_and_the_process_is_left_as_it_was(tmp_path, capsys):
    own = {tmp_path / "config.json": b"{}", tmp_path / "notes.txt": b"mine"}
    for path, text in own.items():
        path.write_bytes(text)
    (tmp_path / "model").mkdir()
    weights = loop(tmp_path, LOADERS["shuffled"], every=5)[0]
    assert own.items() <= contents(tmp_path).items() and not torch.are_deterministic_algorithms_enabled()
    torch.testing.assert_close(trainer.load(tmp_path).weights, dict(weights), rtol=0, atol=0)
    assert loop(tmp_path, LOADERS["shuffled"])[1] == []
    cli("inspect", tmp_path)
    assert "finished" in (said := capsys.readouterr().out) and "10 sound, 12 sound" in said
    cli("export", tmp_path, Path(tmp_path, "exported"))
