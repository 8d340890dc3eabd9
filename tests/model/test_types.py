"""Model types on each layout, against transformers. `make models` takes them all."""

import random

import pytest

from tests.model.zoo import LAYOUTS, TYPES, examine

# Each stands for something that the trainer must get right.
HARD = {
    "gpt_oss": "sinks, and experts that are transposed, interleaved and biased",
    "granitemoehybrid": "state-space layers, a document at a time",
    "ergo": "a norm for each expert, and a head that is not linear",
}


@pytest.mark.parametrize("model_type", HARD)
def test_a_hard_type_trains_on_every_layout_and_packs(model_type):
    row = examine(model_type)
    assert row.packs and set(row.results.values()) == {"yes"}, row
    assert row.split_share > 0.5 or model_type == "ergo"


@pytest.mark.parametrize("model_type", random.Random(0).sample(TYPES, 2))
def test_a_sample_of_types_is_right_or_refused(model_type):
    row = examine(model_type, {name: LAYOUTS[name] for name in ("tp", "pp")})
    assert row.refusal or row.results["tp"] == "yes", row
    assert not any(result.startswith("WRONG") for result in row.results.values()), row
