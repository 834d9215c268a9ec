"""The optimizer and the test-time view that the `lm` and `image` recipes have by default."""

import copy
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import trainer
from trainer.parallel.optimizer import skips_bad_steps
from trainer.private.optimizers import trusted_by_the_scaler
from trainer.recipes.image import task as image
from trainer.recipes.image.augmentation import CropAndFlipByEpoch
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.lm import task as lm
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.gpt import GPT
from trainer.training.muon import FastMuon, balanced
from trainer.training.optim import make_optimizer


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1e-9, 1.0, 1e6]))
def test_every_row_of_a_step_has_one_size_and_goes_downhill(rows, columns, size):
    gradient = torch.randn(2, rows, columns, generator=torch.Generator().manual_seed(rows))
    step = balanced(gradient * size)
    sizes = step.square().mean(2).sqrt()
    assert sizes.max() < 0.2001
    assert sizes.median() == pytest.approx(0.2)
    assert ((step * gradient).sum((1, 2)) > 0).all()


def test_singular_values_fifty_times_apart_come_within_five():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 32)).Q for size in (32, 96))
    values = torch.linalg.svdvals(balanced((left * torch.logspace(0, -1.7, 32) @ right.T)[None])[0])
    assert values.max() / values.min() < 5


def test_a_row_of_rounding_errors_and_a_matrix_of_zeros_hardly_move():
    gradient = torch.randn(2, 8, 16)
    gradient[0, 3] *= 1e-8
    gradient[1] = 0
    step = balanced(gradient)
    assert step[0, 3].abs().max() < 1e-4
    assert not step[1].any()


def test_neither_a_kernels_layout_nor_its_neighbours_change_its_step():
    start, gradient = torch.randn(2, 6, 4, 3, 3)
    alone, other = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start + 1)
    permuted = torch.nn.Parameter(start.contiguous(memory_format=torch.channels_last))
    alone.grad, permuted.grad, other.grad = gradient, gradient.clone(), 100 * start
    FastMuon([alone], 0.1, 0.5).step()
    FastMuon([other, permuted], 0.1, 0.5).step()
    torch.testing.assert_close(alone, permuted)
    torch.testing.assert_close(alone, 0.95 * start - 0.1 * balanced(gradient.view(1, 6, 36)).view_as(start))


def test_it_skips_a_bad_step_by_itself_so_that_a_gpu_need_not_wait():
    model = GPT(10, 1, 2, 8, 4, 0.0)
    optimizer = make_optimizer(
        trainer.Task(model=model, train_data=[], loss=None), trainer.Config(optimizer="fast-muon")
    )
    assert skips_bad_steps(optimizer, torch.device("cpu"))

    def step(is_bad):
        optimizer.zero_grad()
        (model(torch.arange(4)[None]).sum() * (torch.nan if is_bad else 1)).backward()
        optimizer.found_inf = torch.tensor(float(is_bad))
        optimizer.step()
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))

    first = step(is_bad=False)
    torch.testing.assert_close(step(is_bad=True), first, rtol=0, atol=0)
    assert not torch.equal(step(is_bad=False)[0]["blocks.0.qkv.weight"], first[0]["blocks.0.qkv.weight"])


def test_a_loss_scale_that_the_loop_left_in_is_taken_out():
    def state_after(scaler):
        torch.manual_seed(0)
        model = GPT(10, 1, 2, 8, 4, 0.0)
        task = trainer.Task(model=model, train_data=[], loss=None)
        optimizer = make_optimizer(task, trainer.Config(optimizer="fast-muon"))
        scaler.scale(model(torch.arange(4)[None]).square().sum()).backward()
        with trusted_by_the_scaler(optimizer, True):
            scaler.step(optimizer)
        return model.state_dict(), optimizer.state_dict()["state"]

    scaled, plain = (state_after(torch.amp.GradScaler("cpu", enabled=enabled)) for enabled in (True, False))
    torch.testing.assert_close(scaled, plain)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("fast-muon", 1e-2, "trapezoid")),
        ({"width": 512, "layers": 1}, ("fast-muon", 5e-3, "trapezoid")),
        ({"lr": 2e-3, "schedule": "wsd"}, ("fast-muon", 2e-3, "wsd")),
        ({"optimizer": "adamw"}, ("adamw", 3e-3, "cosine")),
        ({"optimizer": "muon"}, ("muon", 3e-3, "cosine")),
        ({"arch": "lstm"}, ("adamw", 3e-3, "cosine")),
    ],
)
def test_the_rate_and_the_schedule_follow_the_optimizer(given, expected, tmp_path):
    (text := tmp_path / "text.txt").write_text("to be or not to be\n" * 200)
    config = lm.build(LMConfig(data=str(text), **given)).config
    assert (config.optimizer, config.lr, config.schedule) == expected


def test_each_image_shows_its_two_sides_in_turn_and_shifts_further_later():
    transform, sides = CropAndFlipByEpoch(32, True), set()
    for mark in range(1, 9):
        pixels = np.zeros((32, 32, 3), np.uint8)
        pixels[16, 8] = mark
        early, late = (
            [
                transform({"image": pixels, "label": 0}, seed, epoch)["image"].any(2).nonzero()[1][0]
                for seed in range(25)
            ]
            for epoch in (0, 7)
        )
        assert (set(early), set(late)) in [({7, 8, 9}, {21, 22, 23, 24, 25}), ({22, 23, 24}, {6, 7, 8, 9, 10})]
        sides.add(early[0] < 16)
    assert sides == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize(("flip", "is_symmetric"), [("auto", True), ("no", False)])
def test_the_mirror_image_counts_in_predictions_and_in_the_export(flip, is_symmetric, tmp_path):
    import onnxruntime

    noise = np.random.default_rng(0).integers(0, 256, (12, 16, 16, 3), np.uint8)
    for number, pixels in enumerate(noise):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    config = ImageConfig(data=str(tmp_path / "photos"), out=tmp_path / "run", steps=3, batch_size=4, width=6, flip=flip)
    trainer.train(image.build, config)
    assert json.loads((config.out / "config.json").read_text())["settings"]["optimizer"] == "fast-muon"
    trained, photo = trainer.load(config.out), Image.fromarray(noise[0])
    plain, mirrored = (answer["probabilities"] for answer in trained.predict(photo, ImageOps.mirror(photo)))
    assert (plain == pytest.approx(mirrored, abs=1e-6)) == is_symmetric
    session = onnxruntime.InferenceSession(trained.export(tmp_path / "onnx", format="onnx") / "model.onnx")
    plain, mirrored = session.run(None, {"pixels": np.stack([noise[0], noise[0, :, ::-1]])})[0]
    assert np.allclose(plain, mirrored, atol=1e-6) == is_symmetric
