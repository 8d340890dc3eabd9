"""Rules need no processes."""

import contextlib
import json
import random

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import shardwise as sw
from shardwise import Partial, Replicate, Segment, Shard
from shardwise.rules import find_rule, operands_of
from tests.tensor import sweep
from tests.tensor.op_cases import CASES

LINE, GRID, R = sw.Mesh(tp=2), sw.Mesh(dp=2, tp=3), Replicate()


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def _paddle_rule(case):
    tensors, attrs = [meta(*shape) for shape in case["shapes"]], case["attrs"]
    match case["op"]:
        case "matmul" if attrs["trans_x"] or attrs["trans_y"]:
            left, right = "km" if attrs["trans_x"] else "mk", "nk" if attrs["trans_y"] else "kn"
            return sw.rule_for(torch.einsum, f"...{left},...{right}->...mn", *tensors)
        case "sum":
            return sw.rule_for(torch.sum, *tensors, dim=attrs["axis"], keepdim=attrs["keepdim"])
        case "embedding":
            return sw.rule_for(F.embedding, tensors[0].long(), tensors[1])
    extra = [attrs[key] for key in ("axis", "perm", "shape") if key in attrs]
    return sw.rule_for(getattr(torch, case["op"]), *tensors, *extra)


def test_the_cases_of_paddlepaddles_rule_tests(outside_data):
    cases = json.loads((outside_data / "sharding-rules.json").read_text())
    assert cases
    for case in cases:
        mesh = sw.Mesh(**dict(zip("ab", case["mesh"], strict=False)))

        def placed(mappings, partial=(), mesh=mesh):
            return [
                [
                    Shard(own.index(axis)) if axis in own else Partial() if axis in partial else R
                    for axis in range(mesh.ndim)
                ]
                for own in mappings
            ]

        rule, given = _paddle_rule(case), placed(case["given"])
        if case["direction"] == "grad":
            inferred = rule.gradient(mesh, given[:-1], given[-1:])
            outputs = [inferred.grads[case["attrs"]["wrt"]]]
        else:
            inferred = getattr(rule, case["direction"])(mesh, given)
            outputs = inferred.outputs
        assert inferred.inputs == placed(case["inputs"]), case
        assert outputs == placed(case["outputs"], case["partial"]), case


def test_the_first_operand_wins_a_conflict_unless_another_is_a_weight():
    rule, given = sw.rule_for(F.linear, meta(4, 6), meta(8, 6)), [[Shard(0)], [Shard(0)]]
    assert rule.forward(LINE, given).inputs == [[Shard(0)], [R]]
    assert rule.forward(LINE, given, first=[1]).inputs == [[R], [Shard(0)]]


def test_a_split_contraction_is_pending_and_its_bias_counts_once():
    rule = sw.rule_for(F.linear, meta(4, 6), meta(8, 6), meta(8))
    forward = rule.forward(GRID, [[Shard(0), R], [R, Shard(1)], [R, R]])
    assert forward.inputs == [[Shard(0), Shard(1)], [R, Shard(1)], [R, Partial()]]
    assert forward.outputs == [[Shard(0), Partial()]]
    assert rule.reverse(GRID, forward.outputs) == forward
    grads = rule.gradient(GRID, forward.inputs, [[Shard(0), R]]).grads
    assert grads == [[Shard(0), Shard(1)], [Partial(), Shard(1)], [Partial(), R]]


@pytest.mark.parametrize(
    ("op", "other", "given", "inputs"),
    [
        (torch.add, meta(3), [Partial(), Partial()], [Partial(), Partial()]),
        (torch.add, meta(3), [Partial(), R], [R, R]),
        (torch.add, meta(3), [Partial(), Shard(0)], [Shard(0), Shard(0)]),
        (torch.add, 10, [Partial()], [R]),
        (torch.mul, meta(3), [Partial(), Partial()], [Partial(), R]),
        (torch.mul, 2, [Partial()], [Partial()]),
        (torch.mul, float("inf"), [Partial()], [R]),
        (torch.mul, -1, [Partial("max")], [R]),
        (torch.div, meta(3), [R, Partial()], [R, R]),
        (torch.Tensor.mul_, meta(3), [R, Partial()], [R, R]),
        (torch.Tensor.to, torch.bfloat16, [Partial()], [R]),
        (torch.Tensor.view, (1, 3), [Partial("max")], [Partial("max")]),
    ],
)
def test_what_a_pending_value_passes_through(op, other, given, inputs):
    inferred = sw.rule_for(op, meta(3), other).forward(LINE, [[each] for each in given])
    assert inferred.inputs == [[each] for each in inputs]


def test_a_pending_gradient_passes_along_an_idle_axis():
    inferred = sw.rule_for(torch.exp, meta(4)).gradient(GRID, [[Shard(0), R]], [[R, Partial()]])
    assert inferred.inputs == [[Shard(0), R], [Shard(0), Partial()]]
    assert inferred.grads == [[Shard(0), Partial()]]


def test_a_fused_dimension_stays_split_through_chunk_view_and_cat():
    fused = [Shard(1, segments=[Segment(5), Segment(5)])]
    halves = sw.rule_for(torch.chunk, meta(3, 10), 2, dim=-1).forward(LINE, [fused])
    assert (halves.inputs, halves.outputs) == ([fused], [[Shard(1)], [Shard(1)]])
    viewed = sw.rule_for(torch.Tensor.view, meta(3, 10), 3, 2, 5).forward(LINE, [fused])
    assert (viewed.inputs, viewed.outputs) == ([fused], [[Shard(2)]])
    joined = sw.rule_for(torch.cat, [meta(3, 5), meta(3, 5)], 1).forward(LINE, halves.outputs)
    assert joined.outputs == [fused]


def test_a_vocabulary_is_not_gathered_for_cross_entropy():
    rule = sw.rule_for(F.cross_entropy, meta(4, 7), meta(4, dtype=torch.int64))
    inferred = rule.forward(LINE, [[Shard(1)], [R]])
    assert (inferred.inputs, inferred.outputs) == ([[Shard(1)], [R]], [[R]])


class _Calls(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.seen.append((op, args, kwargs or {}, result))
        return result


@pytest.mark.parametrize("name", CASES)
def test_the_three_directions_agree(name):
    operands, chance = sweep.operands_of(CASES[name]), random.Random(name)
    with _Calls() as calls:
        CASES[name].function(*operands)
    ruled = [(find_rule(op, args, kwargs), result) for op, args, kwargs, result in calls.seen]
    ruled = [(rule, result) for rule, result in ruled if rule and rule.output_shapes]
    assert ruled or name == "data-dependent"
    for rule, result in ruled:
        if result is not None:
            assert rule.output_shapes == [x.shape for x in operands_of([result], {})]
        given = [chance.choice(sweep.placements_for(shape, GRID)) for shape in rule.operand_shapes]
        forward = rule.forward(GRID, given)
        assert rule.forward(GRID, forward.inputs) == forward
        reverse = rule.reverse(GRID, forward.outputs)
        assert rule.forward(GRID, reverse.inputs).outputs == reverse.outputs == forward.outputs
        incoming = [[R if isinstance(p, Partial) else p for p in out] for out in forward.outputs]
        assert rule.gradient(GRID, forward.inputs, incoming).inputs == forward.inputs + incoming


def test_every_function_that_torch_tags_as_pointwise_has_a_rule():
    missing = []
    for name in filter(lambda name: not name.startswith("_"), dir(torch.Tensor)):
        packet = getattr(torch.ops.aten, name, None)
        overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
        if any(torch.Tag.pointwise in overload.tags for overload in overloads):
            rules = []
            for count in (1, 2, 3):
                with contextlib.suppress(sw.UsageError):
                    rules.append(sw.rule_for(getattr(torch.Tensor, name), *[meta(4)] * count))
            missing += [] if rules else [name]
    assert missing == []


def test_mistakes_are_named():
    with pytest.raises(sw.UsageError, match="det has no sharding rule"):
        sw.rule_for(torch.det, meta(2, 2))
    with pytest.raises(sw.UsageError, match=r"\[4, 2\] should be \[3, 2\]"):
        sw.rule_for(torch.matmul, meta(2, 3), meta(4, 2))
    with pytest.raises(sw.UsageError, match="has 2 tensor operand"):
        sw.rule_for(torch.add, meta(2), meta(2)).forward(LINE, [[R]])
    with pytest.raises(sw.UsageError, match="does not have the shape"):
        sw.rule_for(torch.Tensor.add_, meta(1), meta(2))
