"""Muon beside torch's, on each logical matrix, and on any layout."""

import pytest
import torch

from shardwise.layout import Layout, Mesh, Replicate, Segment, Shard
from shardwise.train.optimizers import owners
from tests.train.common import (
    DEFAULTS,
    MOE,
    assert_same_trajectory,
    assert_same_weights,
    load,
    mean_loss,
    metrics,
    name_of,
    stored,
)

GPT_OSS = {"head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 5}


def logical_matrices(name, x):
    """Views, written out by hand for these three models."""
    if x.ndim == 3 and "gate_up_proj" in name:
        is_interleaved = x.shape[2] == 44  # gpt-oss, which is also [in, out]
        return [m for e in x for m in ((e[:, ::2], e[:, 1::2]) if is_interleaved else e.chunk(2))]
    if "qkv_proj" in name:
        return x.split([48, 24, 24])
    return x.chunk(2) if "gate_up_proj" in name else list(x) if x.ndim == 3 else [x]


def is_of_muon(name):
    return name.endswith(("proj", "proj.weight"))


def torchs_updates(shop, folder, records, scale=1.0):
    """Muon's update does not depend on the gradient's `scale`, but its rounding does."""
    model, decay = load(folder), DEFAULTS["weight_decay"]
    named = dict(model.named_parameters())
    views = {n: logical_matrices(n, p.detach()) for n, p in named.items() if is_of_muon(n)}
    matrices = [view for its in views.values() for view in its]
    muon = torch.optim.Muon(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw")
    groups = [
        {"params": [p], "weight_decay": decay * (p.ndim > 1 and "bias" not in name)}
        for name, p in named.items()
        if name not in views
    ]
    adamw = torch.optim.AdamW(groups, eps=1e-4)
    for record in records:
        model.zero_grad()
        mean_loss(model, shop.documents(record["step"])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for name, its in views.items():
            for view, grad in zip(its, logical_matrices(name, named[name].grad), strict=True):
                view.grad = grad * scale
        for optimizer in (muon, adamw):
            for group in optimizer.param_groups:
                group["lr"] = record["lr"]
            optimizer.step()
    return updates(model, folder)


def updates(model, folder):
    before = load(folder)
    return {n: (p - before.get_parameter(n)).detach() for n, p in model.named_parameters()}


@pytest.mark.parametrize(("family", "sizes"), [("phi3", {}), ("mixtral", {}), ("gpt_oss", GPT_OSS)])
def test_the_updates_are_torchs_but_for_its_rounding(shop, monkeypatch, family, sizes):
    folder = shop.model(family, **sizes)
    out = shop.train(folder, optimizer="muon", steps=3, router_loss=0.0, eps=1e-4)
    ours = updates(load(out / "model"), folder)
    assert stored(out, "optimizer/momentum/").keys() == set(filter(is_of_muon, ours))
    # torch is as far from itself, when only its rounding changes, as it is from us.
    theirs, again = (torchs_updates(shop, folder, metrics(out), scale) for scale in (1.0, 1.3))
    for name in filter(is_of_muon, ours):
        assert (ours[name] - theirs[name]).norm() < 1.5 * (again[name] - theirs[name]).norm(), name
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    torch.testing.assert_close(ours, torchs_updates(shop, folder, metrics(out)), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("family", "lora", "first", "second"),
    [
        (MOE, 0, {"dp": 2}, {"tp": 2, "pp": 2}),
        (MOE, 3, {"ep": 2, "tp": 2, "etp": 2}, {"ep": 3}),
        ("phi3", 0, {"dp": 2, "tp": 2}, {"replicas": 2}),
        pytest.param(MOE, 0, {"replicas": 2, "cp": 2}, {"cp": 3}, marks=pytest.mark.exhaustive),
        pytest.param("phi3", 3, {"dp": 2, "tp": 4}, {"pp": 3}, marks=pytest.mark.exhaustive),
        pytest.param(MOE, 0, {"dp": 4, "ep": 2}, {"tp": 3, "etp": 1}, marks=pytest.mark.exhaustive),
    ],
    ids=name_of,
)
def test_any_layout_and_any_resume_give_one_process(shop, family, lora, first, second):
    model, options = (
        shop.model(family),
        {"optimizer": "muon", "steps": 4, "eps": 1e-4, "lora": lora},
    )
    out = shop.train(model, stop_at=2, **options, **first)
    shop.train(model, out, **options, **second)
    assert_same_trajectory(out, shop.baseline(model, **options))
    assert_same_weights(out, shop.baseline(model, **options))


def test_every_element_has_one_owner_and_a_round_holds_little(monkeypatch):
    monkeypatch.setattr(owners, "_ROUND_ELEMENTS", 100)
    mesh, halves = Mesh(ep=2, etp=2), [Segment(4), Segment(4)]
    layouts = {
        "experts": Layout((7, 8, 5), mesh, [Shard(0), Shard(1, segments=halves)]),
        **{f"dense {n}": Layout((8, 5), mesh, [Replicate(), Shard(1)]) for n in range(9)},
    }
    holdings = [
        {name: (each.part(rank), each.is_first_copy(rank)) for name, each in layouts.items()}
        for rank in range(4)
    ]
    rounds = owners.in_rounds(units := list(owners.assign_units(holdings)))
    assert sorted(id(unit) for each in rounds for unit in each) == sorted(map(id, units))
    for rank, holding in enumerate(holdings):
        for name, (part, _) in holding.items():
            counts = torch.zeros(part.local_shape)
            for unit in (unit for unit in units if unit.name == name):
                for piece in (piece for piece in unit.pieces if piece.rank == rank):
                    counts[piece.rows] += 1
            assert (counts == 1).all()
        sizes = [
            sum(torch.Size(u.shape).numel() for u in each if u.owner == rank) for each in rounds
        ]
        assert max(sizes) <= 100 and sum(sizes) == 160
