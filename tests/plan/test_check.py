import dataclasses
import json

import pytest
from typer.testing import CliRunner

from shardwise import Shard, UsageError
from shardwise.cli.main import app
from shardwise.families import FAMILIES, Experts
from shardwise.plan.shrink import shrink
from shardwise.train.job.source import make_config
from shardwise.train.options import TrainOptions
from shardwise.train.spec import TrainSpec
from tests.models import FAMILY_NAMES, tiny_config
from tests.plan.large_models import LARGE_MODELS, write_config


class GateApartFromUp(Experts):
    """The classic mistake: the fused matrix is cut in the middle, so one rank gets every gate."""

    def width_table(self, sizes):
        return {self.gate_up: Shard(1), self.down: Shard(2)}


def check(model, flags):
    return CliRunner().invoke(
        app, ["check", "--model", model, *flags.split()], catch_exceptions=False
    )


def shrunken(values, **options):
    return shrink(TrainSpec.of(make_config(values, "test"), TrainOptions(**options), 4096))


def test_a_sound_layout_passes(tmp_path):
    result = check(write_config(tmp_path, "Mixtral-8x7B"), "--tp 2 --pp 2 --dtype bf16")
    assert result.exit_code == 0, result.output
    assert "32 heads (8 KV), 8 experts (top 2)" in result.output
    assert "the worst of 39 gradients" in result.output


def test_a_planted_wrong_layout_is_caught(tmp_path, monkeypatch):
    wrong = dataclasses.replace(FAMILIES["mixtral"], experts=GateApartFromUp())
    monkeypatch.setitem(FAMILIES, "mixtral", wrong)
    result = check(write_config(tmp_path, "Mixtral-8x7B"), "--tp 2")
    assert result.exit_code == 1
    assert "FAILED" in result.output and "mlp.experts" in result.output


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


def test_a_factor_for_each_frequency_shrinks_with_the_head():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    config = tiny_config("phi3", hidden_size=96, rope_parameters=rope | {"rope_theta": 1e4})
    assert shrunken(config.to_dict()).config.rope_parameters["long_factor"] == [2.0] * 4


def test_too_many_processes_are_refused():
    with pytest.raises(UsageError, match="takes 256 processes"):
        shrunken(tiny_config("llama", num_hidden_layers=16).to_dict(), dp=8, tp=8, pp=16)
