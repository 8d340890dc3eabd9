"""Attention that trades tokens for heads, against torch's on whole rows."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

import shardwise as sw
from shardwise.ops.attention.packing import Packing
from shardwise.parallel import context_parallel
from shardwise.parallel.context_parallel import ContextShard, key_repeats
from tests.pool import run

ROWS, LENGTH, SIZE, VALUE_SIZE = 2, 12, 8, 4
DOCUMENTS = (5, 7, 1, 9, 2)


def by_torch(q, k, v, sink, window):
    """A sink is one more key, with no value."""
    place = torch.arange(len(q))
    document = torch.repeat_interleave(torch.tensor(DOCUMENTS))
    behind = place[:, None] - place
    seen = (document[:, None] == document) & (behind >= 0) & (behind < (window or len(q)))
    bias = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf).expand(len(sink), -1, -1)
    bias = torch.cat([bias, sink[:, None, None].expand(-1, len(q), 1)], 2)
    k, v = (F.pad(x.transpose(0, 1), (0, 0, 0, 1)) for x in (k, v))
    out = F.scaled_dot_product_attention(q.transpose(0, 1), k, v, bias, enable_gqa=True)
    return out.transpose(0, 1)


def heads_taken(heads, key_heads, window):
    ranks = dist.get_world_size()
    shard = ContextShard(dist.get_rank(), ranks, sw.Mesh(cp=ranks))

    def own(x):
        return shard.of(x.detach().unflatten(0, (ROWS, LENGTH))).flatten(0, 1)

    torch.manual_seed(0)
    shapes = [(heads, SIZE), (key_heads, SIZE), (key_heads, VALUE_SIZE), (heads, VALUE_SIZE)]
    *whole, grad = (torch.randn(ROWS * LENGTH, *shape, requires_grad=True) for shape in shapes)
    sink = torch.randn(heads, requires_grad=True)
    expected = by_torch(*whole, sink, window)
    *gradients, of_sink = torch.autograd.grad(expected, [*whole, sink], grad)

    parts = [own(x).requires_grad_() for x in whole]
    with mock.patch.object(context_parallel, "attention", wraps=sw.attention) as local:
        out = shard.attention(*parts, Packing(DOCUMENTS), ROWS, sink=sink, window=window)
    assert out.is_contiguous()  # Some models take a view of it.
    out.backward(own(grad))
    dist.all_reduce(sink.grad)
    torch.testing.assert_close(
        [out, *(x.grad for x in parts), sink.grad], [*map(own, (expected, *gradients)), of_sink]
    )
    return local.call_args.args[0].shape[1]


@pytest.mark.parametrize(
    ("heads", "key_heads", "window", "taken"),
    [
        (6, 3, None, [2, 2, 1, 1]),
        (8, 1, 3, [2, 2, 2, 2]),
        (5, 5, 4, [2, 1, 1, 1]),
        (3, 1, None, [1, 1, 1, 0]),
        (8, 4, None, [2, 2, 2, 2]),
    ],
)
def test_values_and_gradients(heads, key_heads, window, taken):
    assert run(len(taken), heads_taken, heads, key_heads, window) == taken


def test_keys_are_repeated_only_where_that_spreads_the_heads():
    for key_heads, group, ranks in itertools.product(range(1, 9), range(1, 9), range(2, 34)):
        heads = key_heads * group
        units = key_heads * key_repeats(heads, key_heads, ranks)
        assert units >= min(ranks, heads)
        assert -(-units // ranks) * (heads // units) == -(-heads // ranks)
        assert units == key_heads or key_heads % ranks
