import pytest
import torch

from shardwise.model.configs import build_model
from shardwise.train.start.initial import initial_tensors
from tests.model.zoo import TYPES, default_config, examine, small_spec

ALWAYS = ("gemma3_text", "qwen3_next", "gpt2", "apertus", "openai-gpt", "modernbert-decoder")


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(t, marks=() if t in ALWAYS else pytest.mark.exhaustive) for t in TYPES],
)
def test_fresh_weights_are_spread_as_transformers_spreads_them(model_type):
    if model_type not in ALWAYS and (refusal := examine(model_type, {}).refusal):
        pytest.skip(refusal)
    spec = small_spec(default_config(model_type))
    ours = {name: lazy.load(lazy.box) for name, lazy in initial_tensors(spec, None).items()}
    torch.manual_seed(0)
    first, second = (build_model(spec.config, device="cpu").state_dict() for _ in range(2))
    assert ours.keys() == first.keys() - spec.aliases.keys()
    for name, tensor in ours.items():
        if torch.equal(first[name], second[name]):
            torch.testing.assert_close(tensor, first[name], check_dtype=False, msg=name)
        elif tensor.numel() > 500:
            assert tensor.std().item() == pytest.approx(first[name].std().item(), rel=0.2), name
        else:
            assert tensor.unique().numel() > 1, name
