"""Whatever plain torch trains is trained, resumed exactly and exported whole."""

import math
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
import toy
from harness import curve, points, rewound
from jobs import Queue, rows
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import trainer
from trainer import Config, InputError, Task

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range|Sparse invariant)")


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return nn.Linear.forward(self, x) * (1 + self.calls / 100)

    def get_extra_state(self):
        return {"calls": self.calls, "history": [torch.arange(self.calls), (None, "text")]}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Hooked(nn.Linear):
    calls = 0
    forward = Counting.forward

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}calls"] = self.calls

    def _load_from_state_dict(self, state, prefix, *rest):
        self.calls = state.pop(f"{prefix}calls")
        super()._load_from_state_dict(state, prefix, *rest)


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("means", torch.zeros(1))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def forward(self, x):
        if self.training:
            self.means = torch.cat([self.means, x.mean()[None]])
        return super().forward(x - self.means.mean())

    def _load_from_state_dict(self, state, prefix, *rest):
        self.means = torch.empty_like(state[f"{prefix}means"])
        super()._load_from_state_dict(state, prefix, *rest)


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("edges", torch.eye(6).roll(1, 0).to_sparse())

    def forward(self, x):
        return super().forward((self.edges @ x.T).T)


class Spectral(nn.Module):
    def __init__(self, dtype=torch.complex64):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 3, dtype=dtype))

    def forward(self, x):
        return (x.to(self.weight.dtype) @ self.weight).abs()


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.bag(x.abs().long()))


def quantised():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def around(wrap):
    return lambda: nn.Sequential(wrap(nn.Linear(6, 32)), nn.Tanh(), wrap(nn.Linear(32, 3)))


def using(kind, **options):
    return lambda model, config: kind(model.parameters(), config.lr, **options)


MODELS = {
    "spectral norm": (around(parametrizations.spectral_norm), None),
    "the older spectral norm": (around(nn.utils.spectral_norm), None),
    "weight norm": (around(parametrizations.weight_norm), None),
    "orthogonal": (around(parametrizations.orthogonal), None),
    "a wrapper that renames": (around(checkpoint_wrapper), None),
    "extra state": (lambda: nn.Sequential(Counting(6, 3)), None),
    "its own entries": (lambda: nn.Sequential(Hooked(6, 3)), None),
    "quantisation": (quantised, None),
    "a growing buffer": (Growing, None),
    "a sparse buffer": (Graph, None),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(), nn.LazyLinear(3)), None),
    "complex": (Spectral, None),
    "sparse gradients": (Words, None),
    "sparse gradients, Adagrad": (Words, using(torch.optim.Adagrad)),
    "sparse momentum": (Words, using(torch.optim.SGD, momentum=0.9)),
    "a factored optimizer": (around(lambda layer: layer), using(torch.optim.Adafactor)),
}


def loss(model, batch):
    return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")}


def build_for(make, optimizer=None, loss=loss):
    return lambda _: Task(model=make(), train_data=rows(40, 0), val_data=rows(9, 1), loss=loss, optimizer=optimizer)


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(value.to_dense(), theirs[name].to_dense(), rtol=0, atol=0)
        else:
            assert repr(value) == repr(theirs[name])


@pytest.mark.slow
@pytest.mark.parametrize("ema", [0.0, 0.8])
@pytest.mark.parametrize("name", MODELS)
def test_it_trains_resumes_exactly_and_is_exported_whole(name, ema, tmp_path):
    build = build_for(*MODELS[name])
    config = Config(out=tmp_path / "a", steps=6, batch_size=8, lr=0.02, save_every=3, eval_every=2, keep=9, ema=ema)
    trained = trainer.train(build, config).model.state_dict()
    resumed = trainer.train(build, replace(config, out=rewound(config.out, tmp_path / "b", 3))).model.state_dict()
    assert_equal(resumed, trained)
    assert points(tmp_path / "b") == points(tmp_path / "a") and len(set(curve(config.out, "val/loss"))) == 3
    unobserved = trainer.train(lambda c: replace(build(c), val_data=None), replace(config, out=tmp_path / "c"))
    assert_equal(unobserved.model.state_dict(), trained)
    for checkpoint in (None, "last"):
        (fresh := build(config).model).load_state_dict(trainer.load(config.out, checkpoint).weights)
        assert_equal(fresh.state_dict(), trained)
    started = trainer.train(build, replace(config, out=tmp_path / "d", init_from=config.out, steps=1, lr=1e-9, ema=0))
    for ours, theirs in zip(started.model.parameters(), fresh.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs)


def test_a_buffer_that_appears_in_training_resumes(tmp_path):
    build, config = build_for(lambda: Queue(6, 3)), Config(out=tmp_path / "a", steps=4, save_every=2)
    trained = trainer.train(build, config).model.state_dict()
    assert "seen" in trained
    assert_equal(
        trainer.train(build, replace(config, out=rewound(config.out, tmp_path / "b", 2))).model.state_dict(), trained
    )
    assert_equal(trainer.train(build, config).model.state_dict(), trained)


@pytest.mark.parametrize("make", [Growing, quantised])
@pytest.mark.parametrize("bad_step", [1, 2])
def test_a_bad_step_leaves_a_buffer_in_its_earlier_shape(make, bad_step, tmp_path):
    calls = iter(range(1, 9))

    def spoilt(model, batch):
        return loss(model, (batch[0] * (math.nan if model.training and next(calls) == bad_step else 1), batch[1]))

    result = trainer.train(build_for(make, loss=spoilt), Config(out=tmp_path, steps=3))
    assert not any(value.isnan().any() for value in result.model.state_dict().values())
    assert result.metrics["train/skipped_steps"] == 1 and len(getattr(result.model, "means", range(3))) == 3


@pytest.mark.parametrize("enables", [True, False])
def test_a_loss_that_takes_input_gradients_evaluates(enables, tmp_path):
    def slope_loss(model, batch):
        with torch.set_grad_enabled(enables or torch.is_grad_enabled()):
            inputs = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return {"loss": (slope - 1).square().sum()}

    result = trainer.train(build_for(lambda: nn.Linear(6, 1), loss=slope_loss), Config(out=tmp_path, steps=2))
    assert result.metrics["val/loss"] == pytest.approx((result.model.weight - 1).square().sum().item())


def test_sparse_gradients_are_clipped_as_dense_ones_are(tmp_path):
    def dense():
        (model := Words()).bag.sparse = False
        return model

    for name, make in (("sparse", Words), ("dense", dense)):
        trainer.train(build_for(make, using(torch.optim.SGD)), Config(out=tmp_path / name, steps=3, clip=0.01, lr=1))
    torch.testing.assert_close(trainer.load(tmp_path / "sparse").weights, trainer.load(tmp_path / "dense").weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["arrays", "floats", "datasets"])
def test_floats_get_the_models_precision(kind, dtype, tmp_path):
    seen, value = [], 1700000001.25
    data = [{"x": np.array([value]) if kind == "arrays" else [value]}] * 10

    def noting(model, batch):
        seen.append(batch["x"][0])
        return {"loss": model(batch["x"]).sum()}

    data = datasets.Dataset.from_list(data) if kind == "datasets" else data
    task = Task(model=nn.Linear(1, 1).to(dtype), train_data=data, val_data="holdout", loss=noting)
    trainer.train(task, Config(out=tmp_path, steps=1))
    torch.testing.assert_close(seen, [torch.tensor([value], dtype=dtype)] * 2, rtol=0, atol=0)


def test_lazy_layers_get_the_same_weights_whatever_the_micro_batch(tmp_path):
    for micro in (2, 8):
        config = Config(out=tmp_path / str(micro), steps=1, lr=1e-12, batch_size=8, micro_batch_size=micro)
        trainer.train(build_for(MODELS["lazy"][0]), config)
    two, eight = (trainer.load(tmp_path / name).weights for name in "28")
    assert torch.equal(two["3.weight"], eight["3.weight"]) and eight["1.num_batches_tracked"] == 1


def with_unused_lazy_layer():
    (model := nn.Linear(6, 3)).spare = nn.LazyLinear(2)
    return model


def with_an_object_as_state():
    (model := Counting(6, 3)).calls = Ellipsis
    model.get_extra_state = lambda: object()
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_unused_lazy_layer, r"spare\.weight.* is lazy"),
        (lambda: Spectral(torch.complex128), "model/weight is torch.complex128"),
        (with_an_object_as_state, "is a object, which a checkpoint cannot hold"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_the_first_step(make, message, tmp_path):
    with pytest.raises(InputError, match=message):
        trainer.train(build_for(make), Config(out=tmp_path))
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_lstm_trains_in_half_precision_on_any_cpu(precision, tmp_path):
    def loss(model, batch):
        return {"loss": model(batch[0][:, None])[0].square().sum()}

    task = toy.regression(model=nn.LSTM(4, 4, batch_first=True), loss=loss)
    result = trainer.train(task, trainer.Config(out=tmp_path, steps=3, precision=precision))
    assert result.metrics["train/grad_norm"] > 0
