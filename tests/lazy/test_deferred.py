"""Deferred tensors give the bits that the same code gives at once. test_large_models.py has them under FSDP."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.torch
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import trainer
from trainer import InputError
from trainer.checkpoint.tensor_file import TensorFile
from trainer.lazy import deferred, deferred_models, recording
from trainer.recipes.lm.gpt import GPT
from trainer.training.deferred_init import deferring


class ByHand(nn.Module):
    """Initialisation as people write it."""

    def __init__(self):
        super().__init__()
        self.rates = [rate.item() for rate in torch.linspace(0, 0.1, 3)] + torch.rand(2).tolist()
        self.old_style = nn.Parameter(torch.Tensor(5, 4))
        self.old_style.data.uniform_(-1, 1).mul_(self.rates[3])
        self.layers = nn.ModuleList(nn.Linear(40, 40) for _ in range(5))
        nn.init.trunc_normal_(self.layers[0].weight, std=0.5, a=-0.6, b=0.6)
        nn.init.orthogonal_(self.layers[1].weight)
        nn.init.eye_(self.layers[2].weight)
        self.layers[3].weight.data = torch.from_numpy(np.arange(1600, dtype=np.float32)).view(40, 40).T
        self.layers[4].weight.data = self.layers[1].weight.data / self.layers[0].weight.norm()
        with torch.no_grad():
            self.layers[1].weight[:3] = 0  # after layer 4 was made from it
            self.layers[0].bias[self.layers[0].bias > 0] = 1
            self.layers[1].bias.normal_(generator=torch.Generator().manual_seed(5))
            self.layers[2].bias.copy_(torch.tensor([0.5] * 40).bernoulli())
        with torch.random.fork_rng(devices=()):
            torch.manual_seed(1)
            self.first = nn.Linear(3, 3)
            torch.manual_seed(1)
            self.twin = nn.Linear(3, 3)
        self.last = copy.deepcopy(nn.Embedding(7, 3, padding_idx=0)).to(torch.bfloat16)
        table = torch.zeros(9, 4)
        table[:, 0::2] = torch.sin(torch.arange(9.0)[:, None] * torch.tensor([1.0, 2.0]))
        table.numpy()[0, 1] = 3
        self.register_buffer("table", table)
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril().unsqueeze_(0))
        self.order = torch.randperm(6)


def loaded_through_one_array():
    model, array = nn.Sequential(*(nn.Linear(600, 600) for _ in range(2))), np.zeros((600, 600), np.float32)
    for layer in model:
        array += 1
        layer.weight.data.copy_(torch.from_numpy(array))
    return model


def run_once():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Dropout(), nn.Flatten(), nn.LazyLinear(2))
    model(torch.randn(4, 2, 5))
    return model


def seeded_from_the_generator():
    model, own = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.Generator()
    model[0].weight.data.normal_(generator=own.manual_seed(torch.initial_seed()))
    model[1].weight.data.normal_(generator=own.set_state(torch.get_rng_state()))
    return model


def told_apart_by_address():
    model = GPT(2000, 1, 2, 16, 8, 0.0)
    for parameter in {p.data_ptr(): p for _, p in model.named_parameters(remove_duplicate=False)}.values():
        nn.init.uniform_(parameter)
    return model


def llama(**options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=50, **sizes), **options)


MODELS = {
    "toy": lambda: toy.Model(toy.ToyConfig()),
    "tied GPT": lambda: GPT(2000, 2, 2, 16, 8, 0.0),
    "transformer": lambda: nn.Transformer(16, 2, 2, 2, 32, batch_first=True),
    "LSTM": lambda: nn.LSTM(4, 8, 2),
    "parametrised": lambda: parametrizations.spectral_norm(parametrizations.weight_norm(nn.Conv1d(3, 4, 2))),
    "by hand": ByHand,
    "through one array": loaded_through_one_array,
    "run once": run_once,
    "seeded from the generator": seeded_from_the_generator,
    "told apart by address": told_apart_by_address,
    "Llama": llama,
    "Llama in bf16": lambda: llama(dtype=torch.bfloat16),
}


def built(make, block):
    torch.manual_seed(0)
    with block:
        return make()


def assert_same_models(ours, theirs):
    deferred_models.make_whole(ours)
    for kind in ("named_parameters", "named_buffers"):
        tensors = dict(getattr(ours, kind)())
        assert {type(tensor) for tensor in tensors.values()} <= {nn.Parameter, torch.Tensor}
        torch.testing.assert_close(tensors, dict(getattr(theirs, kind)()), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_deferred_model_gets_the_weights_that_it_would_have_had(name):
    ours = built(MODELS[name], deferring())
    assert deferred_models.is_deferred(ours)
    assert_same_models(ours, theirs := built(MODELS[name], nullcontext()))
    assert name != "by hand" or (ours.order.tolist(), ours.rates) == (theirs.order.tolist(), theirs.rates)


def test_what_is_drawn_after_a_block_does_not_depend_on_the_launch():
    def two_models(is_on):
        first = built(lambda: nn.Linear(3, 3), deferring(is_on))
        first.weight.data.normal_()
        with deferring(is_on):
            second = nn.Linear(3, 3)
        return nn.Sequential(first, second, nn.Linear(3, 3))

    assert_same_models(ours := two_models(True), two_models(False))
    assert not ours[0].bias.equal(ours[1].bias)


OPERATIONS = [
    lambda a, b: a.normal_(),
    lambda a, b: a[1:3].uniform_(),
    lambda a, b: a.T.add_(b.clone()),
    lambda a, b: a.copy_(b.clone()),
    lambda a, b: a[0].zero_(),
    lambda a, b: a.mul_(float(b[0, 0].tanh())),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: torch.randn_like(a) + b,
    lambda a, b: a.T,
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: a.sort().values,
    lambda a, b: torch.add(a.clone(), 1, out=b),
    lambda a, b: a.half().float(),
]


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=14))
def test_any_series_of_operations_replays_exactly_in_any_order(series):
    def make():
        tensors = [torch.rand(4, 4), torch.ones(4, 4)]
        for operation, left, right in series:
            result = operation(tensors[left % len(tensors)], tensors[right % len(tensors)])
            if result.shape == (4, 4):
                tensors.append(result)
        return tensors[::-1]

    ours = [deferred.real(tensor) for tensor in built(make, deferring())]
    torch.testing.assert_close(ours, built(make, nullcontext()), rtol=0, atol=0)


def test_nothing_is_drawn_or_allocated_until_it_is_needed(monkeypatch):
    monkeypatch.setattr(recording, "_replay", None)
    with deferring():
        model = nn.Sequential(*(nn.Linear(200_000, 200_000) for _ in range(3))).to(torch.bfloat16)
    assert sum(parameter.numel() for parameter in copy.deepcopy(model).parameters()) > 10**11


@pytest.fixture
def reads(monkeypatch):
    """The bytes of tensors that are read from files."""
    counts, read = [], TensorFile._read

    def counted(file, offset, dtype, start, stop):
        counts.append((stop - start) * dtype.itemsize)
        return read(file, offset, dtype, start, stop)

    monkeypatch.setattr(TensorFile, "_read", counted)
    return counts


def test_a_pretrained_model_is_read_only_in_the_parts_that_are_asked_for(tmp_path, reads):
    import peft
    import transformers

    def load():
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))

    llama(dtype=torch.bfloat16).save_pretrained(tmp_path, max_shard_size="10kB")
    ours, theirs = built(load, deferring()), built(load, nullcontext())
    deferred.stored(ours.lm_head.weight).read_into(part := torch.empty(64), 32)
    assert reads == [128] and part.equal(theirs.lm_head.weight.flatten()[32:96])
    assert_same_models(ours, theirs)


def test_experts_that_transformers_stacks_as_it_loads_them(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = transformers.MixtralConfig(vocab_size=20, num_local_experts=3, num_key_value_heads=1, **sizes)
    transformers.MixtralForCausalLM(settings).save_pretrained(tmp_path)

    def load():
        return transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)  # whose head is new

    assert_same_models(built(load, deferring()), built(load, nullcontext()))


def test_a_safetensors_file_and_an_earlier_run_are_not_read_in_the_block(tmp_path, reads):
    trainer.train(toy.regression(), trainer.Config(out=tmp_path, steps=1))
    reads.clear()
    with deferring():
        first, second = nn.Linear(4, 1), nn.Linear(4, 1)
        first.load_state_dict(safetensors.torch.load_file(tmp_path / "model" / "model.safetensors"))
        second.load_state_dict(trainer.load(tmp_path).weights)
    assert not reads
    for model in (first, second):
        assert deferred.real(model.weight).equal(trainer.load(tmp_path).weights["weight"])


def test_a_file_that_is_opened_by_hand_in_the_block(tmp_path):
    def load():
        layer = nn.Linear(3, 2)
        with safetensors.safe_open(tmp_path / "file", "pt") as file:
            layer.weight.data.copy_(file.get_slice("weight")[...])
            layer.bias.detach().mul_(torch.ones(1).set_(file.get_tensor("bias")))
        return layer

    safetensors.torch.save_file(nn.Linear(3, 2).state_dict(), tmp_path / "file")
    assert_same_models(built(load, deferring()), built(load, nullcontext()))


def test_a_model_on_the_meta_device_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(InputError, match=r"weight of Linear is on the meta device.*trainer.deferred_init"):
        trainer.train(toy.regression(model=nn.Linear(4, 1, device="meta")), trainer.Config(out=tmp_path))
