"""The sharded tensor among the rest of PyTorch, and rules of the user's own."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.pool import run

MESH = sw.Mesh(tp=2)


def pair(*shape, placement):
    full = torch.randn(shape, requires_grad=True)
    return full, sw.shard_tensor(full, MESH, [placement])


def autograd_entry_points():
    full, x = pair(3, 2, placement=Shard(0))
    seed, seen = torch.randn(3, 2), []
    y = x * 2
    y.retain_grad()
    y.register_hook(lambda grad: seen.append(grad.sum().item()) or grad + full.detach())
    y.backward(seed)
    assert x.is_leaf
    assert x.grad.placements == [Shard(0)]
    assert_close((x.grad, y.grad, seen), (2 * (seed + full), seed + full, [seed.sum().item()]))
    x.grad = seed
    torch.autograd.backward([(x * x).sum()], inputs=[x])
    assert_close(x.grad, seed + 2 * full)
    _, unused = pair(3, placement=Shard(0))
    grads = torch.autograd.grad(x.sum(), [x, unused], materialize_grads=True)
    assert_close(grads, (torch.ones(3, 2), torch.zeros(3)))
    with pytest.raises(RuntimeError, match="scalar outputs"):
        pair(2, placement=Shard(0))[1].backward()


def backward_takes_its_inputs_in_any_form():
    for form in (lambda y: y, lambda y: iter([y])):
        full, x = pair(3, placement=Shard(0))
        y = x * 2
        y.square().sum().backward(inputs=form(y))
        assert_close((x.grad, y.grad), (None, 4 * full))


def gradients_can_be_replaced_and_hooked():
    full, x = pair(3, placement=Replicate())
    y = sw.reshard(x, [Shard(0)])  # whose node is a Python function
    y.register_hook(lambda grad: grad * full.detach())
    y.sum().backward()
    x.grad.data = x.grad.data.double() * 2
    assert_close(x.grad, 2 * full.double())


def second_order_gradients_pass_through_pending_values():
    def second_order(x, seed, reduce):
        pending = reduce(x)
        firsts = torch.autograd.grad(
            [pending, pending.sin().sum()], [x, pending], [seed, None], create_graph=True
        )
        return torch.autograd.grad(sum(each.cos().sum() for each in firsts), [x, seed])

    (full, x), seed = pair(3, 8, placement=Shard(0)), torch.randn(8, requires_grad=True)
    for reduce in (lambda x: x.sum(0), lambda x: x.amax(0)):
        assert_close(second_order(x, seed, reduce), second_order(full, seed, reduce))
    with forward_ad.dual_level(), pytest.raises(sw.UsageError, match="forward-mode"):
        forward_ad.make_dual(torch.ones(3), torch.ones(3)) @ x


def local_gradients_may_be_terms():
    _, x = pair(3, placement=Shard(0))
    with sw.record_collectives() as log:
        whole = x.local([Replicate()], grad_placements=[Partial()])
        (whole * (dist.get_rank() + 1)).sum().backward()
    assert [each.kind for each in log] == ["all_gather", "reduce_scatter"]
    assert x.grad.tolist() == [3, 3, 3]


def marked_parameters_train_with_torchs_optimizer():
    model = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 3))
    marked = copy.deepcopy(model)
    for layer, dim in ((marked[0], 0), (marked[2], 1)):
        layer.weight = nn.Parameter(sw.shard_tensor(layer.weight.detach(), MESH, [Shard(dim)]))
    marked, x = copy.deepcopy(marked), torch.randn(3, 4)
    batch = sw.shard_tensor(x, MESH, [Shard(0)])
    assert marked[0](batch).placements == [Shard(1)]  # the weight stays put
    for each, inputs in ((model, x), (marked, batch)):
        optimizer = torch.optim.AdamW(each.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            each(inputs).square().mean().backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            optimizer.step()
    assert_close(list(marked.parameters()), [p.data for p in model.parameters()])


def zeroing_a_gradient_that_has_a_graph():
    _, x = pair(5, 4, placement=Shard(0))
    with warnings.catch_warnings(action="ignore"):  # of the reference cycle
        x.pow(3).sum().backward(create_graph=True)
    torch.optim.SGD([x]).zero_grad(set_to_none=False)
    assert x.grad.grad_fn is None and not x.grad.full().any()


def recomputation_repeats_the_forward_pass():
    full, x = pair(5, 4, placement=Shard(0))
    frozen = sw.shard_tensor(torch.randn(5, 4), MESH, [Shard(0)])

    def block(x):
        return nn.functional.dropout(x * frozen).topk(2).values.softmax(0)

    results = []
    for reentrant in (None, False, True):
        torch.manual_seed(dist.get_rank())
        out = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        (out * full.detach()[:, :2]).sum().backward()
        results.append(x.grad.full())
        x.grad = None
    assert results[0].count_nonzero()
    assert_close(results[1:], [results[0]] * 2)


def dispatch_modes_see_local_parts():
    (full, x), (_, w) = pair(4, 3, placement=Shard(0)), pair(3, 5, placement=Replicate())
    with FlopCounterMode(display=False) as counter:
        (x.exp() @ w).sin().sum().backward()
    assert counter.get_total_flops() == 3 * (2 * 2 * 3 * 5)
    assert_close(x.grad, *torch.autograd.grad((full.exp() @ w.full()).sin().sum(), full))


def printing_and_saving():
    full, x = pair(3, placement=Shard(0))
    whole = sw.reshard(x, [Replicate()]).detach()
    if dist.get_rank() == 0:  # would hang if anything were sent
        assert "shape=[3], mesh=Mesh(tp=2), placements=[Shard(0)]" in f"{x}"
        assert repr(whole) == repr(full.detach())
        assert_close(pickle.loads(pickle.dumps(whole)), full)
    with pytest.raises(sw.UsageError, match=r"\.full\(\)"):
        pickle.dumps(x)
    with pytest.raises(sw.UsageError, match=r"\.full\(\)"):
        safetensors.torch.save({"x": x.detach()})
    assert_close(safetensors.torch.load(safetensors.torch.save({"x": whole})), {"x": full})


def nothing_outlives_its_tensor():
    gc.disable()
    try:
        _, leaf = pair(4, placement=Replicate())
        hidden = leaf * 2
        (leaf * hidden * pair(4, placement=Shard(0))[1]).sum().backward()
        (leaf * pair(4, placement=Shard(0))[1]).sum().backward()
        references = [weakref.ref(leaf), weakref.ref(hidden)]
        del leaf, hidden
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def from_local_finds_uneven_shapes_and_refuses_wrong_ones():
    rank = dist.get_rank()
    assert sw.from_local(torch.ones(3, 2 - rank), MESH, [Shard(-1)]).shape == (3, 3)
    with pytest.raises(sw.UsageError, match="first ranks take"):
        sw.from_local(torch.ones(1 + rank), MESH, [Shard(0)])
    with pytest.raises(sw.UsageError, match="first ranks take"):
        sw.from_local(torch.ones(1), MESH, [Shard(0)], shape=[4])
    with pytest.raises(sw.UsageError, match="needs 3 processes"):
        sw.shard_tensor(torch.ones(3), sw.Mesh(tp=3), [Shard(0)])
    with pytest.raises(sw.UsageError, match="share a mesh"):
        pair(2, placement=Shard(0))[1] + sw.shard_tensor(torch.ones(2), sw.Mesh(dp=2), [Shard(0)])


def an_op_with_no_rule_warns_once_or_raises():
    full, x = pair(3, 3, placement=Shard(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = torch.trace(x) + torch.trace(x * 2)
    (warning,) = caught
    assert "trace has no sharding rule" in str(warning.message)
    assert warning.filename == __file__
    result.backward()
    assert_close((result, x.grad), (3 * full.trace(), 3 * torch.eye(3)))
    with sw.strict(), pytest.raises(sw.UsageError, match="trace has no sharding rule"):
        torch.trace(x)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


@sw.declare_rule("... i, o i -> ... o", reduce={"i": "sum"}, linear=[[0], [1]])
def project(x, weight):
    return _Project.apply(x, weight)


@sw.declare_rule("r c -> r, 1 c", reduce={"c": "max"})
def peaks(x):
    return x.amax(1), x.amax(0, keepdim=True)


def a_declared_rule_gives_values_and_gradients():
    for of_x, of_weight, of_result in [
        (Shard(1), Replicate(), Shard(1)),
        (Replicate(), Shard(0), Shard(2)),
        (Shard(2), Shard(1), Partial()),
        (Partial(), Replicate(), Partial()),
    ]:
        (full, x), (whole, weight) = pair(2, 3, 5, placement=of_x), pair(3, 5, placement=of_weight)
        with sw.strict():
            result = project(weight=weight, x=x)
        assert result.placements == [of_result]
        grads = torch.autograd.grad(result.sin().sum(), [x, weight])
        assert_close(grads, torch.autograd.grad((full @ whole.T).sin().sum(), [full, whole]))
    full, x = pair(3, 5, placement=Shard(1))
    assert [each.placements for each in peaks(x)] == [[Partial("max")], [Shard(1)]]
    assert_close(*(torch.autograd.grad(peaks(each)[0].sum(), each) for each in (x, full)))


def a_declared_function_may_write_to_an_operand_that_had_to_move():
    total, x = torch.ones(3), sw.shard_tensor(torch.arange(3.0), MESH, [Shard(0)])
    accumulate = sw.declare_rule("i, i -> i")(lambda total, x: total.add_(x))
    accumulate(total, x).mul_(2)
    assert total.tolist() == [2, 4, 6]


def a_declared_function_cannot_pass_off_a_part_as_the_whole():
    (_, x), scale = pair(3, 2, placement=Shard(0)), torch.ones(2, requires_grad=True)
    with pytest.raises(sw.UsageError, match="not among its arguments"):
        sw.declare_rule("i j -> i j")(lambda x: x * scale)(x)
    with pytest.raises(sw.UsageError, match="returned 0 tensors"):
        sw.declare_rule("i j ->", reduce={"i": "sum"})(lambda x: x.sum().item())(x)


def a_custom_function_with_no_rule_is_refused_in_backward():
    out = _Project.apply(pair(2, 2, placement=Shard(0))[1], torch.randn(2, 2))
    with pytest.raises(sw.UsageError, match="declare_rule"):
        out.sum().backward()


def a_rule_for_one_of_torchs_functions():
    full, x = pair(3, 2, 2, placement=Shard(0))
    with pytest.warns(UserWarning, match="no sharding rule"):
        torch.linalg.det(x)
    sw.declare_rule("... n n -> ...")(torch.linalg.det)
    assert torch.linalg.det(x).placements == [Shard(0)]
    assert_close(torch.linalg.det(x), torch.linalg.det(full))
    with pytest.raises(sw.UsageError, match="by its sharding rule"):
        sw.declare_rule("a b c -> a b c")(lambda x: x[:, 0])(x)


@pytest.mark.parametrize(
    "check",
    [
        autograd_entry_points,
        backward_takes_its_inputs_in_any_form,
        gradients_can_be_replaced_and_hooked,
        second_order_gradients_pass_through_pending_values,
        a_declared_function_cannot_pass_off_a_part_as_the_whole,
        local_gradients_may_be_terms,
        marked_parameters_train_with_torchs_optimizer,
        zeroing_a_gradient_that_has_a_graph,
        recomputation_repeats_the_forward_pass,
        dispatch_modes_see_local_parts,
        printing_and_saving,
        nothing_outlives_its_tensor,
        from_local_finds_uneven_shapes_and_refuses_wrong_ones,
        an_op_with_no_rule_warns_once_or_raises,
        a_declared_rule_gives_values_and_gradients,
        a_declared_function_may_write_to_an_operand_that_had_to_move,
        a_custom_function_with_no_rule_is_refused_in_backward,
        a_rule_for_one_of_torchs_functions,
    ],
)
def test_on_two_ranks(check):
    run(2, check)


@pytest.mark.parametrize(
    ("signature", "options", "message"),
    [
        ("a b", {}, "one term for each"),
        ("ab -> ab", {}, "does not fit"),
        ("a b -> a c", {}, "no argument has 'c'"),
        ("a b -> a", {"reduce": {"k": "sum"}}, "no dimension named 'k'"),
        ("a b -> a", {"reduce": {"b": "mean"}}, "'mean' is not one of"),
        ("a b -> a b", {"linear": [[1]]}, "must number tensor arguments"),
    ],
)
def test_a_wrong_declaration_is_explained(signature, options, message):
    with pytest.raises(sw.UsageError, match=message):
        sw.rule_for(sw.declare_rule(signature, **options)(lambda x: x), torch.empty(2, 3))
