"""FusedScaleMaskSoftmax against megatron-core's, and where it differs on purpose."""

import enum
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import shardwise as sw
from tests.megatron import megatron_on_cpu

PADDING = (torch.arange(7) >= torch.tensor([[7], [4]]))[:, None, None, :].expand(2, 1, 7, 7)
FUTURE = torch.ones(7, 7, dtype=torch.bool).triu(1)


@pytest.fixture
def megatron():
    with megatron_on_cpu():
        from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
        from megatron.core.transformer.enums import AttnMaskType
        from megatron.core.transformer.utils import attention_mask_func

        yield SimpleNamespace(
            Softmax=FusedScaleMaskSoftmax, kinds=AttnMaskType, mask_func=attention_mask_func
        )


def fill(scores, mask):
    return scores.masked_fill_(mask, -10000.0)


def softmax(kind=sw.AttnMaskType.padding, **overrides):
    arguments = {
        "input_in_fp16": False,
        "input_in_bf16": False,
        "scaled_masked_softmax_fusion": False,
        "mask_func": fill,
        "softmax_in_fp32": True,
        "scale": None,
    }
    return sw.FusedScaleMaskSoftmax(attn_mask_type=kind, **{**arguments, **overrides})


def results(module, dtype, mask, with_offset):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 7, 7, dtype=dtype, requires_grad=True)
    offsets = [torch.randn(3, requires_grad=True)] * with_offset
    out = module(x.clone(), mask, *offsets)
    return out, *torch.autograd.grad(out, [x, *offsets], torch.rand_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("kind", "mask", "window"),
    [
        ("padding", None, None),
        ("padding", PADDING, None),
        ("padding", None, (2, 1)),
        ("causal", None, None),
        ("causal", None, (2, 0)),
        ("causal", PADDING | FUTURE, None),
        ("no_mask", None, None),
        ("arbitrary", FUTURE.T, None),
        ("padding_causal", PADDING | FUTURE, None),
        ("causal_bottom_right", FUTURE, None),
    ],
)
def test_results_equal_megatrons(megatron, dtype, kind, mask, window):
    for scale, fusion, with_offset in itertools.product([None, 0.6], [False, True], [False, True]):
        arguments = (dtype == torch.float16, dtype == torch.bfloat16, megatron.kinds[kind])
        arguments += (fusion, megatron.mask_func, True, scale, window)
        got, want = (
            results(cls(*arguments), dtype, mask, with_offset)
            for cls in (sw.FusedScaleMaskSoftmax, megatron.Softmax)
        )
        torch.testing.assert_close(got[0], want[0])
        # Their unfused path keeps fp32 weights for backward; a fused one keeps its rounded output.
        eps = torch.finfo(dtype).eps
        torch.testing.assert_close(got[1:], want[1:], rtol=2 * eps + 1e-6, atol=eps)


@pytest.mark.parametrize(
    ("mask_func", "mask"),
    [
        (lambda scores, mask: scores + mask, PADDING * -2.0),
        (lambda scores, mask: scores.masked_fill(~mask, -10000.0), ~PADDING),
        (lambda scores, mask: scores * mask - 10000.0 * (1 - mask), (~PADDING).float()),
        (lambda scores, mask: fill(scores + torch.arange(7), mask), PADDING),
    ],
    ids=["additive", "true keeps", "one keeps", "a bias of its own"],
)
def test_a_mask_function_keeps_its_meaning(megatron, mask_func, mask):
    arguments = (False, False, megatron.kinds.padding, False, mask_func, True, 0.6)
    classes = (sw.FusedScaleMaskSoftmax, megatron.Softmax)
    torch.testing.assert_close(
        *(results(c(*arguments), torch.float32, mask, True) for c in classes)
    )


@pytest.mark.parametrize("softmax_type", ["vanilla", "learnable"])
def test_it_stands_in_inside_megatrons_attention(megatron, softmax_type):
    from megatron.core.transformer import TransformerConfig, dot_product_attention

    config = TransformerConfig(
        num_layers=2,
        hidden_size=24,
        num_attention_heads=4,
        num_query_groups=2,
        attention_dropout=0.0,
        apply_query_key_layer_scaling=True,
        softmax_type=softmax_type,
        window_size=(3, 0),
    )
    groups = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
    buffer = SimpleNamespace(get_tensor=lambda shape, dtype, _: torch.zeros(shape, dtype=dtype))

    def run(cls):
        torch.manual_seed(0)
        with mock.patch.object(dot_product_attention, "FusedScaleMaskSoftmax", cls):
            layer = dot_product_attention.DotProductAttention(
                config, 2, megatron.kinds.causal, "self", pg_collection=groups
            )
        assert type(layer.scale_mask_softmax) is cls
        states = [torch.randn(7, 2, heads, 6, requires_grad=True) for heads in (4, 2, 2)]
        out = layer(*states, None)
        return out, torch.autograd.grad(out, [*states, *layer.parameters()], torch.randn_like(out))

    state = dot_product_attention.parallel_state
    with mock.patch.object(state, "get_global_memory_buffer", lambda: buffer):
        torch.testing.assert_close(run(sw.FusedScaleMaskSoftmax), run(megatron.Softmax))


def test_the_mask_types_are_megatrons(megatron):
    ours, theirs = ({k.name: k.value for k in kinds} for kinds in (sw.AttnMaskType, megatron.kinds))
    assert ours == theirs


@pytest.mark.parametrize("fusion", [False, True])
def test_there_is_no_finite_fill(fusion):
    x = torch.tensor([[[[-60000.0, 0], [1, 2]]]])
    mask = torch.tensor([[False, True], [True, True]])
    assert softmax(scaled_masked_softmax_fusion=fusion)(x, mask).tolist() == [[[[1, 0], [0, 0]]]]


def test_causal_mask_and_window_combine():
    apex_kinds = enum.Enum("AttnMaskType", {"padding": 1, "causal": 2})
    module = softmax(apex_kinds.causal, window_size=(1, 1))
    out = module(torch.zeros(1, 1, 3, 4), torch.tensor([False, True, False, False]))
    assert out.tolist() == [[[[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0.5, 0.5]]]]


def test_the_functions():
    x = torch.randn(2, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    for got, hidden in [
        (sw.scaled_masked_softmax(x, PADDING, 0.5), PADDING),
        (sw.scaled_masked_softmax(x, None, 0.5), torch.tensor(False)),
        (sw.scaled_upper_triang_masked_softmax(x, PADDING, 0.5), FUTURE),
    ]:
        torch.testing.assert_close(got, (x * 0.5).masked_fill(hidden, -torch.inf).softmax(-1))


def test_it_compiles_to_one_graph():
    module, x = softmax(sw.AttnMaskType.causal, scale=2), torch.randn(2, 3, 7, 7)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x, PADDING), module(x, PADDING))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_in_fp16": True, "input_in_bf16": True}, "both set"),
        ({"scale": 2.0, "softmax_in_fp32": False}, "needs softmax_in_fp32"),
        ({"kind": None}, "None is not a mask type"),
        ({"window_size": 4}, "must be a pair"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, message):
    with pytest.raises(sw.UsageError, match=message):
        softmax(**arguments)
