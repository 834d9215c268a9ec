import itertools
import math
import random
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toy
from harness import assert_follows, assert_identical, assert_same_weights, curve, weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset
from toy import ToyConfig, regression

import trainer
from trainer import Config, InputError, Task, learning_rate
from trainer.devices.precision import with_tf32
from trainer.private.compiler import compiled_graphs
from trainer.process import phases
from trainer.recipes.image.resnet import ResNet
from trainer.recipes.lm.gpt import GPT
from trainer.recipes.lm.lstm import LSTMModel
from trainer.recipes.tabular.mlp import TabularMLP


def tokens():
    """Each row starts with a token of its own, so that no two answers are asked to one question."""
    return (torch.cat([torch.arange(4)[:, None], torch.randint(4, 11, (4, 7))], 1),)


MODELS = {
    "gpt": (lambda: GPT(11, 2, 2, 32, 8, 0.0), tokens, (4, 8, 11)),
    "lstm": (lambda: LSTMModel(11, 2, 32, 0.0), tokens, (4, 8, 11)),
    "resnet": (lambda: ResNet(11, 8, 12), lambda: (torch.randn(4, 3, 12, 12),), (4, 11)),
    "mlp": (lambda: TabularMLP(3, 5, 11, 2, 32, 0.0), lambda: (torch.randn(4, 3), torch.randint(6, (4, 2))), (4, 11)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_its_shape_and_a_finite_gradient_everywhere(name):
    make, inputs, shape = MODELS[name]
    model = make()
    logits = model(*inputs())
    assert logits.shape == shape
    logits.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_one_batch_is_overfitted_in_200_steps(name, tmp_path):
    make, make_inputs, shape = MODELS[name]
    torch.manual_seed(1)
    data = TensorDataset(*make_inputs(), torch.randint(11, shape[:-1]))

    def loss(model, batch):
        return {"loss": F.cross_entropy(model(*batch[:-1]).flatten(0, -2), batch[-1].flatten(), reduction="sum")}

    task = Task(model=make(), train_data=data, loss=loss, count=lambda batch: batch[-1].numel())
    result = trainer.train(task, Config(out=tmp_path, steps=200, batch_size=4, lr=1e-2, log_every=10))
    assert result.metrics["train/loss"] < 0.05


def test_the_gpt_does_not_look_ahead_and_its_two_rotations_agree():
    model = GPT(11, 2, 2, 32, 8, 0.0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    tokens = torch.randint(10, (1, 8))
    changed = torch.cat([tokens[:, :5], tokens[:, 5:] + 1], 1)
    logits = model(tokens)
    torch.testing.assert_close(logits[:, :5], model(changed)[:, :5])
    assert not torch.allclose(logits[:, 5:], model(changed)[:, 5:])
    torch.testing.assert_close(model.double()(tokens).float(), logits)


def test_the_loop_is_the_textbook_one(tmp_path):
    """Against AdamW written out by hand: betas, decay on matrices only, the mean loss, the norm before clipping."""
    task = regression()
    plain = nn.Linear(4, 1)
    plain.load_state_dict(task.model.state_dict())
    groups = [{"params": [plain.weight], "weight_decay": 0.5}, {"params": [plain.bias], "weight_decay": 0}]
    optimizer, losses, norms = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.95)), [], []
    for _ in range(5):
        loss = F.mse_loss(plain(task.train_data.tensors[0]), task.train_data.tensors[1])
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    config = Config(out=tmp_path, steps=5, batch_size=64, grad_accum=4, lr=0.1, warmup=0, schedule="constant")
    trainer.train(task, replace(config, weight_decay=0.5, clip=0.5, log_every=1))
    assert min(norms) > 0.5
    assert curve(tmp_path) == pytest.approx(losses, rel=1e-5)
    assert curve(tmp_path, "train/grad_norm") == pytest.approx(norms, rel=1e-5)
    torch.testing.assert_close(weights(tmp_path), dict(plain.state_dict()))


def test_two_seeded_runs_are_equal_and_another_seed_is_not(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        toy.train(ToyConfig(out=tmp_path / name, seed=seed, steps=6))
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert curve(tmp_path / "a") != curve(tmp_path / "c")


def test_accumulation_gives_the_gradient_of_one_batch_with_unequal_targets(tmp_path):
    config = ToyConfig(out=tmp_path / "whole", dropout=0, batch_norm=False, steps=8)
    toy.train(config)
    toy.train(replace(config, out=tmp_path / "parts", micro_batch_size=1))
    assert_follows(tmp_path / "parts", tmp_path / "whole", 1e-5)


def test_evaluation_leaves_training_as_it_is(tmp_path):
    toy.train(ToyConfig(out=tmp_path / "with", eval_every=1, steps=6))
    toy.train(ToyConfig(out=tmp_path / "without", held=0, steps=6))
    assert_same_weights(tmp_path / "with", tmp_path / "without")


def test_evaluation_is_in_eval_mode_without_gradients_and_sees_each_example_once(tmp_path):
    seen, frozen = [], nn.BatchNorm1d(1).eval()

    def loss(model, batch):
        assert not frozen.training
        if not model.training:
            assert not torch.is_grad_enabled()
            seen.extend(batch.tolist())
        return {"loss": model(batch[:, None].float()).sum(), "value": batch.sum()}

    task = Task(model=nn.Sequential(nn.Linear(1, 1), frozen), train_data=range(9), val_data=range(10), loss=loss)
    result = trainer.train(task, Config(out=tmp_path, steps=2, batch_size=4, eval_every=1))
    assert seen == [*range(10)] * 2
    assert (result.metrics["val/count"], result.metrics["val/value"]) == (10, 4.5)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", {55: 0.55, 99: 0.1003}),
        ("linear", {55: 0.5, 99: 1 / 90}),
        ("constant", {99: 1}),
        ("wsd", {80: 1, 90: 0.5}),
        ("trapezoid", {40: 1, 70: 0.5}),
    ],
)
def test_schedules(schedule, expected):
    config = Config(steps=100, warmup=10, lr=2.0, schedule=schedule)
    rates = [learning_rate(step, config) / 2 for step in range(100)]
    assert rates[:11] == pytest.approx([*np.arange(1, 11) / 10, 1])
    assert {step: rates[step] for step in expected} == pytest.approx(expected, abs=1e-4)
    assert all(earlier >= later > 0 for earlier, later in itertools.pairwise(rates[9:]))


def test_a_task_brings_its_own_optimizer_and_its_groups_keep_their_ratio(tmp_path):
    def optimizer(model, config):
        return torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.0}], lr=config.lr)

    task = regression(optimizer=optimizer)
    before = {name: value.clone() for name, value in task.model.state_dict().items()}
    trainer.train(task, Config(out=tmp_path, steps=3))
    assert torch.equal(weights(tmp_path)["bias"], before["bias"])
    assert not torch.equal(weights(tmp_path)["weight"], before["weight"])


def test_activation_checkpointing_recomputes_and_changes_nothing(tmp_path, monkeypatch):
    calls, forward = [], toy.Block.forward
    monkeypatch.setattr(toy.Block, "forward", lambda block, x: calls.append(1) or forward(block, x))
    toy.train(ToyConfig(out=tmp_path / "kept", steps=4, held=0))
    assert len(calls) == 8
    toy.train(ToyConfig(out=tmp_path / "recomputed", steps=4, held=0, activation_checkpointing=True))
    assert len(calls) == 8 + 16
    assert_identical(tmp_path / "recomputed", tmp_path / "kept")


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_really_computes_in_it(precision, dtype, tmp_path):
    task, seen = regression(model=nn.Sequential(nn.Linear(4, 1))), set()
    task.model[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    result = trainer.train(task, Config(out=tmp_path, steps=3, precision=precision))
    assert seen == {dtype}
    assert result.model[0].weight.dtype == torch.float32


def test_a_step_that_does_not_log_reads_no_value(tmp_path, monkeypatch):
    """On a GPU each such read is a wait. The fused kernel's own reads on a CPU are below this level."""
    monkeypatch.setattr("trainer.training.guard.waiting_is_free", lambda _: False)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t, usual=torch.Tensor.tolist: read() or usual(t))
    monkeypatch.setattr(toy.Faults, "step", 0)
    reads = []

    def read():
        if sys._getframe(2).f_globals["__name__"].startswith(("trainer.training", "trainer.run")):
            reads.append(toy.Faults.step)

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
                reads.append(toy.Faults.step)
            return func(*args, **(kwargs or {}))

    def build(config):
        return replace(toy.build(config), transform=lambda row: row | {"noise": 0.0}, count=None)

    with Spy():
        toy.train(ToyConfig(out=tmp_path, steps=4, log_every=4, held=0, ema=0.9), build)
    assert reads and not {2, 3} & set(reads)


@pytest.mark.slow
def test_a_compiled_run_follows_the_eager_one_and_compiles_once(tmp_path):
    before, graphs = compiled_graphs(), set()

    def build(config):
        return replace(toy.build(config), loss=toy.loss)

    config = ToyConfig(out=tmp_path / "eager", dropout=0, steps=8, eval_every=2, micro_batch_size=6)
    toy.train(config)
    with phases.listening(lambda phase: graphs.add(compiled_graphs())):
        toy.train(replace(config, out=tmp_path / "compiled", compile=True), build)
    assert_follows(tmp_path / "compiled", tmp_path / "eager")
    assert len(graphs) == 1 and graphs.pop() > before


def test_train_can_be_called_again_and_leaves_the_process_as_it_was(tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    task = regression()
    first = trainer.train(task, Config(out=tmp_path / "a", steps=20, lr=0.05, precision="bf16", grad_accum=2))
    second = trainer.train(replace(task), Config(out=str(tmp_path / "b"), steps=20, lr=0.05))
    assert second.metrics["train/loss"] < first.metrics["train/loss"]
    assert second.model is task.model and "forward" not in vars(task.model)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]


def test_the_loss_may_draw_from_any_global_generator(tmp_path):
    def noisy(model, batch):
        return {"loss": (model(batch[0]) - random.random() - np.random.rand() - torch.rand(())).square().sum()}

    for name, workers in (("a", 0), ("b", 1)):
        random.seed(workers)
        trainer.train(lambda _: regression(loss=noisy), Config(out=tmp_path / name, steps=3, workers=workers))
    assert_identical(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda m, b: m(b[0]).sum().item()}, "returned a float"),
        ({"loss": lambda m, b: m(b[0])}, "Return its mean"),
        ({"modules": nn.Linear(1, 1)}, "must be a list of modules"),
        ({"loss": lambda m, b: {"loss": m(b[0])}}, r"shape \[32, 1\]"),
        ({"train_data": trainer.mix({"a": DataLoader([1]), "b": [1]})}, "loader.dataset"),
        ({"train_data": []}, "empty"),
        ({"train_data": iter([1])}, "read again"),
        ({"train_data": {"train": [1]}}, "one split"),
        ({"train_data": [[1.0], [1.0, 2.0]]}, "collate that pads"),
        ({"model": nn.Linear(4, 1).requires_grad_(False)}, "nothing to train"),
    ],
)
def test_a_faulty_task_is_refused_with_the_remedy(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        trainer.train(regression(**changes), Config(out=tmp_path, steps=1))


def test_epochs_become_steps(tmp_path):
    assert trainer.train(regression, Config(out=tmp_path, epochs=2.5, batch_size=24)).step == math.ceil(2.5 * 64 / 24)


def test_a_table_that_grows_during_evaluation_does_not_break_training(tmp_path):
    class Caching(nn.Linear):
        def forward(self, x):
            if not self.training or "table" not in vars(self):
                self.table, self.tables = torch.ones(1), {"a": torch.ones(1)}
            return super().forward(x) * self.table * self.tables["a"]

    task = regression(model=Caching(4, 1), val_data="holdout")
    assert trainer.train(task, Config(out=tmp_path, steps=3, eval_every=1)).step == 3


def test_an_optimizer_that_ignores_the_rate_gets_a_warning(tmp_path, capsys):
    task = regression(optimizer=lambda model, _: torch.optim.SGD(model.parameters(), 0.05))
    trainer.train(task, Config(out=tmp_path, steps=1))
    assert "peaks at 0.05" in capsys.readouterr().err


@pytest.mark.parametrize("own", ["none", "tf32", "ieee"])
def test_tf32_is_turned_on_unless_the_user_has_chosen(own):

    (matmul := torch.backends.cuda.matmul).fp32_precision = own
    with with_tf32():
        assert matmul.fp32_precision == ("ieee" if own == "ieee" else "tf32")
    assert matmul.fp32_precision == own
    matmul.fp32_precision = "none"


def test_a_parameter_may_ask_for_its_own_rate(tmp_path):
    task = regression()
    task.model.bias.lr_scale = 10
    before = [parameter.clone() for parameter in task.model.parameters()]
    trainer.train(task, Config(out=tmp_path, steps=1, lr=0.01, weight_decay=0))
    moved = [(new - old).abs().max().item() for new, old in zip(task.model.parameters(), before, strict=True)]
    assert moved == pytest.approx([0.01, 0.1], rel=1e-3)


def test_an_optimizers_hooks_are_called(tmp_path):
    calls = []

    def optimizer(model, config):
        hooked = torch.optim.AdamW(model.parameters(), config.lr, fused=True)
        hooked.register_step_post_hook(lambda *_: calls.append(toy.Faults.step))
        return hooked

    toy.train(ToyConfig(out=tmp_path, steps=3), lambda config: replace(toy.build(config), optimizer=optimizer))
    assert calls == [1, 2, 3]
