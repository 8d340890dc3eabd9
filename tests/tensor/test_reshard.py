import itertools
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardwise as sw
from shardwise import Partial, Replicate, Segment, Shard
from tests.pool import run
from tests.tensor.sweep import spread

SHAPE, R = (5, 6), Replicate()
FUSED = Shard(1, segments=[Segment(4, 2), Segment(2)])
OPTIONS = [R, Shard(0), Shard(1), FUSED, Partial(), Partial("max"), Partial("min")]
MESHES = [sw.Mesh(a=3), sw.Mesh(a=2, b=2, ranks=[2, 0, 3, 1]), sw.Mesh(a=2, b=1, c=3)]
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]


def expected_part(full, mesh, placements):
    """By `tensor_split`, which also gives the first parts the extra."""
    here = mesh.coordinate(dist.get_rank())
    for dim in range(full.ndim):
        axes = [a for a, p in enumerate(placements) if isinstance(p, Shard) and p.dim == dim]
        segments = next((placements[a].segments for a in axes if placements[a].segments), None)
        segments, kept = segments or [Segment(full.shape[dim])], []
        stretches = torch.arange(full.shape[dim]).split([each.size for each in segments])
        for segment, indices in zip(segments, stretches, strict=True):
            units = indices.view(-1, segment.unit)
            for axis in axes:
                units = units.tensor_split(mesh.shape[axis])[here[axis]]
            kept.append(units.flatten())
        full = full.index_select(dim, torch.cat(kept))
    return full


def _between_layouts(mesh, sample):
    layouts = [list(each) for each in itertools.product(OPTIONS, repeat=mesh.ndim)]
    pairs = list(itertools.product(layouts, layouts))
    full = torch.randint(-99, 99, SHAPE).float().requires_grad_()
    weights = torch.randn(SHAPE)
    for source, target in random.Random(0).sample(pairs, min(sample, len(pairs))):
        x = spread(full, mesh, source)
        y = sw.reshard(x, target)
        if not any(isinstance(each, Partial) for each in target):
            assert torch.equal(y.local(), expected_part(full, mesh, target)), (source, target)
        whole = y.full()
        assert torch.equal(whole, full), (source, target)
        whole.backward(weights)
        assert torch.equal(x.grad.local(), expected_part(weights, mesh, source)), (source, target)


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_values_and_gradients_between_layouts(mesh):
    run(mesh.size, _between_layouts, mesh, 60)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_values_and_gradients_between_all_layouts(mesh):
    run(mesh.size, _between_layouts, mesh, 2500, timeout=3600)


def _every_dtype():
    mesh = sw.Mesh(tp=2)
    terms = torch.randint(3, (2, 3, 5))
    reductions = {"sum": terms.sum(0), "max": terms.amax(0), "min": terms.amin(0)}
    for dtype in DTYPES:
        x = sw.shard_tensor(terms[0].to(dtype), mesh, [Shard(0)])
        assert sw.reshard(x, [Shard(1)]).full().tolist() == terms[0].to(dtype).tolist(), dtype
        for op in ["sum"] if dtype.is_complex else reductions:
            pending = sw.from_local(terms[dist.get_rank()].to(dtype), mesh, [Partial(op)])
            for result in (pending.full(), sw.reshard(pending, [Shard(0)]).full()):
                assert result.dtype == dtype
                assert result.tolist() == reductions[op].to(dtype).tolist(), (dtype, op)
            assert sw.reshard(x, [Partial(op)]).full().tolist() == x.tolist(), (dtype, op)
    lost = torch.tensor([math.nan, 1]).roll(dist.get_rank())
    assert sw.from_local(lost, mesh, [Partial("max")]).full().isnan().all()


def test_every_dtype():
    run(2, _every_dtype)


def _collectives_of(source, target):
    mesh = sw.Mesh(a=2, b=2)
    x = sw.shard_tensor(torch.empty(8, 6, device="meta"), mesh, source)
    with sw.record_collectives() as log:
        sw.reshard(x, target)
    return [(each.kind, "".join(each.axes), each.bytes // 4) for each in log]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ([Shard(0), R], [Shard(1), R], [("all_to_all", "a", 24)]),
        ([Shard(1), R], [FUSED, R], [("all_to_all", "a", 24)]),
        ([Partial(), R], [Shard(0), R], [("reduce_scatter", "a", 48)]),
        ([R, Partial()], [Shard(0), Shard(0)], [("reduce_scatter", "b", 24)]),
        ([Partial(), Partial()], [R, R], [("all_reduce", "ab", 48)]),
        ([Partial(), R], [R, Shard(0)], [("all_reduce", "a", 24)]),
        ([Shard(0), Shard(1)], [R, R], [("all_gather", "ab", 48)]),
        ([Shard(0), Shard(0)], [Shard(0), R], [("all_gather", "b", 24)]),
        ([R, Shard(0)], [Shard(1), Partial()], []),
        ([Shard(0, segments=[Segment(8, 4)]), R], [Shard(0), R], []),
    ],
)
def test_the_cheapest_collective_is_used(source, target, expected):
    assert _collectives_of(source, target) == expected


def _second_derivative():
    mesh, full = sw.Mesh(tp=2), torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(5, dtype=torch.float64, requires_grad=True)

    def penalty(x, w):
        (grad,) = torch.autograd.grad((x @ w).tanh().softmax(0)[0], x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, w])

    for dim in (0, 1):
        got = penalty(sw.shard_tensor(full, mesh, [Shard(dim)]), weight)
        assert_close(got, penalty(full, weight))


def test_second_derivatives():
    run(2, _second_derivative)


def _dtensor_round_trips():
    from torch.distributed import tensor as dt

    full, weights = torch.randn(5, 4, requires_grad=True), torch.randn(5, 4)
    for mesh, placements in [
        (sw.Mesh(tp=4), [Shard(0)]),  # DTensor cuts 5 on 4 differently
        (sw.Mesh(dp=2, tp=2), [Shard(0), Shard(0)]),
        (sw.Mesh(dp=2, tp=2), [Shard(1), Partial()]),
        (sw.Mesh(dp=2, tp=2), [R, Shard(0)]),
    ]:
        x = spread(full, mesh, placements)
        theirs = x.to_dtensor()
        assert isinstance(theirs, dt.DTensor)
        assert [each.is_shard() for each in theirs.placements] == [
            type(p) is Shard for p in placements
        ]
        back = sw.from_dtensor(theirs)
        assert (back.mesh, back.placements) == (mesh, placements)
        for whole in (theirs.full_tensor(), back.full()):
            assert_close(whole, full)
            assert_close(
                torch.autograd.grad(whole, x, weights, retain_graph=True)[0].full(), weights
            )
    with pytest.raises(sw.UsageError, match="cannot express"):
        sw.shard_tensor(torch.ones(SHAPE), sw.Mesh(tp=4), [FUSED]).to_dtensor()


def test_dtensor_round_trips():
    run(4, _dtensor_round_trips)
