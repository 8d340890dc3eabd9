"""Context parallelism, replicas and interleaved stages, on each kind of model and on resuming."""

import itertools

import pytest

from shardwise.parallel.fsdp_schedule import Unsharded
from tests.model.zoo import store_tiny
from tests.plan.real_runs import spec_of, watch_steps
from tests.pool import run
from tests.train.common import DENSE, MOE, assert_same_trajectory, assert_same_weights, name_of

OPTIONS = {"batch": 5, "eps": 1e-4}
LAYOUTS = {
    "cp": {"cp": 5},
    "replicas": {"replicas": 3},
    "vp": {"pp": 2, "vp": 2},
    "hsdp": {"dp": 4, "replicas": 2, "cp": 2, "micro_batch": 1},
    "cp and tp": {"cp": 3, "tp": 2, "sequence_parallel": True, "recompute": True},
    "all": {"replicas": 2, "cp": 2, "pp": 2, "vp": 2},
}
# Windows; sinks and experts; latent attention; linear attention; state spaces.
TYPES = ("gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next", "granitemoehybrid")


def through(shop, model, layouts, **options):
    """A step on each layout in turn."""
    out, options = shop.new_folder(), OPTIONS | options | {"steps": len(layouts)}
    for step, layout in enumerate(layouts, 1):
        shop.train(model, out, stop_at=step, **options, **layout)
    assert_same_trajectory(out, shop.baseline(model, **options))
    assert_same_weights(out, shop.baseline(model, **options))


def test_a_run_resumes_across_the_axes(shop):
    layouts = [{"cp": 3, "ep": 3}, {"replicas": 2, "pp": 2, "vp": 2}, {"replicas": 2, "cp": 2}]
    through(shop, shop.model(MOE, num_hidden_layers=4), layouts)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [0, 3])
def test_a_run_resumes_between_any_two(shop, lora):
    layouts = [LAYOUTS[name] for pair in itertools.combinations(LAYOUTS, 2) for name in pair]
    through(shop, shop.model(MOE, num_hidden_layers=4), layouts, lora=lora, lr=2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", TYPES)
def test_each_kind_of_model_on_each_layout(shop, model_type):
    model = store_tiny(model_type, shop.new_folder(), pp=2, vp=2)
    # One step on each, from the same start: after more, rounding would flip a router's ties.
    for layout in LAYOUTS.values():
        through(shop, model, [layout], eval_data=(shop.held_out,))


def test_a_hybrid_on_unpacked_rows_is_right_and_says_where_cp_saves_nothing(shop, capfd):
    model = store_tiny("lfm2", shop.new_folder())
    through(shop, model, [{"cp": 3}], pack=False, lora=2)
    assert "--cp saves no memory or time in conv" in capfd.readouterr().out


def test_rotary_frequencies_follow_the_whole_document(shop):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = shop.model("phi3", rope_parameters=rope, original_max_position_embeddings=28)
    through(shop, model, [{"cp": 2}])


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [{"cp": 8}, {"cp": 4, "tp": 2}, {"cp": 2, "tp": 4}], ids=name_of)
def test_more_ranks_than_heads_or_tokens(shop, layout):
    through(shop, shop.model(DENSE), [layout], seq_len=7)


def test_four_ranks_hold_at_most_a_third_of_the_activations():
    """What a long row adds to the peak of a short one, on the fullest rank."""

    def peak(cp, seq_len):
        spec = spec_of("llama", {"num_hidden_layers": 4}, seq_len, batch=1, cp=cp)
        return max(peak for peak, _ in run(cp, watch_steps, spec, Unsharded.GRADIENTS))

    assert peak(4, 2048) - peak(4, 8) <= (peak(1, 2048) - peak(1, 8)) / 3
