"""The simulated device is as strict as the other tests rely on."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from devices import DEVICE, only_simulated

pytestmark = [pytest.mark.gpu, only_simulated]


def test_it_computes_the_cpus_numbers_and_refuses_mixed_devices():
    values = torch.randn(3, 3)
    assert (values.to(DEVICE) @ values.to(DEVICE) * torch.tensor(2)).cpu().equal(values @ values * 2)
    assert values.to(DEVICE)[torch.tensor([1])].cpu().equal(values[1:2])
    assert ((values.to(DEVICE).long() + 7) % 2 / 4).cpu().equal((values.long() + 7) % 2 / 4)
    for mixed in (
        torch.add,
        torch.mm,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: b[0, 0].add_(a[0, 0]),
        lambda a, b: b[a.long() * 0],
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed(values.to(DEVICE), values)


def test_its_collectives_refuse_cpu_tensors():
    dist.init_process_group(dist.get_default_backend_for_device(DEVICE), store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(1, device=DEVICE))
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


def test_it_has_a_generator_of_its_own():
    host, own = torch.get_rng_state(), torch.simulated.get_rng_state()
    first = torch.rand(4, device=DEVICE)
    assert torch.get_rng_state().equal(host) and not torch.rand(4, device=DEVICE).equal(first)
    torch.simulated.set_rng_state(own)
    assert torch.rand(4, device=DEVICE).equal(first)


def test_it_refuses_what_cuda_cannot_repeat():
    pooled = F.adaptive_max_pool2d(torch.ones(1, 1, 4, 4, device=DEVICE, requires_grad=True), 1)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            pooled.backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_it_counts_launches_and_waits():
    counters, values = torch.simulated.counters, torch.ones(4, device=DEVICE)
    counters.launches.clear(), counters.syncs.clear()
    torch._foreach_mul_([values.view(2, 2), values + 1], 2)
    assert (counters.launches.total(), counters.syncs.total()) == (2, 0)
    values.sum().item(), values[values > 0], values.tolist(), torch.ones(1).to(DEVICE)
    assert counters.syncs.total() == 4


def test_a_copy_that_does_not_block_arrives_at_the_next_wait():
    host = torch.zeros(2).pin_memory().copy_(torch.ones(2, device=DEVICE), non_blocking=True)
    assert host.sum() == 0
    torch.accelerator.synchronize()
    assert host.sum() == 2
