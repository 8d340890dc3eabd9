"""Every layout gives the trajectory and the weights of one process."""

import pytest

from tests.models import FAMILY_NAMES
from tests.train.common import (
    DENSE,
    MOE,
    assert_same_trajectory,
    assert_same_weights,
    column,
    name_of,
)

# CI takes these on the family named, and the exhaustive run on both.
BOTH = [
    (MOE, {"dp": 2}),
    (MOE, {"tp": 2}),
    (DENSE, {"pp": 2}),
    (DENSE, {"dp": 2, "tp": 2, "sequence_parallel": True}),
    (DENSE, {"dp": 2, "pp": 2}),
    (MOE, {"tp": 2, "pp": 2, "sequence_parallel": True, "recompute": True}),
    (MOE, {"tp": 3, "sequence_parallel": True}),
    (MOE, {"pp": 3, "micro_batch": 4}),
    (DENSE, {"dp": 2, "tp": 4, "recompute": True}),  # There are 3 KV heads.
    (MOE, {"micro_batch": 1}),
    (MOE, {"cp": 4, "recompute": True}),  # It divides neither the rows nor the heads.
    (DENSE, {"dp": 4, "replicas": 2, "micro_batch": 1}),
    (DENSE, {"cp": 2, "tp": 2, "pp": 2, "sequence_parallel": True}),
    (DENSE, {"micro_batch": 4, "attention": "shardwise"}),
]
ONE = [
    (DENSE, {"dp": 3, "micro_batch": 1}),
    (DENSE, {"dp": 2, "tp": 2, "pp": 2, "stage_layers": ("1,2",)}),
    (MOE, {"ep": 2}),
    (MOE, {"ep": 3, "recompute": True}),
    (MOE, {"ep": 2, "dp": 4}),  # The last ranks get a row of padding.
    (MOE, {"ep": 2, "tp": 2}),
    (MOE, {"ep": 2, "pp": 2}),
    (MOE, {"ep": 4, "tp": 2, "sequence_parallel": True}),
    (MOE, {"ep": 2, "tp": 2, "etp": 2}),
    (MOE, {"tp": 2, "etp": 1}),  # Only the experts have replicas.
    (MOE, {"tp": 2, "etp": 1, "pp": 2, "sequence_parallel": True}),
    (MOE, {"ep": 2, "dp": 2, "tp": 2, "pp": 2}),
    (MOE, {"replicas": 2, "cp": 3, "ep": 3}),
]
EVERY = [*((family, layout) for family in (DENSE, MOE) for _, layout in BOTH), *ONE]
# CI leaves out those that it runs in other files, or within a larger layout.
ELSEWHERE = [{"dp": 2}, {"tp": 2}, {"pp": 2}, {"ep": 2}, {"dp": 2, "pp": 2}, {"ep": 2, "pp": 2}]
CASES = [
    *((*case, 3) for case in BOTH + ONE if case[1] not in ELSEWHERE),
    *(pytest.param(*case, 10, marks=pytest.mark.exhaustive) for case in EVERY),
]


@pytest.mark.parametrize(("family", "layout", "steps"), CASES, ids=name_of)
def test_a_run_equals_one_process(shop, family, layout, steps):
    # With the default epsilon, Adam turns rounding noise in a zero gradient into whole steps.
    options = {"steps": steps, "eps": 1e-4, "eval_data": (shop.held_out,), "eval_every": 2}
    expected = shop.baseline(shop.model(family), **options)
    out = shop.train(shop.model(family), **options, **layout)
    assert_same_trajectory(out, expected)
    assert column(out, "expert_load") == column(expected, "expert_load")
    assert_same_weights(out, expected)


def families():
    """CI takes each once, with LoRA and without in turn, but not the two that it runs most."""
    for number, family in enumerate(FAMILY_NAMES):
        marks = pytest.mark.exhaustive if family in (DENSE, MOE) else ()
        yield pytest.param(family, (3, 0)[number % 2], marks=marks)
        yield pytest.param(family, (0, 3)[number % 2], marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("family", "lora"), list(families()))
def test_every_family(shop, family, lora):
    is_moe = "moe" in family or family == "mixtral"
    layout = {"tp": 2, "pp": 2, "sequence_parallel": True} if lora else {"dp": 2, "tp": 2}
    layout |= {"ep": 2} if is_moe and not lora else {}
    options = {"steps": 3, "lora": lora, "eps": 1e-4}
    out = shop.train(shop.model(family), **options, **layout)
    expected = shop.baseline(shop.model(family), **options)
    assert_same_trajectory(out, expected)
    assert_same_weights(out, expected)


@pytest.mark.parametrize(
    "layout",
    [{"dp": 2, "tp": 4, "ep": 2, "recompute": True}, {"dp": 2, "pp": 2, "ep": 2}],
    ids=name_of,
)
def test_lora_on_the_experts_alone_with_a_stage_that_trains_nothing(shop, layout):
    model = shop.model("qwen3_moe", mlp_only_layers=[0, 1])
    options = {"steps": 3, "lora": 2, "lora_targets": ("experts",), "eps": 1e-4}
    out = shop.train(model, **options, **layout)
    assert_same_trajectory(out, shop.baseline(model, **options))
    assert_same_weights(out, shop.baseline(model, **options))


def test_documents_that_are_attended_in_blocks_with_a_rank_that_has_no_heads(shop, tmp_path):
    data = tmp_path / "long.jsonl"
    data.write_text("".join(f'{{"text": "{"abc de " * count}"}}\n' for count in (38, 41, 44)))
    model = shop.model(DENSE)
    options = {"data": (str(data),), "seq_len": 320, "batch": 2, "steps": 2, "eps": 1e-4}
    out = shop.train(model, **options, tp=4, sequence_parallel=True)
    assert_same_trajectory(out, shop.baseline(model, **options))
    assert_same_weights(out, shop.baseline(model, **options))


def test_fresh_weights_do_not_depend_on_the_layout(shop):
    config = f"{shop.model('mixtral')}/config.json"
    out = shop.train(config, steps=2, eps=1e-4, dp=2, tp=2, ep=2)
    assert_same_weights(out, shop.baseline(config, steps=2, eps=1e-4))
    assert column(shop.train(config, steps=1, seed=4), "loss")[0] != column(out, "loss")[0]


def test_length_dependent_rotary_frequencies_do_not_depend_on_the_micro_batch(shop):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = shop.model("phi3", rope_parameters=rope, original_max_position_embeddings=28)
    out = shop.train(model, steps=2, micro_batch=1)
    assert_same_trajectory(out, shop.baseline(model, steps=2))


@pytest.mark.parametrize(
    "layout",
    [
        {"micro_batch": 2},
        {"tp": 2, "sequence_parallel": True, "recompute": True, "micro_batch": 2},
        {"dp": 2, "tp": 4, "ep": 2},
        {"lora": 2},
        {"replicas": 2, "cp": 2, "ep": 2, "micro_batch": 2},
        {"lora": 2, "pp": 2, "ep": 2},
    ],
    ids=name_of,
)
def test_bf16_follows_fp32(shop, layout):
    model, lora = shop.model("mixtral"), layout.get("lora", 0)
    out = shop.train(model, steps=3, dtype="bf16", **layout)
    expected = shop.baseline(model, steps=3, lora=lora)
    assert column(out, "loss") == pytest.approx(column(expected, "loss"), rel=1e-2)
    assert column(out, "loss") != column(expected, "loss")
    assert column(out, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.1)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (MOE, {"pp": 2, "vp": 2, "dp": 2, "ep": 2, "micro_batch": 1, "recompute": True}),
        (DENSE, {"pp": 3, "vp": 2, "micro_batch": 1}),  # 7 rows make two rounds of 4.
        *(
            pytest.param(family, layout, marks=pytest.mark.exhaustive)
            for family in (DENSE, MOE)
            for layout in (
                {"pp": 2, "vp": 3, "stage_layers": ("1,1,1,2,1,1",)},
                {"pp": 2, "vp": 2, "cp": 2, "tp": 2, "sequence_parallel": True},
                {"pp": 2, "vp": 2, "dp": 4, "replicas": 2},
                {"pp": 2, "vp": 2, "replicas": 3, "micro_batch": 1},
            )
        ),
    ],
    ids=name_of,
)
def test_interleaved_stages(shop, family, layout):
    model = shop.model(family, num_hidden_layers=7)
    options = {"steps": 3, "batch": 7, "eps": 1e-4, "eval_data": (shop.held_out,), "eval_every": 2}
    out, expected = shop.train(model, **options, **layout), shop.baseline(model, **options)
    assert_same_trajectory(out, expected)
    assert column(out, "expert_load") == column(expected, "expert_load")
    assert_same_weights(out, expected)
