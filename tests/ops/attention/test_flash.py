"""What surrounds torch's CUDA flash kernels, with its CPU ones standing in for them."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from shardwise import compat
from shardwise.ops import backends
from shardwise.ops.attention import op
from shardwise.ops.attention import torch as flash
from shardwise.ops.attention.packing import Options
from tests.ops.attention.suite import Backend, assert_matches_oracle, operands

aten = torch.ops.aten


def documents(tensors, cum_seq_q, is_causal, window_size_left, window_size_right, max_q, **_):
    """Each one's [1, heads, tokens, size] tensors and mask, by the CUDA kernels' rules."""
    assert len({x.shape[2] for x in tensors}) == 1 and tensors[0].shape[2] % 8 == 0
    assert cum_seq_q.dtype == torch.int32 and max_q == cum_seq_q.diff().max()
    for start, stop in itertools.pairwise(cum_seq_q.tolist()):
        seen = torch.ones(stop - start, stop - start).tril(0 if is_causal else window_size_right)
        seen = seen if window_size_left < 0 else seen.triu(-window_size_left)
        yield slice(start, stop), [x[None, start:stop].transpose(1, 2) for x in tensors], seen.log()


def forward(*tensors, scale, **options):
    aten._flash_attention_forward(*(x.to("meta") for x in tensors), scale=scale, **options)
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    results = [attend(*x, attn_mask=m, scale=scale) for _, x, m in documents(tensors, **options)]
    out, lse = (torch.cat(parts, 2)[0] for parts in zip(*results, strict=True))
    return out.transpose(0, 1).contiguous(), lse.contiguous()


def backward(*tensors, scale, **options):
    aten._flash_attention_backward(*(x.to("meta") for x in tensors), scale=scale, **options)
    *tensors, lse = tensors
    differentiate = aten._scaled_dot_product_flash_attention_for_cpu_backward
    results = [
        differentiate(*x, lse[None, :, tokens], 0.0, False, attn_mask=mask, scale=scale)
        for tokens, x, mask in documents(tensors, **options)
    ]
    return [torch.cat(parts, 2)[0].transpose(0, 1) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize("has_sink", [False, True])
@pytest.mark.parametrize(
    ("size", "value_size", "options"),
    [(16, 16, {}), (24, 16, {"window": 4}), (5, 11, {"window": 1}), (8, 8, {"softcap": 0.5})],
)
def test_sinks_windows_and_unequal_head_sizes(monkeypatch, size, value_size, options, has_sink):
    stand_in = SimpleNamespace(_flash_attention_forward=forward, _flash_attention_backward=backward)
    monkeypatch.setattr(compat, "_aten", stand_in)
    monkeypatch.setattr(backends, "obstacle", lambda *_: None)
    torch.manual_seed(0)
    lengths, sink = [9, 1, 20], torch.randn(4) if has_sink else None
    tensors = operands(lengths, 4, 2, size, value_size)
    assert_matches_oracle(Backend("torch"), *tensors, lengths, sink=sink, **options)


@pytest.mark.parametrize(
    ("size", "softcap", "obstacle", "chosen"),
    [
        (256, None, None, "torch"),
        (264, None, None, None),
        (8, 5.0, None, None),
        (8, None, "?", None),
    ],
)
def test_a_gpu_takes_flash_where_it_applies(monkeypatch, size, softcap, obstacle, chosen):
    monkeypatch.setattr(backends, "obstacle", lambda *_: obstacle)
    monkeypatch.setattr(backends, "load", lambda _op, backend, *_: backend)
    q = SimpleNamespace(is_cuda=True, shape=(1, 1, size), device="cuda", dtype=torch.bfloat16)
    assert op._kernels(None, q, q, Options(1.0, None, softcap)) == chosen


def test_it_does_not_claim_the_cpu():
    assert "NVIDIA GPU" in flash.obstacle(torch.device("cpu"), torch.bfloat16)
