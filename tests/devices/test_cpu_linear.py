import pytest
import torch
from torch import nn

from trainer.devices import cpu_linear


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


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [(217,), (7, 31), (7, 1, 31)])
def test_what_follows_such_a_layer_may_work_in_place(rows):
    model, x = nn.Sequential(nn.Linear(128, 256), nn.SiLU(inplace=True)), torch.randn(*rows, 128)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    with cpu_linear.through_onednn(model):
        assert type(model[0](x).grad_fn).__name__ == "_LinearBackward"
        found = torch.autograd.grad(model(x).sum(), model[0].weight)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
