"""The head in chunks gives the plain cross-entropy and its gradients."""

import pytest
import torch
from heads import CLASSES, inputs, plain, results
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import trainer
from trainer.devices import cpu_linear
from trainer.speed import head


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK", 5 * CLASSES)


@given(
    rows=st.integers(1, 12),
    reduction=st.sampled_from(["sum", "none"]),
    scale=st.sampled_from([1.0, 0.25]),
    cap=st.sampled_from([None, 3.0]),
    has_bias=st.booleans(),
    is_frozen=st.booleans(),
    onednn=st.booleans(),
)
def test_values_and_gradients_are_the_plain_ones(rows, reduction, scale, cap, has_bias, is_frozen, onednn):
    hidden, weight, targets, bias = inputs(rows, rows)
    given = hidden, weight.requires_grad_(not is_frozen), targets, bias if has_bias else None
    options = {"reduction": reduction, "scale": scale, "cap": cap}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_linear, "is_faster", lambda: onednn and torch.backends.mkldnn.is_available())
        found = results(trainer.linear_cross_entropy, *given, **options)
    torch.testing.assert_close(found, results(plain, *given, **options), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_plain_ones_to_rounding(dtype):
    with torch.autocast("cpu", dtype):
        found, expected = (results(function, *inputs(9)) for function in (trainer.linear_cross_entropy, plain))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 2e-2 * theirs.norm()


def test_fp16_keeps_the_gradients_that_only_the_loss_scale_saves():
    hidden, weight, bias = torch.ones(4, 8), torch.zeros(CLASSES, 8, requires_grad=True), torch.zeros(CLASSES)
    bias[0] = 20  # every other class has a probability of 2e-9
    with torch.autocast("cpu", torch.float16):
        loss = trainer.linear_cross_entropy(hidden, weight, torch.zeros(4, dtype=torch.long), bias)
    (loss * 2**14).backward()
    assert weight.grad[1, 0] / 2**14 == pytest.approx(4 * torch.e**-20, rel=0.01)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_compiled_it_is_one_graph_with_the_same_results(reduction):
    compiled = torch.compile(trainer.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    with head.compiled_chunks(lambda function: torch.compile(function, backend="aot_eager", fullgraph=True)):
        found = results(compiled, *inputs(9), reduction=reduction, scale=0.5, cap=3.0)
    expected = results(plain, *inputs(9), reduction=reduction, scale=0.5, cap=3.0)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_no_tensor_has_the_logits_of_more_than_a_chunk():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            result = operator(*args, **kwargs or {})
            self.size = max(self.size, getattr(result, "numel", int)())
            return result

    hidden, weight, targets, bias = (tensor.detach() for tensor in inputs(100))
    with Largest() as largest:
        head._in_chunks(hidden.flatten(0, 1), weight, targets.flatten(), bias, 1.0, 0.0, None, [True] * 3)
    assert largest.size == weight.numel()


def test_no_rows_give_no_loss_and_wrong_shapes_are_named():
    hidden, weight, targets, _ = inputs(3)
    assert trainer.linear_cross_entropy(hidden[:, :0], weight, targets[:, :0]) == 0
    with pytest.raises(trainer.InputError, match="one target for each hidden state"):
        trainer.linear_cross_entropy(hidden, weight, targets[:, 1:])
    with pytest.raises(RuntimeError, match="out of bounds"):
        trainer.linear_cross_entropy(hidden, weight, torch.full_like(targets, CLASSES))
