"""The trial before a run: planted faults, fallbacks, refusals and the cache."""

import json

import pytest
import torch

from shardwise import UsageError
from shardwise.checkpoint import sources
from shardwise.model import attention, documents, experts
from shardwise.train.job import entry
from shardwise.train.options import TrainOptions
from shardwise.train.spec import OWN_CODE, FastPaths
from shardwise.train.stages import head, stage
from shardwise.train.trials import trial
from tests.model.zoo import default_config, store_tiny
from tests.models import tiny_config
from tests.train.common import column


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """With an empty cache, since it cannot see a fault that is not in the source."""

    def patch(*arguments):
        monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(*arguments)

    return patch


def tried(config, **options):
    return trial.tried_spec(config, TrainOptions(**options), 64)


def test_a_dropped_sink_gives_way_to_the_models_own_attention(shop, plant, capfd):
    source, right = store_tiny("gpt_oss", shop.new_folder()), documents.attention
    expected = column(shop.train(source, steps=2), "loss")
    assert "own attention" not in capfd.readouterr().out
    plant(documents, "attention", lambda *a, **k: right(*a, **k | {"sink": None}))
    assert column(shop.train(source, steps=2), "loss") == pytest.approx(expected, rel=1e-5)
    assert "own attention runs" in capfd.readouterr().out


def test_a_buffer_that_is_not_loaded_is_refused_before_any_step(shop, plant):
    source = store_tiny("deepseek_v3", shop.new_folder())
    plant(trial, "load_buffers", lambda *_: None)
    plant(entry, "launch", lambda *_, **__: pytest.fail("a process started"))
    with pytest.raises(UsageError, match="does not give transformers' answer for this deepseek_v3"):
        shop.train(source)


def test_cp_is_refused_for_a_model_that_would_lose_its_place_in_the_row(plant):
    config = default_config("lfm2")
    tried(config, cp=2)
    plant(stage, "run_on_whole_rows", lambda _: None)
    with pytest.raises(UsageError, match="With --cp, the trainer does not give"):
        tried(config, cp=2)
    with pytest.raises(UsageError, match="--cp splits rows around Shardwise's attention"):
        tried(default_config("bloom"), cp=2)


def test_a_leak_between_documents_turns_packing_off(plant):
    config = default_config("lfm2")
    assert tried(config).paths == FastPaths()
    plant(documents, "isolate", lambda _: None)
    spec = tried(config)
    assert spec.paths == FastPaths(packing="off") and "one document" in spec.findings.notes[0]


def test_a_window_that_is_one_too_wide_is_caught_although_the_real_one_is_long(plant):
    right = attention.CausalMask.__init__
    plant(
        attention.CausalMask,
        "__init__",
        lambda mask, window=None, chunk=None: right(mask, window and window + 1, chunk),
    )
    assert not tried(default_config("mistral")).paths.attention


def test_a_dropped_soft_cap_gives_way_to_the_models_own_head(plant):
    right = head.Logits
    plant(
        head,
        "Logits",
        lambda mesh, first, scale, cap, chunk: right(mesh, first, scale, None, chunk),
    )
    assert tried(default_config("gemma2")).paths == FastPaths(head="chunks")


def test_wrong_experts_give_way_to_the_models_own_and_rule_out_ep(plant):
    plant(
        stage,
        "experts_forward",
        lambda m, x, ids, w: experts.experts_forward(m, x, ids, w.detach()),
    )
    assert tried(tiny_config("mixtral"), lora=2).paths == FastPaths(experts=False)
    with pytest.raises(UsageError, match="--ep"):
        tried(tiny_config("mixtral"), ep=2)


def test_a_model_too_large_to_try_runs_its_own_code(shop, plant, capfd):
    expected = column(
        shop.train(shop.model("mixtral"), steps=2, pack=False, router_loss=0.0), "loss"
    )
    plant(trial, "MOST_PARAMETERS", 0)
    assert tried(tiny_config("mixtral")).paths == OWN_CODE
    out = shop.train(shop.model("mixtral"), steps=2, dp=2)
    assert column(out, "loss") == pytest.approx(expected, rel=1e-5)
    assert "There was no trial" in capfd.readouterr().out


def test_a_pipeline_cut_is_refused_with_what_else_crosses_it():
    with pytest.raises(UsageError, match="`prev_topk_indices` also passes"):
        tried(default_config("glm_moe_dsa"), pp=2)


def test_a_refusal_fetches_only_the_config(shop, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    asked = []
    monkeypatch.setattr(sources, "_download", lambda _, only: asked.append(only) or tmp_path)
    with pytest.raises(UsageError, match="not causal"):
        shop.train("someone/encoder")
    assert {name for each in asked for name in each} == {"config.json", "adapter_config.json"}


def test_the_findings_are_cached_and_a_damaged_cache_is_not_trusted(plant, tmp_path):
    calls, find = [], trial._Trial.find
    plant(trial._Trial, "find", lambda self: calls.append(1) or find(self))
    state, first = torch.get_rng_state(), tried(tiny_config("mixtral")).findings
    assert torch.equal(torch.get_rng_state(), state)
    assert tried(tiny_config("mixtral")).findings == first and len(calls) == 1
    (path,) = tmp_path.glob("cache/trials/*")
    path.write_text("{")
    assert tried(tiny_config("mixtral")).findings == first and len(calls) == 2
