"""What should learn does: modes, precision, a loss's own modules, and flags that must have an effect."""

from dataclasses import replace

import pytest
import torch
import toy
from harness import assert_identical, events, other_models, rewound, weights
from torch import nn

import trainer
from trainer.report.directions import direction_of


def train(folder, settings=(), **fields):
    config = trainer.Config(**{"out": folder, "steps": 4, "lr": 0.05, "save_every": 2, "log_every": 1} | dict(settings))
    return trainer.train(lambda _: toy.regression(**{name: make() for name, make in fields.items()}), config)


def test_what_is_trained_is_in_train_mode_and_the_rest_stays_as_it_was_put(tmp_path):
    def part():
        return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4)).eval()

    parts = {
        "loaded": part(),
        "frozen": part().requires_grad_(False),
        "frozen_norm": part(),
        "own_choice": part().train(),
    }
    parts["frozen_norm"][2].requires_grad_(False)
    parts["own_choice"][2].eval()
    train(tmp_path, model=lambda: nn.Sequential(*parts.values(), nn.Linear(4, 1)))
    assert {name: (own[1].training, own[2].training) for name, own in parts.items()} == {
        "loaded": (True, True),
        "frozen": (False, False),
        "frozen_norm": (True, False),
        "own_choice": (True, False),
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_learn_as_their_fp32_copy_does(dtype, tmp_path):
    def model():
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)).to(dtype)

    train(tmp_path / "half", {"lr": 1e-5}, model=model)
    train(tmp_path / "full", {"lr": 1e-5}, model=lambda: model().float())
    assert_identical(tmp_path / "half", tmp_path / "full")
    with pytest.raises(trainer.InputError, match="Take out the casts"):
        train(tmp_path / "cast", model=model, loss=lambda: lambda m, b: m(b[0].to(dtype)).mean())


class Scaled(nn.Linear):
    """A loss with weights."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, model, batch):
        return (super().forward(model(batch[0])) - batch[1]).square().mean()


@pytest.mark.parametrize("optimizer", [None, lambda model, config: torch.optim.SGD(model.parameters(), config.lr)])
def test_a_tasks_modules_train_and_resume_as_if_they_were_part_of_its_model(optimizer, tmp_path):
    def apart(config):
        task = toy.regression(optimizer=optimizer)
        return replace(task, loss=(loss := Scaled()), modules=[loss])

    def together(config):
        task = toy.regression(optimizer=optimizer)
        return replace(task, model=nn.Sequential(task.model, nn.Linear(1, 1)))

    config = trainer.Config(out=tmp_path / "apart", steps=4, lr=0.05, save_every=2, log_every=1, clip=0.1, grad_accum=2)
    trainer.train(apart, config)
    trainer.train(together, replace(config, out=tmp_path / "together"))
    torch.testing.assert_close(
        other_models(config.out)["modules%2E0"]["weight"], weights(tmp_path / "together")["1.weight"]
    )
    trainer.train(apart, replace(config, out=rewound(config.out, tmp_path / "resumed", 2)))
    assert_identical(tmp_path / "resumed", config.out)


class Hiding(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.layers = [nn.Linear(4, 1)]

    def forward(self, x):
        return self.layers[0](super().forward(x))


def only_the_bias(model, config):
    return torch.optim.SGD([model.bias], config.lr)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"loss": Scaled}, r"Scaled's weight, Scaled's bias gets a gradient.*modules=\[it\]"),
        ({"model": Hiding}, "a weight of the shape.*nn.ModuleList"),
        ({"optimizer": lambda: only_the_bias}, "weight gets a gradient and has no optimizer.*freeze it"),
    ],
)
def test_a_weight_with_a_gradient_and_no_optimizer_is_refused(fields, message, tmp_path):
    with pytest.raises(trainer.InputError, match=message):
        train(tmp_path, **fields)
    assert not list(tmp_path.glob("checkpoints/*"))


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, model, batch):
        self.centre.lerp_(batch[1].mean(), 0.5)
        return (model(batch[0]) - batch[1] + self.centre).square().mean()


def test_a_loss_that_keeps_state_in_buffers_is_saved_as_one_of_the_modules_or_refused(tmp_path):
    with pytest.raises(trainer.InputError, match=r"changes the buffers of its Centring.*modules=\[it\]"):
        train(tmp_path / "unnamed", loss=Centring)

    def build(config):
        return toy.regression(loss=(loss := Centring()), modules=[loss])

    trainer.train(build, config := trainer.Config(out=tmp_path / "whole", steps=4, save_every=2))
    trainer.train(build, replace(config, out=rewound(config.out, tmp_path / "resumed", 2)))
    assert_identical(tmp_path / "resumed", config.out)


def test_a_loss_module_that_is_frozen_or_in_eval_mode_is_left_alone(tmp_path):
    assert train(tmp_path / "a", loss=lambda: Scaled().eval()).step == 4
    assert train(tmp_path / "b", loss=lambda: Scaled().requires_grad_(False)).step == 4


def sgd(**options):
    return lambda: (
        lambda model, config: torch.optim.SGD(model.parameters(), **{k: get(config) for k, get in options.items()})
    )


def test_a_flag_that_the_tasks_optimizer_ignores_is_refused(tmp_path):
    with pytest.raises(trainer.InputError, match=r"--weight-decay 0.5 has no effect.*weight_decay=config.weight_decay"):
        train(tmp_path, {"weight_decay": 0.5}, optimizer=sgd(lr=lambda config: config.lr))
    with pytest.raises(trainer.InputError, match=r"--lr 0.05 has no effect"):
        train(tmp_path, optimizer=sgd(lr=lambda _: 0.1))
    derived = sgd(lr=lambda config: config.lr / 3, weight_decay=lambda config: config.weight_decay / config.lr)
    assert train(tmp_path, {"weight_decay": 0.5}, optimizer=derived).step == 4


@pytest.mark.parametrize("settings", [{"monitor": "accuracy"}, {"val_rows": 5}])
def test_a_flag_of_validation_is_refused_without_validation_data(settings, tmp_path):
    with pytest.raises(trainer.InputError, match="needs validation data"):
        train(tmp_path, settings)


def test_a_preview_without_validation_data_gets_a_training_batch(tmp_path):
    sizes = lambda: lambda model, batch: {"size": str(len(batch[0]))}  # noqa: E731
    train(tmp_path / "with", {"eval_every": 2}, preview=sizes)
    assert [
        event.step for event in events(tmp_path / "with").Tensors(events(tmp_path / "with").Tags()["tensors"][-1])
    ] == [2, 4]
    train(tmp_path / "without")
    assert_identical(tmp_path / "with", tmp_path / "without")


DIRECTIONS = {
    "min": "loss mae MAE rmse mse val_mape wer cer perplexity top5_error reward_loss fid bpb test/ece min:accuracy",
    "max": "accuracy f1 macro_f1 auc mAP miou bleu rougeL r2 exact_match top5 psnr reward max:loss ndcg@10",
    None: "size margin neg_mse error_free_share",
}


def test_a_metrics_direction_follows_from_its_name_or_is_asked_for(tmp_path):
    assert {name: direction_of(name) for names in DIRECTIONS.values() for name in names.split()} == {
        name: direction for direction, names in DIRECTIONS.items() for name in names.split()
    }
    with pytest.raises(trainer.InputError, match="Give min:margin or max:margin"):
        train(tmp_path, {"monitor": "margin"}, val_data=lambda: "holdout")
