"""attn_implementation="shardwise" on a model that is split by heads."""

import pytest
import torch

import shardwise as sw
from tests.models import tiny_model
from tests.pool import run


def train_both(ranks, padded):
    sw.register_with_transformers()
    tokens = torch.randint(3, 101, (2, 9))
    padding = torch.arange(9) >= torch.tensor([[0], [3]]) if padded else None
    results = []
    for name in ("shardwise", "eager"):
        model = tiny_model("mistral")
        model.set_attn_implementation(name)
        if name == "shardwise":
            sw.parallelize(model, sw.Mesh(tp=ranks), strict=True)
        with sw.record_collectives() as collectives:
            loss = model(tokens, padding, labels=tokens, use_cache=False).loss
            loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        state = sw.full_state_dict(model) if name == "shardwise" else model.state_dict()
        results.append((loss.item(), dict(state)))
        assert {collective.kind for collective in collectives} <= {"all_reduce"}
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("ranks", [2, 4], ids=["uneven heads", "a rank with no heads"])
def test_a_training_step_matches_eager_on_one_device(ranks, padded):
    run(ranks, train_both, ranks, padded)
