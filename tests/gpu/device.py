"""Where the tests run Triton kernels: on the GPU, or else on the CPU in the interpreter."""

from importlib.util import find_spec

import pytest
import torch

from shardwise.ops import backends, dense

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_interpreter = pytest.mark.skipif(
    DEVICE != "cpu" or not find_spec("triton"), reason="needs Triton's interpreter"
)


def without_decoding_trials(monkeypatch):
    """After a failed trial torch would decode, and so hide the fault from a test."""
    monkeypatch.setattr("shardwise.ops.triton.first_use._decodes", lambda *_: True)


def on_triton(monkeypatch):
    """Sends CPU tensors the way that a GPU's go. Returns the ops that have run, as they do."""
    loaded, load = set(), backends.load

    def load_triton(op, _backend, *where):
        loaded.add(op)
        return load(op, "triton", *where)

    monkeypatch.setattr(backends, "load", load_triton)
    monkeypatch.setattr(dense, "is_faster", lambda *_: False)
    return loaded
