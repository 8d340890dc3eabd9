"""DPO on a real model, judged by transformers on pairs that it never saw."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import shardwise as sw
from tests.manual import ROOT
from tests.train.common import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def scores(folder, rows):
    """[pairs, 2]: each side's summed log-probability."""
    model, tokenizer, sums = load(folder), AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        ids_of = lambda chat, **how: tokenizer.apply_chat_template(chat, return_dict=False, **how)  # noqa: E731
        start = len(ids_of(row["prompt"], add_generation_prompt=True))
        for side in ("chosen", "rejected"):
            ids = torch.tensor(ids_of(row["prompt"] + row[side]))
            logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(1)
            sums.append(logprobs.gather(1, ids[start:, None]).sum())
    return torch.stack(sums).view(-1, 2)


# The model leans to one of the two styles already, so both directions are trained.
@pytest.mark.large
@pytest.mark.parametrize("swapped", [False, True])
def test_dpo_raises_the_accuracy_on_held_out_pairs(tmp_path, swapped):
    rows = list(map(json.loads, (ROOT / "examples/pairs.jsonl").read_text().splitlines()))
    if swapped:
        rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    held_out, config = rows[::4], ROOT / "examples/dpo.toml"
    data = [row for row in rows if row not in held_out]
    run = sw.train(config=config, data=data, eval_data=held_out, eval_split=None, out=tmp_path)
    before, after = scores(MODEL, held_out), scores(run.model, held_out)
    margins = -0.1 * (after - before).diff()[:, 0]
    last = run.metrics[-1]
    assert last["eval_margin"] == pytest.approx(margins.mean().item(), rel=1e-3)
    assert last["eval_accuracy"] == pytest.approx((margins > 0).float().mean().item())
    assert last["eval_accuracy"] >= 0.9 and run.metrics[0]["initial_eval_accuracy"] <= 0.5
