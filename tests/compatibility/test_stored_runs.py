"""What a release stored resumes to the numbers that it went on to."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardwise import UsageError
from shardwise.train.job.metrics import read_metrics
from tests.compatibility.runs import OPTIONS, RUNS, first_weights
from tests.models import FAMILY_NAMES
from tests.train.common import Workshop, metrics

STORED = Path(__file__).with_name("runs_v1")


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_its_stored_metrics_and_export(tmp_path, name):
    (source, options), out = RUNS[name], shutil.copytree(STORED / name, tmp_path / "run")
    alone = {key: value for key, value in options.items() if key not in ("tp", "ep", "pp")}
    data = (str(STORED / "train.jsonl"),)
    Workshop(tmp_path).train(str(STORED / source), out, data=data, **OPTIONS, **alone)
    expected = read_metrics(STORED / f"{name}.metrics.jsonl")
    for ours, theirs in zip(metrics(out), expected, strict=True):
        assert ours.keys() == theirs.keys()
        assert ours.get("expert_load") == theirs.get("expert_load")
        for key in ("step", "tokens", "lr", "loss", "aux_loss", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-5), key
    exported = load_file(out / "model/model.safetensors")
    torch.testing.assert_close(
        exported, load_file(STORED / f"{name}.export.safetensors"), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_seed_gives_the_weights_and_factors_that_it_gave(tmp_path, family):
    expected = json.loads((STORED / "first_weights.json").read_text())[family]
    assert first_weights(Workshop(tmp_path), family, lora=2) == expected


@pytest.mark.parametrize(
    "change",
    [{"optimizer": "muon"}, {"freeze": "head"}, {"objective": lambda logprobs, _: logprobs.sum()}],
    ids=lambda change: next(iter(change)),
)
def test_an_option_that_a_stored_run_did_not_know_cannot_change_it_unseen(tmp_path, change):
    out, data = shutil.copytree(STORED / "full", tmp_path / "run"), STORED / "train.jsonl"
    with pytest.raises(UsageError, match=next(iter(change))):
        Workshop(tmp_path).train(STORED / "mixtral", out, data=data, **OPTIONS, **change)
