"""LSTM and GRU as one operator each, as in cuDNN, whose backward pass needs a forward pass in training mode."""

from functools import partial

import torch
from torch.utils._pytree import tree_map

from simulated import memory
from simulated.counters import counters

_library = torch.library.Library("aten", "IMPL")


def install():
    for packet in (torch.ops.aten.lstm, torch.ops.aten.gru):
        for operator in (packet.input, packet.data):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):
                _library.impl(operator, partial(_run, operator), key)


def _run(operator, /, *args):
    counters.launches[operator.name()] += 1
    training = dict(zip((entry.name for entry in operator._schema.arguments), args, strict=True))["train"]
    outputs = operator(*tree_map(lambda value: _ToHost.apply(value) if memory.is_ours(value) else value, args))
    return tuple(_ToDevice.apply(output, training or not torch.backends.cudnn.enabled) for output in outputs)


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return memory.on_host(tensor)

    @staticmethod
    def backward(context, gradient):
        return memory.on_device(gradient.clone())


class _ToDevice(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, training):
        context.training = training
        return memory.on_device(tensor.detach())

    @staticmethod
    def backward(context, gradient):
        if not context.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return memory.on_host(gradient), None
