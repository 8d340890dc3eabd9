"""Runs a call over placements of its operands, and compares it with one process."""

import itertools
import math
import random

import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardwise as sw
from tests.tensor.op_cases import CASES

_MOST_COMBINATIONS = 10_000


def placements_for(shape, mesh, unusual=False):
    """Every way to place a tensor. `unusual` adds segments and a pending max."""
    options = [sw.Replicate(), sw.Partial(), *map(sw.Shard, range(len(shape)))]
    if unusual:
        options.append(sw.Partial("max"))
        for dim, size in enumerate(shape):
            rest = size - size // 2
            halves = [sw.Segment(size // 2), sw.Segment(rest, 2 - rest % 2)]
            options.append(sw.Shard(dim, segments=halves))
    return [list(each) for each in itertools.product(options, repeat=mesh.ndim)]


def every_combination(shapes, mesh):
    """If those are too many: every pair of operands in every way, with the others replicated."""
    options = [placements_for(shape, mesh) for shape in shapes]
    if math.prod(map(len, options)) <= _MOST_COMBINATIONS:
        return list(itertools.product(*options))
    return [
        combination
        for pair in itertools.combinations(range(len(shapes)), 2)
        for combination in itertools.product(
            *(own if index in pair else own[:1] for index, own in enumerate(options))
        )
    ]


def some_combinations(shapes, mesh, count, seed):
    """None stands for a plain tensor, which the last operand never is."""
    chance = random.Random(seed)
    options = [
        placements_for(shape, mesh) * 3 + placements_for(shape, mesh, unusual=True)
        for shape in shapes
    ]
    return [
        [
            None if index < len(shapes) - 1 and chance.random() < 0.1 else chance.choice(own)
            for index, own in enumerate(options)
        ]
        for _ in range(count)
    ]


def spread(full, mesh, placements):
    """Like `shard_tensor`, but every rank holds a real term of a pending value."""
    generator, term = torch.Generator().manual_seed(1), full.detach()
    here = mesh.coordinate(dist.get_rank())
    for axis, placement in enumerate(placements):
        if not isinstance(placement, sw.Partial):
            continue
        # Each element is dealt out in two halves, so terms never cancel and sums stay exact.
        first, second = (
            torch.randint(mesh.shape[axis], (2, *full.shape), generator=generator) == here[axis]
        )
        if term.dtype == torch.bool:
            term = term | ~first if placement.op == "min" else term & first
        elif placement.op != "sum":
            term = torch.where(first, term, term + (1 if placement.op == "min" else -1))
        else:
            half = term / 2 if term.is_floating_point() or term.is_complex() else term // 2
            term = half * first + (term - half) * second
    settled = [sw.Replicate() if isinstance(each, sw.Partial) else each for each in placements]
    local = sw.shard_tensor(term, mesh, settled).local()
    return sw.from_local(local, mesh, placements, full.shape).requires_grad_(full.requires_grad)


def operands_of(case):
    """Elementwise ops run in fp32. The others sum in another order, which fp64 makes harmless."""
    generator = torch.Generator().manual_seed(0)
    dtype = torch.float32 if case.elementwise else torch.float64
    made = [make(generator) for make in case.operands]
    return [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in made]


def sweep(names, mesh, sample=None):
    """Returns the number of calls compared."""
    compared = 0
    for name in names:
        case = CASES[name]
        shapes = [x.shape for x in operands_of(case)]
        combinations = some_combinations(shapes, mesh, sample or 20, f"{name} {mesh}")
        if sample is None:
            combinations += every_combination(shapes, mesh)
        expected = _results(case, operands_of(case))
        for combination in combinations:
            try:
                _compare(case, mesh, combination, expected)
            except Exception as error:
                error.add_note(f"in {name!r} on {mesh} with {combination}")
                raise
        compared += len(combinations)
    return compared


def _compare(case, mesh, combination, expected):
    operands = [
        full if placements is None else spread(full, mesh, placements)
        for full, placements in zip(operands_of(case), combination, strict=True)
    ]
    with sw.strict():
        results = _results(case, operands)
    for kind, ours, theirs in zip(
        ("output", "operand", "gradient"), results, expected, strict=True
    ):
        for index, (got, want) in enumerate(zip(ours, theirs, strict=True)):
            rtol, atol = (1e-6, 0) if case.elementwise else (1e-10, 1e-10)
            if case.elementwise and kind == "gradient" and want is not None and want.numel():
                atol = 1e-6 * want.abs().max().item()  # a broadcast operand's gradient is a sum
            assert_close(
                got, want, rtol=rtol, atol=atol, msg=lambda text, at=(kind, index): f"{at}: {text}"
            )


def _results(case, operands):
    """Whole outputs, the operands afterwards, and gradients."""
    outputs = case.function(*operands)
    outputs = [_whole(x) for x in ([outputs] if isinstance(outputs, torch.Tensor) else outputs)]
    generator = torch.Generator().manual_seed(2)
    terms = [
        (x * torch.randint(1, 9, x.shape, generator=generator)).sum().real
        for x in outputs
        if x.requires_grad
    ]
    if terms:
        sum(terms).backward()
    gradients = [None if x.grad is None else _whole(x.grad) for x in operands]
    return outputs, [_whole(x) for x in operands], gradients


def _whole(x):
    return x.full() if isinstance(x, sw.ShardedTensor) else x
