"""Runs megatron-core on a CPU, so that tests can use it as an oracle."""

import contextlib
import types
import warnings
from unittest import mock

import pytest
import torch


def _without_cuda(factory):
    def make(*args, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


def _grouped_matmul(rows, weights, sizes, trans_b):
    pairs = zip(rows.split(sizes.tolist()), weights, strict=True)
    return torch.cat([group @ (weight.T if trans_b else weight) for group, weight in pairs])


@contextlib.contextmanager
def megatron_on_cpu():
    """Import and use `megatron.core` inside this block. Skips the test if it is not installed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # It warns about each GPU library that is absent.
        pytest.importorskip("megatron.core")
        from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
        from megatron.core.transformer.moe import grouped_gemm_util, moe_utils

        replacements = [
            (torch.cuda, "current_device", lambda: "cpu"),
            (torch.cuda, "synchronize", lambda *_: None),
            (torch.Tensor, "cuda", lambda self, *_, **__: self),
            (torch, "ones", _without_cuda(torch.ones)),  # Its causal masks name the device.
            (CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
            (moe_utils, "te_general_gemm", None),
            (grouped_gemm_util, "grouped_gemm_is_available", lambda: True),
            (grouped_gemm_util, "ops", types.SimpleNamespace(gmm=_grouped_matmul)),
        ]
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        # Its small fused functions would each take seconds to compile.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
