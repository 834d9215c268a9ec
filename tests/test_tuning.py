"""The CPU's shortcuts give what torch and Accelerate give."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import toy
from harness import assert_identical
from torch import nn
from toy import ToyConfig

from trainer.devices import cpu_linear, cpu_step

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="a GPU launch takes no shortcut")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_linear_layers_through_onednn_give_torchs_values_and_gradients(bias):
    layer, x = nn.Linear(128, 256, bias=bias), torch.randn(7, 128, 31).transpose(1, 2).requires_grad_()

    def results():
        y = layer(x)
        first = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()], retain_graph=True)
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, *first, *torch.autograd.grad(slope.square().sum(), layer.weight)

    expected = results()
    with cpu_linear.through_onednn(layer):
        found = results()
    assert type(found[0].grad_fn).__name__ == "_LinearBackward"
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def with_optimizer(**options):
    def optimizer(model, config):
        return torch.optim.AdamW(model.parameters(), config.lr, **options)

    return lambda config: replace(toy.build(config), optimizer=optimizer)


@pytest.mark.parametrize(
    "build, changes, usual_steps",
    [
        (toy.build, {}, 1),
        (toy.build, {"clip": 1000.0, "fault": "nan-gradient@3"}, 1),
        (toy.build, {"clip": 0.0, "fault": "nan-loss@1"}, 1),
        (with_optimizer(fused=True, maximize=True, eps=1e-4), {}, 1),
        (with_optimizer(fused=True, amsgrad=True), {}, 6),
        (with_optimizer(), {}, 6),
    ],
    ids=["clipped", "under the limit", "unclipped", "other settings", "amsgrad", "not fused"],
)
def test_the_short_step_gives_the_usual_steps_bits(build, changes, usual_steps, tmp_path):
    config = ToyConfig(out=tmp_path / "usual", steps=6, **changes)
    with patch.object(cpu_step, "shortened", lambda *_: nullcontext()):
        toy.train(config, build)
    with patch.object(torch.optim.AdamW, "step", autospec=True, side_effect=torch.optim.AdamW.step) as usual:
        toy.train(replace(config, out=tmp_path / "short"), build)
    assert_identical(tmp_path / "short", tmp_path / "usual")
    assert usual.call_count == usual_steps


def test_an_optimizers_hooks_are_still_called(tmp_path):
    calls = []

    def optimizer(model, config):
        hooked = torch.optim.AdamW(model.parameters(), config.lr, fused=True)
        hooked.register_step_post_hook(lambda *_: calls.append(toy.Faults.step))
        return hooked

    toy.train(ToyConfig(out=tmp_path, steps=3), lambda config: replace(toy.build(config), optimizer=optimizer))
    assert calls == [1, 2, 3]
