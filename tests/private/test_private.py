"""Each use of another library's private names still does what it is there for. Run these first after an upgrade."""

import itertools
import sys
from datetime import timedelta
from importlib.util import find_spec

import datasets
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from harness import free_port, run
from torch import nn

from trainer.private import accelerator, compiler, distributed, loaders, modules, optimizers, shuffle, streams, tensors

aten = torch.ops.aten


def test_a_dispatch_mode_sees_operators_but_not_outside_of_it():
    class Noting(tensors.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append((operator.overloadpacket, len(tensors.written_by(operator, args, kwargs or {}))))
            return operator(*args, **kwargs or {})

    seen, x = [], torch.ones(2)
    with Noting():
        x.double()
        x.add_(1)
        with tensors.outside_dispatch_modes():
            x.neg()
    assert seen == [(tensors.TO_COPY, 0), (aten.add_, 1)]


def test_nested_arguments_have_leaves():
    assert tensors.leaves_of(tensors.map_leaves(abs, ([-1], {"a": -2}))) == [1, 2]


def test_lists_of_tensors_are_changed_in_place():
    x, one = [torch.zeros(1)], [torch.ones(1)]
    tensors.foreach_copy_(x, tensors.foreach_mul(one, 5.0))
    tensors.foreach_add_(x, one)
    tensors.foreach_mul_(x, 2.0)
    tensors.foreach_sub_(x, one)
    tensors.foreach_lerp_(x, one, 0.5)
    assert x[0] == 6


def test_a_scoped_library_takes_its_operators_along():
    with tensors.scoped_library("trainer_test", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        assert hasattr(torch.ops.trainer_test, "twice")
    assert not hasattr(torch.ops.trainer_test, "twice")


def test_attentions_gradients_are_operators():
    assert all(hasattr(aten, name) for name in tensors.ATTENTION_GRADIENTS)


def test_a_tensor_without_memory_can_be_a_parameter_and_cannot_be_a_real_ones_data():
    class Empty(torch.Tensor):
        __torch_function__ = nn.Parameter.__torch_function__

        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            return torch.device("cpu") if operator is torch.ops.prim.device.default else new()

    def new():
        return tensors.tensor_without_memory(Empty, torch.float32, (4,), (1,), 0)

    assert new().is_cpu and vars(nn.Parameter(new()))[tensors.PARAMETER_MARK]
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.ones(4).data = new()


def test_a_sparse_tensor_gives_its_parts_uncoalesced():
    indices, values = tensors.sparse_parts(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True))
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])


def test_a_backward_pass_and_functorch_are_told_from_plain_code():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(tensors.is_in_a_backward_pass()))
    (2 * x).backward()
    torch.func.vmap(lambda row: seen.append(tensors.is_under_functorch()) or row)(torch.ones(2))
    assert seen == [True, True] and not tensors.is_in_a_backward_pass() and not tensors.is_under_functorch()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_product_is_a_linear_layers():
    arguments = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    torch.testing.assert_close(tensors.onednn_linear(*arguments), F.linear(*arguments))


def test_a_modules_norms_buffers_and_parameters():
    assert isinstance(nn.SyncBatchNorm(1), modules.BatchNorm) and isinstance(nn.InstanceNorm1d(1), modules.Norm)
    holder = modules.module_holding([loose := torch.ones(1, requires_grad=True)])
    holder.register_buffer("unset", None)
    holder.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert list(modules.buffer_slots(holder)) == ["unset", "unsaved"] and modules.saved_buffer_names(holder) == [
        "unset"
    ]
    assert next(holder.parameters()) is loose


def test_only_meta_parameters_are_allocated():
    model = nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2, device="meta"))
    modules.allocate_meta_parameters(model, torch.device("cpu"))
    assert model[1].weight.is_cpu and model[0].weight.tolist() == [1, 1]


def test_a_models_attention_is_the_one_that_was_set():
    from packed_rows import tiny

    (model := tiny("llama")).set_attn_implementation("eager")
    assert modules.attention_of(model) == "eager"


@pytest.mark.slow
def test_the_compiler_takes_our_switches():
    def double(x):
        return x * 2

    before, compiled, marked = compiler.compiled_graphs(), torch.compile(double, backend="eager"), torch.ones(3, 3)
    compiler.mark_rows_dynamic(marked)
    with compiler.without_duck_shapes(), compiler.without_size_thresholds():
        compiled(marked), compiled(torch.ones(5, 3))
        assert compiler.with_known_graphs_only(double)(torch.ones(1)) == 2
    assert compiler.compiled_graphs() == before + 1
    with compiler.without_view_tracking():
        assert marked[0]._base is None


def test_accelerates_state_is_swapped_and_its_marks_are_known():
    with accelerator.AccelerateState().installed():
        outer = Accelerator(cpu=True, gradient_accumulation_steps=2)
        with accelerator.AccelerateState().installed():
            assert Accelerator(cpu=True, mixed_precision="bf16").gradient_accumulation_steps == 1
        assert (outer.mixed_precision, outer.gradient_accumulation_steps) == ("no", 2)
        model = outer.prepare(nn.Linear(1, 1))
        assert accelerator.is_prepared(model)
        accelerator.forget_preparation(model)
        accelerator.register_optimizer(outer, optimizer := torch.optim.SGD(model.parameters()))
        assert not accelerator.is_prepared(model) and outer.prepare(optimizer) is optimizer


@pytest.mark.parametrize("trusted", [False, True])
def test_the_scaler_skips_a_step_for_our_reasons(trusted):
    scaler, weight = torch.amp.GradScaler("cpu", 8.0), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], fused=True)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    optimizers.report_overflow(scaler, optimizer, torch.tensor(True))
    with optimizers.trusted_by_the_scaler(optimizer, trusted):
        scaler.step(optimizer)
    scaler.update()
    assert weight == 1 and optimizers.scale_of(scaler) == 4 and bool(optimizer.state) == trusted


def test_a_chain_of_schedulers_lists_its_parts():
    parts = [torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1, requires_grad=True)]), 1)]
    assert optimizers.inner_schedulers(torch.optim.lr_scheduler.ChainedScheduler(parts)) == parts


def test_a_loaders_workers_are_found_and_stopped():
    loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
    assert loaders.worker_processes(loader) == [] and list(loader) == [1]
    (worker,) = loaders.worker_processes(loader)
    loaders.stop_workers(loader)
    assert not worker.is_alive()


def test_a_stream_is_taken_apart_and_put_together(tmp_path):
    import trainer

    (tmp_path / "a.jsonl").write_text('{"n": 1}\n{"n": 2}\n')
    given = trainer.source(tmp_path / "a.jsonl").map(lambda row: {"n": -row["n"]})
    insides: streams.Insides = streams.insides_of(given)
    tree: streams.Step = streams.step_over(insides.tree, streams.steps_below(insides.tree))
    assert isinstance(list(streams.walk_steps(tree))[-1], streams.SourceRows)
    assert list(streams.dataset_like(given, tree, insides.split_by_node)) == [{"n": -1}, {"n": -2}]
    reader = streams.insides_of(datasets.IterableDataset.from_generator(lambda: iter([]))).tree
    names = set(dir(reader))
    streams.skip_the_final_sleep(reader)
    assert set(dir(reader)) == names


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_settles_its_buckets_and_takes_up_a_parameter_that_was_frozen(one_rank):
    def noting(_, bucket):
        reduced.append(len(bucket.parameters()))
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    reduced, layer = [], nn.Linear(2, 2)
    layer.bias.requires_grad_(False)
    distributed.settle_buckets(ddp := nn.parallel.DistributedDataParallel(layer))
    assert not ddp.reducer._rebuild_buckets()
    layer.bias.requires_grad_(True)
    distributed.rebuild_reducer(ddp)
    ddp.register_comm_hook(None, noting)
    ddp(torch.ones(2)).sum().backward()
    assert reduced == [2]


def test_fsdp_keeps_its_weights_whole_and_trains_a_unit_that_was_frozen(one_rank):
    from torch.distributed.fsdp import fully_shard

    layer = nn.Linear(2, 2).requires_grad_(False)
    fully_shard(layer, mesh=dist.init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    assert distributed.local_shard(layer.weight).equal(layer.weight.to_local())
    with distributed.gathered([layer], 1):
        layer(torch.ones(2))
        assert not hasattr(layer.weight, "to_local")
    layer.reshard()
    distributed.settle_gradient_types([layer.requires_grad_(True)])
    layer(torch.ones(2)).sum().backward()
    assert layer.weight.grad.to_local().tolist() == [[1, 1], [1, 1]]


@pytest.mark.slow
def test_zero_3_takes_our_hooks():
    if not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    program = """
import deepspeed, torch
from trainer.private import zero
zero.leave_out_shared_memory_kernel(deepspeed)
seen, model = [], torch.nn.Linear(2, 1, bias=False)
sgd = torch.optim.SGD(model.parameters())
settings = {"train_batch_size": 1, "zero_optimization": {"stage": 3}, "zero_allow_untested_optimizer": True}
with zero.before_each_partitioning(lambda parameter: seen.append("partition")):
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=sgd, config=settings)
optimizer.fp32_partitioned_groups_flat[0].data.fill_(3)
zero.refresh_from_master_weights(optimizer)
with zero.before_engine_backward(engine, lambda: seen.append("backward")):
    (output := engine(torch.ones(1, 2)).sum()).backward()
print(output.item(), *seen)
"""
    env = {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    assert "6.0 partition backward" in run(sys.executable, "-c", program, env=env)


def test_a_new_group_takes_the_timeout():
    from torch.distributed.distributed_c10d import _get_default_timeout

    with distributed.new_groups_wait(day := timedelta(days=1)):
        assert _get_default_timeout("nccl") == _get_default_timeout("gloo") == day


def _shuffled_pipelines():
    table = datasets.Dataset.from_dict({"x": list(range(61))}).to_iterable_dataset(4)
    rows = datasets.IterableDataset.from_generator(_numbers, gen_kwargs={"shards": [0, 1, 2]})
    for source in (table, rows, table.map(dict), table.skip(3), datasets.interleave_datasets([table, table.take(30)])):
        for size in (1, 7, 20, 100):
            shuffled = source.shuffle(size, buffer_size=size)
            yield from (shuffled, shuffled.map(dict, batched=True, batch_size=9).with_format("numpy"))
        yield source.shuffle(0, buffer_size=8).filter(lambda row: row["x"] % 3).shuffle(1, buffer_size=4).take(20)


def _numbers(shards):
    yield from ({"x": 100 * shard + number} for shard in shards for number in range(15 + shard))


def test_a_resumable_shuffle_has_the_order_of_the_librarys_and_goes_on_from_any_row():
    def opened(dataset, state=None):
        stream = streams.dataset_like(dataset, shuffle.with_resumable_shuffles(streams.insides_of(dataset).tree), None)
        assert any(type(step) is shuffle.ResumableShuffle for step in streams.walk_steps(streams.insides_of(stream)[0]))
        stream.set_epoch(dataset.epoch)
        stream.load_state_dict(state)
        return stream

    for number, dataset in enumerate(_shuffled_pipelines()):
        dataset.set_epoch(number % 2)
        expected, found, state = [row["x"] for row in dataset], [], None
        for count in itertools.cycle([1, 6, 2, 11]):
            stream = opened(dataset, state)
            if not (rows := [row["x"] for row in itertools.islice(stream, count)]):
                break
            found, state = found + rows, stream.state_dict()
            assert found == expected[: len(found)], number
        assert found == expected, number
