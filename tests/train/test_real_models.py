"""Released weights of types that no table of ours describes."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.data import DataOptions, prepare, rows_for_step
from tests.train.common import DEFAULTS, column, documents_of, mean_loss


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "layout"), [("EleutherAI/pythia-70m", {"tp": 2}), ("distilbert/distilgpt2", {"pp": 2})]
)
def test_it_starts_at_transformers_loss_and_learns(shop, tmp_path, name, layout):
    text = tmp_path / "rhyme.txt"
    text.write_text(
        "".join(f"Stone {n} rolls down, and stone {n + 1} follows.\n" for n in range(99))
    )
    out = shop.train(name, data=(str(text),), text_unit="line", steps=12, lr=1e-4, **layout)
    options = DataOptions(seq_len=DEFAULTS["seq_len"], text_unit="line")
    data = prepare(text, AutoTokenizer.from_pretrained(name), options)
    rows = rows_for_step(len(data), seed=DEFAULTS["seed"], step=1, batch=DEFAULTS["batch"])
    with torch.no_grad():
        before, after = (
            mean_loss(model, documents_of(data.batch(rows))).item()
            for place in (name, out / "model")
            for model in [
                AutoModelForCausalLM.from_pretrained(
                    place, dtype=torch.float32, attn_implementation="eager"
                )
            ]
        )
    print(name, before, after, column(out, "loss"))
    assert column(out, "loss")[0] == pytest.approx(before, abs=1e-4)
    assert after < before / 2
