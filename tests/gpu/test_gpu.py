"""A user's own task on one accelerator."""

import collections
import copy
import os
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace

import pytest
import samples
import torch
import torch.nn.functional as F
import toy
from devices import DEVICE, IS_SIMULATED, TOLERANCE, measure_budgets, only_real, only_simulated, waits_in_steps
from harness import assert_follows, assert_identical, assert_same_weights, curve, rewound
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from toy import ToyConfig

import trainer
from trainer.checkpoint.staging import Staging
from trainer.data.placement import pinned, to_device
from trainer.devices import device
from trainer.parallel.optimizer import _obeys_found_inf
from trainer.recipes.tabular.mlp import MLPBlock

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=only_real)])
def test_a_deterministic_run_resumes_bit_for_bit(precision, compiled, tmp_path):
    config = ToyConfig(out=tmp_path / "a", steps=10, precision=precision, compile=compiled, deterministic=True, ema=0.9)
    assert toy.train(config).model.head.weight.device.type == DEVICE.type
    with pytest.raises(trainer.Stopped):
        toy.train(replace(config, out=tmp_path / "b", fault="SIGUSR1@7"))
    toy.train(replace(config, out=tmp_path / "b"))
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_checkpoint_moves_from_the_device_to_the_cpu_and_back(tmp_path, monkeypatch):
    config = ToyConfig(out=tmp_path / "device", steps=15, dropout=0, ema=0.9, keep=9)
    toy.train(config)
    with monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        assert toy.train(replace(config, out=rewound(config.out, tmp_path / "cpu", 5))).model.head.weight.is_cpu
    toy.train(replace(config, out=rewound(tmp_path / "cpu", tmp_path / "back", 10)))
    for name in ("cpu", "back"):
        assert_follows(tmp_path / name, config.out, TOLERANCE)


def test_a_step_that_does_not_log_never_waits_and_our_kernels_do_not_grow_with_the_model(tmp_path):
    found = measure_budgets(tmp_path)
    assert [found[f"waits in {precision}"] for precision in ("fp32", "bf16", "fp16")] == [{}, {}, {}]
    if IS_SIMULATED:
        assert found["launches with 53 norms"] == found["launches with 2 norms"]


@only_simulated
def test_the_budget_notices_a_wait(tmp_path):
    with waits_in_steps() as waits:
        loss = lambda model, batch: {"loss": (total := model(batch[0]).sum()), "read": total.item()}  # noqa: E731
        toy.train(ToyConfig(out=tmp_path, steps=7, log_every=7, save_every=0), toy.regression(loss=loss))
    assert waits.total() == 3


@pytest.mark.skipif(DEVICE.type != "cuda", reason="the simulation does not cover this")
def test_fp32_on_cuda_uses_tf32_for_the_length_of_the_run(tmp_path):
    def loss(model, batch):
        assert torch.backends.cuda.matmul.allow_tf32
        return toy.loss(model, batch)

    toy.train(ToyConfig(out=tmp_path, steps=2), lambda config: replace(toy.build(config), loss=loss))
    assert not torch.backends.cuda.matmul.allow_tf32


def momentum_sgd(model, config):
    return torch.optim.SGD(model.parameters(), config.lr, momentum=0.9, fused=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kernel", ["AdamW", "AdamW that ignores found_inf", "SGD", "fast-muon"])
def test_a_step_that_is_not_finite_changes_nothing(kernel, precision, tmp_path, monkeypatch):
    if "ignores" in kernel:  # as on MPS in torch 2.11
        usual = torch._fused_adamw_
        monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: usual(*a, **k | {"found_inf": None}))
        monkeypatch.setattr("trainer.parallel.optimizer._obeys_found_inf", _obeys_found_inf.__wrapped__)

    def build(config):
        return replace(toy.build(config), optimizer=momentum_sgd if kernel == "SGD" else None)

    config = ToyConfig(steps=4, precision=precision, deterministic=True)
    if kernel == "fast-muon":
        config.optimizer = kernel
    for what in ("nan-input", "nan-loss"):
        toy.train(replace(config, out=tmp_path / what, fault=f"{what}@1,3"), build)
        assert curve(tmp_path / what, "train/skipped_steps")[-1] == 2
    assert_same_weights(tmp_path / "nan-input", tmp_path / "nan-loss")


class Graphs:
    """As the batches of graph libraries do, it moves itself and keeps a part on the CPU."""

    def __init__(self, nodes, sizes):
        self.nodes, self.sizes = nodes, sizes

    def to(self, device, non_blocking=False):
        return Graphs(self.nodes.to(device, non_blocking=non_blocking), self.sizes)


class MovedInPlace(Graphs):
    def to(self, device):
        self.nodes = self.nodes.to(device)


@dataclass(frozen=True)
class Frozen:
    nodes: torch.Tensor
    size: int = field(init=False, default=3)


class WithSlots:
    __slots__ = ("nodes",)

    def __init__(self, nodes):
        self.nodes = nodes


class WithAttributes(dict):
    nodes = property(lambda self: self["nodes"])


def batch_encoding(nodes):
    from transformers import BatchEncoding

    return BatchEncoding({"nodes": nodes})


def with_a_cycle(nodes):
    batch = SimpleNamespace(nodes=nodes)
    batch.whole = batch
    return batch


@pytest.mark.parametrize(
    "make",
    [
        partial(Graphs, sizes=torch.tensor([3])),
        partial(MovedInPlace, sizes=torch.tensor([3])),
        Frozen,
        WithSlots,
        lambda nodes: WithAttributes(nodes=nodes),
        lambda nodes: SimpleNamespace(nodes=nodes[:1].expand(3), names=["a"]),
        collections.namedtuple("Named", "nodes"),
        batch_encoding,
        with_a_cycle,
    ],
)
def test_a_batch_of_any_kind_is_moved_and_keeps_its_kind(make):
    batch = make(torch.ones(3))
    (moved,) = to_device({"inner": [pinned(batch) if device.pins_memory(DEVICE) else batch]}, DEVICE)["inner"]
    assert type(moved) is type(batch) and moved.nodes.device.type == DEVICE.type and moved.nodes.tolist() == [1] * 3
    assert not isinstance(batch, Graphs) or moved.sizes.is_cpu
    assert isinstance(batch, MovedInPlace) or batch.nodes.is_cpu


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.GRU(1, 4), nn.Linear(4, 1)

    def forward(self, packed):
        return self.head(pad_packed_sequence(self.layer(packed)[0])[0])


@pytest.mark.parametrize("workers", [0, 1])
def test_packed_sequences_train(workers, tmp_path):
    def build(config):
        return trainer.Task(
            model=Tagger(),
            train_data=[torch.full((1 + n % 5, 1), n / 20) for n in range(20)],
            collate=partial(pack_sequence, enforce_sorted=False),
            loss=lambda model, batch: {"loss": model(batch).square().sum()},
        )

    trainer.train(build, ToyConfig(out=tmp_path, steps=8, lr=0.05, workers=workers))
    assert curve(tmp_path)[-1] < curve(tmp_path)[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_under_bf16_does_not_underflow(kind, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = kind(4, 4)

        def forward(self, x):
            return self.layer(x)[0]

    task = toy.regression(model=Model(), loss=lambda model, batch: {"loss": model(batch[0]).sum() * 1e-9})
    trainer.train(task, ToyConfig(out=tmp_path, steps=1, precision="bf16"))
    assert curve(tmp_path, "train/grad_norm")[0] > 0


def test_gradients_pass_through_a_frozen_recurrent_layer(tmp_path):
    judge = nn.LSTM(1, 1)
    task = toy.regression(frozen={"judge": judge}, loss=lambda model, batch: {"loss": judge(model(batch[0]))[0].sum()})
    assert trainer.train(task, ToyConfig(out=tmp_path, steps=1)).metrics["train/grad_norm"] > 0


def test_a_copy_made_during_the_run_has_recurrent_layers_and_recomputed_blocks_of_its_own(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.layer = nn.Sequential(MLPBlock(4, 0), MLPBlock(4, 0)), nn.GRU(4, 4)

        def forward(self, x):
            return self.layer(self.blocks(x))[0]

    def loss(model, batch):
        (twin := copy.deepcopy(model))(batch[0]).sum().backward()
        assert all(p.grad is not None for p in twin.parameters()) and all(p.grad is None for p in model.parameters())
        return {"loss": model(batch[0]).sum()}

    trainer.train(
        toy.regression(model=Model(), loss=loss), ToyConfig(out=tmp_path, steps=1, activation_checkpointing=True)
    )


class WeightedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), reduction="sum")

    def forward(self, model, batch):
        return {"loss": self.criterion(model(batch[0]), (batch[1][:, 0] > 0).long())}


class System(WeightedLoss):
    def __init__(self, model):
        super().__init__()
        self.model = model


GLOBAL = None


def through_a_global(model, batch):
    return GLOBAL(model, batch)


LOSSES = {
    "a module": lambda model: WeightedLoss(),
    "a closure": lambda model: (lambda own: lambda model, batch: own(model, batch))(WeightedLoss()),
    "a partial": lambda model: partial(WeightedLoss.forward, SimpleNamespace(criterion=WeightedLoss().criterion)),
    "a method of what holds the model": lambda model: System(model).forward,
    "a global": lambda model: lambda model, batch: through_a_global(model, batch),
}


@pytest.mark.parametrize("form", LOSSES)
def test_a_loss_module_with_class_weights_is_moved(form, tmp_path, monkeypatch):
    def build(config):
        monkeypatch.setitem(globals(), "GLOBAL", WeightedLoss())
        return toy.regression(model=(model := nn.Linear(4, 2)), loss=LOSSES[form](model), val_data="holdout")

    assert trainer.train(build, ToyConfig(out=tmp_path, steps=2)).metrics["val/loss"] > 0
    if form == "a closure":
        trainer.check(build, ToyConfig())


def test_a_bare_tensor_on_the_cpu_is_named_with_the_remedy(tmp_path):
    weights = torch.ones(1)
    task = toy.regression(loss=lambda model, batch: {"loss": (model(batch[0]) * weights).sum()})
    with pytest.raises(trainer.InputError, match=r"\.py:\d+ a tensor on the CPU.*weights.to"):
        trainer.train(task, ToyConfig(out=tmp_path))


def test_an_operator_without_a_deterministic_kernel_is_named(tmp_path, capsys):
    def loss(model, batch):
        pooled = F.adaptive_max_pool2d(model(batch[0])[:, None, None], 1)
        return {"loss": (pooled[:, 0, 0] - batch[1]).square().sum()}

    with pytest.raises(trainer.InputError, match=r"adaptive_max_pool2d_backward.*drop --deterministic"):
        trainer.train(toy.regression(loss=loss), ToyConfig(out=tmp_path, deterministic=True))
    trainer.check(toy.regression(loss=loss), ToyConfig())
    assert "warn  two seeded runs agree: adaptive_max_pool2d" in capsys.readouterr().out


def test_weights_that_a_build_makes_on_the_device_follow_the_seed(tmp_path):
    def build(config):
        return toy.regression(model=nn.Sequential(nn.Linear(4, 4, device=DEVICE), nn.LazyLinear(1, device=DEVICE)))

    for name in "ab":
        trainer.train(build, ToyConfig(out=tmp_path / name, steps=1, deterministic=True))
    assert_identical(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("loaded", ["in build", "beforehand", "as asked"])
def test_hub_kernels_are_fetched_only_when_asked_for_and_then_serve_every_step(loaded, tmp_path, monkeypatch):
    import transformers

    chosen, in_training = [], []

    def kernelize(model, mode=None, kernel_config=None, **options):
        if kernel_config is None:  # an empty one switches them off
            chosen.append((model.device.type, model.kernels_mode.name))
        model._use_kernels = True

    def loss(model, batch):
        in_training.extend(chosen[-1:] if model.training else [])
        return model(batch, labels=batch)

    def build(config):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "llama")
        return trainer.Task(model=model, train_data=list(torch.arange(160).view(40, 4)), val_data="holdout", loss=loss)

    samples.tiny_language_model(tmp_path / "llama")
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", kernelize)
    if loaded == "as asked":
        monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    trainer.train(
        build(None) if loaded == "beforehand" else build, ToyConfig(out=tmp_path / "run", steps=2, eval_every=1)
    )
    if loaded == "as asked":
        assert in_training == [(DEVICE.type, "TRAINING")] * 2
    else:
        assert {place for place, _ in chosen} <= ({"cpu"} if loaded == "beforehand" else set())
        assert "USE_HUB_KERNELS" not in os.environ


@only_simulated
@pytest.mark.parametrize("sizes", [[2**14 + 16] * 36, [2**20 + 16] * 3, [50257 * 8] * 3 + [768 * 24, 768, 0, 1] * 36])
def test_a_saves_buffers_take_little_more_than_the_state(sizes):
    state = {str(number): torch.rand(size, device=DEVICE) for number, size in enumerate(sizes)}
    before, staging = torch.simulated.counters.pinned, Staging()
    staging.copy(state)
    plain = sum(tensor.nbytes for tensor in staging.tensors.values() if not tensor.is_pinned())
    assert torch.simulated.counters.pinned - before + plain < 1.06 * 4 * sum(sizes)
    assert len(sizes) < 10 or plain < 0.2 * 4 * sum(sizes)
    assert all(tensor.equal(state[name].cpu()) for name, tensor in staging.tensors.items())
