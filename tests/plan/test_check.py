import functools
import json
from unittest import mock

import pytest
from typer.testing import CliRunner

from shardwise import Shard, UsageError
from shardwise.cli.main import app
from shardwise.model import documents
from shardwise.model.configs import make_config
from shardwise.parallel import expert_parallel
from shardwise.plan import check as rehearsal
from shardwise.plan.check import take_step
from shardwise.plan.shrink import shrink
from shardwise.train.options import TrainOptions
from shardwise.train.trials.trial import tried_spec
from tests.models import FAMILY_NAMES, tiny_config
from tests.plan.large_models import LARGE_MODELS, write_config


def gate_apart_from_up(spec, folder):
    """The classic mistake: the fused matrix is cut in the middle, so one rank gets every gate."""
    widths = {"gate_up_proj": Shard(1), "down_proj": Shard(2)}
    with mock.patch.object(expert_parallel, "width_placements", lambda _: widths):
        return take_step(spec, folder)


def wrong_on_every_layout(spec, folder):
    def short_sighted(*operands, real=documents.attention, **options):
        return real(*operands, **options | {"window": 3})

    with mock.patch.object(documents, "attention", short_sighted):
        return take_step(spec, folder)


def each_step(step, folder, specs):
    return [step(spec, folder) for spec in specs]


def check(model, flags):
    return CliRunner().invoke(
        app, ["check", "--model", model, *flags.split()], catch_exceptions=False
    )


def shrunken(values, **options):
    return shrink(tried_spec(make_config(values, "test"), TrainOptions(**options), 4096))


def test_a_sound_layout_passes(tmp_path):
    result = check(write_config(tmp_path, "Mixtral-8x7B"), "--tp 2 --pp 2 --dtype bf16")
    assert result.exit_code == 0, result.output
    assert "32 heads (8 KV), 8 experts (top 2)" in result.output
    assert "the worst of 39 gradients" in result.output


@pytest.mark.exhaustive
def test_a_layout_of_context_replicas_and_interleaved_stages_passes(tmp_path):
    result = check(write_config(tmp_path, "Mixtral-8x7B"), "--replicas 2 --cp 2 --pp 2 --vp 2")
    assert result.exit_code == 0, result.output
    assert "Rehearsing dp=2 replicas=2 cp=2 pp=2 vp=2" in result.output


def test_a_planted_wrong_layout_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(rehearsal, "_each_step", functools.partial(each_step, gate_apart_from_up))
    result = check(write_config(tmp_path, "Mixtral-8x7B"), "--tp 2")
    assert result.exit_code == 1
    assert "FAILED" in result.output and "mlp.experts" in result.output


def test_a_fault_that_one_process_shares_is_caught_by_transformers(monkeypatch):
    monkeypatch.setattr(
        rehearsal, "_each_step", functools.partial(each_step, wrong_on_every_layout)
    )
    verdicts = rehearsal.rehearse(shrunken(tiny_config("mixtral").to_dict(), dp=2))
    assert verdicts["transformers"].wrong and not verdicts["one process"].wrong


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_every_family_passes(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(family).to_dict()))
    result = check(str(tmp_path), "--tp 2 --pp 2 --sequence-parallel --lora 8 --batch 5")
    assert result.exit_code == 0, result.output


def test_shrinking_keeps_what_decides_the_split():
    values = LARGE_MODELS["Qwen3-30B-A3B"] | {"vocab_size": 151_937, "mlp_only_layers": [40]}
    small = shrunken(values, dp=64, tp=3, pp=2, ep=3, batch=1024)
    sizes = small.sizes
    assert (sizes.heads, sizes.kv_heads, sizes.experts, sizes.top_k) == (32, 4, 128, 8)
    assert sizes.vocabulary % 3 == 151_937 % 3
    assert small.routed_layers == (0, 1, 2, 3) and sizes.layers == 5
    assert str(small.dims) == "dp=2 tp=3 pp=2 ep=3"
    assert sum(p.numel() for p in small.meta_model().parameters()) < 10**7


def test_shrinking_keeps_context_shards_interleaving_and_two_replicas():
    layout = {"dp": 64, "replicas": 8, "cp": 3, "pp": 2, "vp": 2, "batch": 64}
    small = shrunken(LARGE_MODELS["Llama-3-8B"], **layout)
    assert str(small.dims) == "dp=4 replicas=2 cp=3 pp=2 vp=2"
    assert small.seq_len % 3 == 4096 % 3 and small.sizes.layers == 8
    assert str(rehearsal._on_one_process(small).dims) == "one process"


def test_a_factor_for_each_frequency_shrinks_with_the_head():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    config = tiny_config("phi3", hidden_size=96, rope_parameters=rope | {"rope_theta": 1e4})
    assert shrunken(config.to_dict()).config.rope_parameters["long_factor"] == [2.0] * 4


def test_too_many_processes_are_refused():
    with pytest.raises(UsageError, match="takes 256 processes"):
        shrunken(tiny_config("llama", num_hidden_layers=16).to_dict(), dp=8, tp=8, pp=16)
