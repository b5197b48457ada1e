"""What a script reads back from the virtual GPU."""

import math

import cases
import torch
from torch import nn


def unknown(*shape):
    """A result that is too large to have been computed."""
    return (
        (torch.randn(1024, 1024, device="cuda") @ torch.randn(1024, math.prod(shape) // 1024 + 1, device="cuda"))
        .flatten()[: math.prod(shape)]
        .view(shape)
    )


def case_small_arithmetic_is_true():
    host = torch.linspace(-2, 2, 24).view(4, 6)

    def work(x):
        return ((x * 2 + 1).relu() @ x.T).softmax(1).cumsum(0) - 2 ** x[:, :4] / 3

    torch.testing.assert_close(work(host.cuda()).cpu(), work(host))


def case_the_cpu_is_left_alone():
    x = torch.tensor([1.0, 2.0])
    assert ((x * 3 + 0.5).mul_(2).div_(4).sub_(1) % 2).tolist() == [0.75, 0.25]
    assert (torch.tensor([7]) // 2 * 0.5).tolist() == [1.5]
    assert (torch.tensor(0.1, dtype=torch.float64) + 0.2).item() == 0.1 + 0.2
    assert torch.rand(512, 512).mul_(4).mean() > 1.9


def case_timestep_lookup():
    timesteps = torch.arange(999, -1, -1, device="cuda")
    assert [(timesteps == t).nonzero().item() for t in timesteps[[0, 17, 999]]] == [0, 17, 999]


def case_boolean_indexing():
    keep = torch.arange(4096, device="cuda") % 4 == 0
    big = unknown(4096, 512)
    assert big[keep].shape == (1024, 512)
    big[keep] = big[keep] * 2
    small = torch.arange(6.0, device="cuda")
    small[small > 3] = torch.tensor([7.0, 8.0], device="cuda")
    assert small.tolist() == [0, 1, 2, 3, 7, 8]
    assert small.masked_select(small < 2).tolist() == [0, 1]
    assert small[torch.tensor([True, False] * 3)].tolist() == [0, 2, 7]


def case_sizes_that_follow_values():
    numbers = torch.tensor([3, 1, 3, 0, 1], device="cuda")
    assert numbers.unique().tolist() == [0, 1, 3]
    assert numbers.unique_consecutive().tolist() == [3, 1, 3, 0, 1]
    assert numbers.bincount().tolist() == [1, 2, 0, 2]
    assert torch.repeat_interleave(numbers).tolist() == [0, 0, 0, 1, 2, 2, 2, 4]
    assert nn.functional.one_hot(numbers).shape == (5, 4)
    assert torch.tensor([[1, 2], [0, 1], [1, 2]], device="cuda").unique(dim=0).tolist() == [[0, 1], [1, 2]]


def case_large_integer_masks_are_true():
    labels = (torch.arange(1 << 20) % 5).cuda()
    assert (labels == 0).sum().item() == 209716


def case_partial_writes():
    table = torch.empty(3, 4, device="cuda")
    for column in range(4):
        table[:, column] = column
    table[1] += 10
    assert table.tolist() == [[0, 1, 2, 3], [10, 11, 12, 13], [0, 1, 2, 3]]


def case_reused_memory_is_not_stale():
    for _ in range(3):
        old = torch.full((64,), 10**9, device="cuda")
        del old
        assert unknown(64, 4096).argmax(1).max().item() < 4096


def case_guessed_numbers_are_finite():
    big = unknown(2048, 512)
    assert 0 < big.mean().item() < math.inf
    assert torch.isfinite(big).all()
    assert not torch.isnan(big.half()).any()
    assert not (big.abs() > 1e4).any()
    assert big.softmax(1).multinomial(1).shape == (2048, 1)


def case_guessed_masks_are_full():
    big = unknown(2048, 512)
    assert big[big.sigmoid() > 0.9].numel() == big.numel()
    assert big[big[:, 0] < 0].shape == big.shape


def case_large_constants_are_true():
    mask = torch.zeros(8192, 8192, dtype=torch.bool, device="cuda")
    assert not mask.any()
    assert mask.nonzero().shape == (0, 2)
    assert torch.ones(4096, 4096, device="cuda")[5, :3].tolist() == [1, 1, 1]


def case_random_draws_follow_the_generator():
    torch.manual_seed(5)
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.randint(1000, (16,), device="cuda") for _ in range(2))
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.randint(1000, (16,), device="cuda"), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert sorted(torch.randperm(50, device="cuda").tolist()) == list(range(50))


def case_pinned_memory():
    host = torch.arange(10).pin_memory()
    assert host.is_pinned() and not torch.arange(10).is_pinned()
    assert (host.to("cuda", non_blocking=True) + 1).to("cpu", non_blocking=True).sum() == 55


def case_printing_a_huge_tensor():
    assert "..." in repr(torch.empty(100_000, 100_000, device="cuda").normal_())


def case_a_constructor_keeps_its_locals():
    class Remembering(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.arguments = locals()
            self.arguments.pop("self")
            self.table = nn.Parameter(torch.randn(width, width))

    assert "self" not in Remembering(1024).arguments


def case_masks_built_in_a_constructor_are_true():
    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.ones(1024, 1024).triu(1).bool())

    assert Causal().cuda().mask.sum().item() == 1024 * 1023 // 2


cases.run(globals())
