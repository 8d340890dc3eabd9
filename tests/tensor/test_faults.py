"""Faults that users have met in other sharding systems. Each function runs on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

import shardwise as sw
from shardwise import Partial, Replicate, Segment, Shard
from tests.pool import run

PAIR = sw.Mesh(tp=2)
CHECKS = []


def on(ranks):
    def register(check):
        CHECKS.append(pytest.param(ranks, check, id=check.__name__))
        return check

    return register


def pending(*terms, op="sum"):
    return sw.from_local(torch.tensor(terms[dist.get_rank()]).float(), PAIR, [Partial(op)])


def split(values, dim=0, grad=False):
    return sw.shard_tensor(torch.tensor(values).float().requires_grad_(grad), PAIR, [Shard(dim)])


def copied(values):
    return sw.shard_tensor(torch.tensor(values).float().requires_grad_(), PAIR, [Replicate()])


@on(2)
def pending_values_are_reduced_when_they_must_be():
    assert (pending(1, 2) + 10).item() == 13
    assert pending([3, 0], [0, 3]).max().item() == 3
    assert pending(1, 2).clamp_(max=2).item() == 2
    assert (pending(1, 2) * pending(3, 4)).item() == 21
    assert (-pending(1, 2, op="max")).item() == -2


@on(2)
def only_the_largest_term_of_a_pending_max_gets_gradient():
    local = torch.tensor([[1.0, 5, 3], [2.0, 4, 3]][dist.get_rank()], requires_grad=True)
    sw.from_local(local, PAIR, [Partial("max")]).sum().backward()
    assert local.grad.tolist() == [[0, 1, 0.5], [1, 0, 0.5]][dist.get_rank()]


@on(2)
def a_mean_counts_every_element_once():
    assert split([1, 2, 6]).mean().item() == 3
    assert split([5]).mean().item() == 5


@on(2)
def python_sees_the_whole():
    x = split([1, 2])
    assert (x.sum().item(), float(x.sum()), int(x[1]), f"{x.sum():.1f}") == (3, 3, 2, "3.0")
    assert x.tolist() == x.numpy().tolist() == [each.item() for each in x] == [1, 2]
    assert (x.shape, x.size(0), x.numel(), len(x), x.nbytes) == ((2,), 2, 2, 2, 8)
    assert 2 in x
    assert not (x == 1).all()
    assert torch.arange(9)[: x.long().sum()].tolist() == [0, 1, 2]
    assert split([7, 8, 9, 10])[: x.long().sum()].view(x.long().sum(), 1).tolist() == [
        [7],
        [8],
        [9],
    ]


@on(2)
def views_and_their_base_see_each_others_writes():
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            x = split([1, 1, 1, 1])
            x[:1].zero_()
            assert x.tolist() == [0, 1, 1, 1]
            x[3] = 5
            assert x.tolist() == [0, 1, 1, 5]
            tail, last = x[1:], x[1:][1:].view(2, 1)[1]
            x.mul_(2)
            assert (last.tolist(), tail.tolist()) == ([10], [2, 2, 10])
            last.data.add_(1)
            assert (x.tolist(), tail.tolist()) == ([0, 2, 2, 11], [2, 2, 11])
            total = pending([1, 2], [3, 4])
            first = total[0]
            assert total.sqrt()[0].item() == 2
            first.add_(5)
            assert (total.sqrt()[0].item(), first.item()) == (3, 9)


@on(2)
def what_one_device_would_copy_is_a_copy():
    x = split([[1, 2, 3], [4, 5, 6]])
    x.T.reshape(-1).zero_()
    x.T.contiguous().zero_()
    x[[0]].zero_()
    assert x.tolist() == [[1, 2, 3], [4, 5, 6]]


@on(2)
def writes_by_ops_with_no_rule_arrive():
    x, out = split([[1, 2], [3, 4]]), torch.empty(0)
    with pytest.warns(UserWarning, match="diagonal has no sharding rule"):
        x.diagonal().zero_()
    torch.add(x, 1, out=x)
    torch.mul(x, 2, out=out)
    assert out.tolist() == [[2, 6], [8, 2]]
    with pytest.raises(sw.UsageError, match="in place"):
        x.unsqueeze_(0)


@on(2)
def writes_that_torch_does_not_count_arrive():
    def written(make):
        weight, mean, variance = make([1, 2, 3], grad=True), make([0, 0, 0]), make([1, 1, 1])
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(weight.square().sum()).backward()
        scaler.step(torch.optim.SGD([weight], lr=0.25))
        torch.optim.AdamW([weight], lr=0.25, fused=True).step()
        F.batch_norm(torch.arange(6.0).view(2, 3), mean, variance, training=True)
        return weight.detach(), mean, variance

    total = pending(1, 2)
    with pytest.warns(UserWarning, match="no sharding rule"):
        got = written(split)
    with pytest.warns(UserWarning, match="no sharding rule"):
        dist.all_reduce(total)
    assert total.item() == 6
    expected = written(lambda values, grad=False: torch.tensor(values).float().requires_grad_(grad))
    torch.testing.assert_close(got, expected)


@on(2)
def a_moved_copy_does_not_outlive_a_write():
    x, ones = copied([1, 2]).detach(), split([1, 1])
    assert (x * ones).tolist() == [1, 2]
    dist.all_reduce(x)
    assert (x * ones).tolist() == [2, 4]
    with torch.inference_mode():
        x = split([1, 2])
        assert x.cumsum(0).tolist() == [1, 3]
        x.local().mul_(2)
        assert x.cumsum(0).tolist() == [2, 6]


@on(2)
def less_obvious_views_are_views():
    x = split([[1, 2], [3, 4]])
    torch.einsum("ii->i", x).zero_()
    torch.broadcast_tensors(split([[1, 1]], dim=1), x)[1].mul_(2)
    assert x.tolist() == [[0, 4], [6, 0]]
    corner = x[0, 1]
    x.add_(1)
    assert "base has changed" in repr(corner)
    assert (corner.item(), repr(corner)) == (5, "tensor(5.)")


@on(2)
def python_types_are_dtypes():
    assert pending(0.5, 0.5).to(int).item() == 1
    assert pending(1, -1).to(bool).item() is False


@on(2)
def no_byte_label_is_taken_for_the_ignored_one():
    logits, labels = torch.randn(2, 200), torch.tensor([156, 3], dtype=torch.uint8)
    got = F.cross_entropy(sw.shard_tensor(logits, PAIR, [Shard(1)]), labels)
    torch.testing.assert_close(got, F.cross_entropy(logits, labels))


@on(4)
def no_shard_repeats_what_another_drew_earlier():
    x = sw.shard_tensor(torch.ones(4, 16), sw.Mesh(tp=4), [Shard(0)])
    draws = torch.cat([torch.rand_like(x).full() for _ in range(4)])
    assert len(draws.unique(dim=0)) == 16


@on(4)
def padding_does_not_leak():
    for full in (torch.arange(10).view(5, 2), torch.arange(5) % 2 == 0):
        assert torch.equal(sw.shard_tensor(full, sw.Mesh(tp=4), [Shard(0)]).full(), full)


@on(4)
def two_axes_on_one_dimension_keep_its_order():
    x = sw.shard_tensor(torch.arange(4), sw.Mesh(a=2, b=2), [Shard(0), Shard(0)])
    assert (x.local().item(), x.full().tolist()) == (dist.get_rank(), [0, 1, 2, 3])


@on(2)
def shards_draw_differently_and_replicas_alike():
    def of_each_rank(x):
        return sw.from_local(x.local().detach()[None], PAIR, [Shard(0)]).full()

    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        for draw in (F.dropout, torch.rand_like, lambda x: x.detach().clone().normal_()):
            first, second = of_each_rank(draw(split([1] * 64)))
            assert not torch.equal(first, second)
            assert not torch.equal(first, of_each_rank(draw(split([1] * 64)))[0])
            assert torch.equal(*of_each_rank(draw(copied([1] * 64))))
        assert torch.equal(*of_each_rank(torch.multinomial(split([1] * 64), 8)))
    torch.manual_seed(3)
    expected = F.dropout(torch.ones(64))
    torch.manual_seed(3)
    assert torch.equal(F.dropout(copied([1] * 64)).full(), expected)


@on(2)
def a_row_parallel_bias_counts_once():
    bias = copied([1])
    out = F.linear(split([1, 1]), split([[1, 1]], dim=1), bias)
    out.backward()
    assert (out.item(), bias.grad.item()) == (3, 1)


@on(2)
def a_broadcast_dimension_is_not_split():
    x = copied([[1]])
    (x + split([[1, 2]], dim=1)).sum().backward()
    assert x.grad.item() == 2


@on(2)
def accumulation_reduces_each_gradient_once():
    w, x = copied(1), split([1, 2])
    for expected in (3, 6):
        (w * x).sum().backward()
        assert w.grad.item() == expected


@on(2)
def a_fused_weight_and_its_bias_split_alike():
    fused, x = [Shard(0, segments=[Segment(3), Segment(3)])], torch.randn(2, 4)
    weight, bias = torch.randn(6, 4), torch.randn(6)
    for placements in (fused, [Replicate()]):
        parts = sw.shard_tensor(weight, PAIR, fused), sw.shard_tensor(bias, PAIR, placements)
        with sw.record_collectives() as log:
            out = torch.mul(*F.linear(x, *parts).chunk(2, -1))
        assert (log, out.placements) == ([], [Shard(1)])
        torch.testing.assert_close(out.full(), torch.mul(*F.linear(x, weight, bias).chunk(2, -1)))


@on(2)
def the_router_gets_the_gradient_of_every_expert():
    # With these weights relu(1) * 1 = 1, so the experts' outputs are their `down`.
    gate_up, down, routing = split([[[1], [1]]] * 2), split([[[1]], [[10]]]), copied([[1, 1]])
    ids = torch.tensor([[0, 1]])
    sw.experts(torch.ones(1, 1), ids, routing, gate_up, down, activation="relu").backward()
    assert routing.grad.tolist() == [[1, 10]]


@on(2)
def an_index_that_no_rank_holds_is_an_error():
    for bad in (3, -1):
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([bad]), split([[1], [2], [3]]))
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            F.cross_entropy(split([[1, 2, 3]], dim=1), torch.tensor([bad]))


@on(2)
def cross_entropy_sends_a_few_numbers_per_token():
    full, labels = torch.randn(4, 1001) * 100, torch.tensor([1, 1000, -100, 7])
    full[:, 0] = -torch.inf
    logits = sw.shard_tensor(full.requires_grad_(), PAIR, [Shard(1)])
    with sw.record_collectives() as log:
        loss = F.cross_entropy(logits, labels)
        loss.backward()
    assert sum(each.bytes for each in log) <= 4 * 4 * 4
    expected = F.cross_entropy(full, labels)
    torch.testing.assert_close(
        (loss, logits.grad), (expected, *torch.autograd.grad(expected, full))
    )


@pytest.mark.parametrize(("ranks", "check"), sorted(CHECKS, key=lambda each: each.values[0]))
def test_fault(ranks, check):
    run(ranks, check)
