"""attn_implementation="shardwise" against transformers' eager attention."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache

import shardwise as sw
from shardwise.integrations import attention
from shardwise.model import attention as shared
from shardwise.model import facts
from tests.models import FAMILY_NAMES, tiny_config

SMALL = {"head_dim": 8, "sliding_window": 4}
OVERRIDES = {
    "gemma2": {**SMALL, "attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 3},
    "gpt_oss": {**SMALL, "num_local_experts": 3, "num_experts_per_tok": 2},
    "mixtral": {"sliding_window": 4},
    "phi3": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 4},
}
SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
TOKENS = torch.randint(3, 101, (2, 11), generator=torch.Generator().manual_seed(0))
LEFT_PADDING = (torch.arange(11) >= torch.tensor([[0], [3]])).long()
INPUTS = {
    "plain": {},
    "no padding": {"attention_mask": torch.ones_like(TOKENS)},
    "left padding": {"attention_mask": LEFT_PADDING},
    "right padding": {"attention_mask": LEFT_PADDING.flip(1)},
    "packed": {"position_ids": (torch.arange(11) % 7).expand(2, -1), "use_cache": False},
}
main_families = pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])


def ours_and_eager(family, auto=AutoModelForCausalLM, **overrides):
    sw.register_with_transformers()
    overrides = {**OVERRIDES.get(family, {}), **overrides}
    if family in FAMILY_NAMES:
        config = tiny_config(family, **overrides)
    else:
        config = AutoConfig.for_model(family, **{**SIZES, **overrides})
    models = []
    for name in ("shardwise", "eager"):
        torch.manual_seed(0)
        choices = {"attn_implementation": name, "experts_implementation": "eager"}
        models.append(auto.from_config(copy.deepcopy(config), **choices).eval())
        assert models[-1].config._attn_implementation == name
    return models


def train_step(model, **inputs):
    torch.manual_seed(1)
    output = model(TOKENS, labels=TOKENS, output_attentions=True, **inputs)
    output.loss.backward()
    assert len(output.attentions) == 2
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"logits": output.logits, "weights": output.attentions, **gradients}


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=3e-6)


@main_families
@pytest.mark.parametrize("inputs", INPUTS)
def test_logits_weights_and_gradients_match(family, inputs):
    assert_close(*(train_step(model, **INPUTS[inputs]) for model in ours_and_eager(family)))


@pytest.mark.parametrize("family", facts.NEED_NO_MASK)
def test_no_mask_is_built_for_a_causal_window(family, monkeypatch):
    masks = []

    def spy(scores, mask, *args, **options):
        masks.append(mask)
        return sw.scaled_softmax(scores, mask, *args, **options)

    monkeypatch.setattr(shared, "scaled_softmax", spy)
    assert_close(*map(train_step, ours_and_eager(family)))
    assert masks == [None, None]


@main_families
def test_dropout_draws_as_eager_does(family):
    models = ours_and_eager(family, attention_dropout=0.4)
    got, want = (train_step(model.train()) for model in models)
    assert_close(got, want)
    assert not torch.allclose(got["logits"], models[0].eval()(TOKENS).logits)


@main_families
@pytest.mark.parametrize("inputs", ["no padding", "left padding"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_matches(family, inputs, cache):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    options |= {"min_new_tokens": 5, "max_new_tokens": 5, "cache_implementation": cache}
    models = ours_and_eager(family)
    assert_close(*(model.generate(TOKENS, **INPUTS[inputs], **options).logits for model in models))


@main_families
@torch.no_grad()
def test_several_queries_after_a_cache(family):
    ours, eager = ours_and_eager(family)
    cache = DynamicCache(config=ours.config)
    # By position, since transformers has renamed the argument.
    logits = [ours(chunk, None, None, cache).logits for chunk in TOKENS.split([2, 5, 4], dim=1)]
    assert_close(torch.cat(logits, dim=1), eager(TOKENS).logits)


def test_a_users_own_mask_replaces_the_causal_one():
    ours, eager = ours_and_eager("mistral")
    seen = torch.ones(2, 1, 11, 11, dtype=torch.bool).tril(2)
    additive = torch.where(seen, 0, -torch.inf)
    want = eager(TOKENS, attention_mask=additive).logits
    for mask in (seen, additive):
        assert_close(ours(TOKENS, attention_mask=mask).logits, want)


@pytest.mark.parametrize("inputs", ["plain", "right padding"])
@pytest.mark.parametrize(
    ("family", "auto", "extra"),
    [
        pytest.param("bert", AutoModel, {}, id="an encoder"),
        pytest.param("t5", AutoModel, {"decoder_input_ids": TOKENS[:, :5]}, id="a position bias"),
        pytest.param("bloom", AutoModel, {}, id="attention of the model's own"),
    ],
)
def test_other_kinds_of_model(family, auto, extra, inputs):
    models = ours_and_eager(family, auto, **({"d_ff": 22, "d_kv": 8} if family == "t5" else {}))
    assert_close(*(model(TOKENS, **INPUTS[inputs], **extra)[0] for model in models))


def test_bf16_is_as_accurate_as_eager():
    models = ours_and_eager("gpt_oss", num_local_experts=2)
    inputs = INPUTS["right padding"]
    exact = models[1](TOKENS, **inputs).logits
    ours, eager = ((m.bfloat16()(TOKENS, **inputs).logits - exact).norm() for m in models)
    assert ours < 1.2 * eager


def test_a_model_compiles_to_one_graph():
    ours, eager = ours_and_eager("mistral", num_hidden_layers=1)
    inputs = {"input_ids": TOKENS, "attention_mask": LEFT_PADDING, "use_cache": False}
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_close(compiled(**inputs).logits, eager(**inputs).logits)


def test_no_heads():
    states = torch.zeros(2, 0, 5, 8, requires_grad=True)
    out, weights = attention.attention(torch.nn.Module(), states, states, states, None)
    out.sum().backward()
    assert (out.shape, weights.shape, states.grad.shape) == (
        (2, 5, 0, 8),
        (2, 0, 5, 5),
        states.shape,
    )


def test_sparse_attention_is_refused():
    states = torch.zeros(1, 1, 2, 2)
    with pytest.raises(sw.UsageError, match="`indices` for sparse attention"):
        attention.attention(torch.nn.Module(), states, states, states, None, indices=states.long())
