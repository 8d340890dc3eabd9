"""The counts of `benchmarks/counts.py` stay within their limits."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import counts
from benchmarks.gpu_path import bytes_of, recording


@pytest.mark.parametrize(
    ("count", "most"), [pytest.param(*each[1:], id=each[1].__name__) for each in counts.COUNTS]
)
def test_a_count_is_within_its_limit(count, most):
    """Nothing found would mean that the count has gone blind."""
    assert 0 < count() <= most or count() == most == 0


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([1, 2])],
        lambda x: x.copy_(torch.ones(4)),
        lambda x: torch.ones(4).to(x.device),
        lambda x: torch.tensor([1, 2], device=x.device),
    ],
)
def test_each_way_to_make_the_host_wait_is_seen(action):
    x = torch.ones(4, device="meta")
    with recording() as events:
        torch.ones(4).to(x.device, non_blocking=True)
        action(x)
    assert [event.kind for event in events].count("wait") == 1


def test_bytes_are_those_read_and_written():
    total, grad = (torch.ones(8, dtype=kind, device="meta") for kind in (torch.float, torch.half))
    with recording() as events:
        total.view(2, 4).add_(grad[:4].expand(2, 4))
    (event,) = events
    assert sum(map(bytes_of, event.tensors)) == 32 + 8 + 32
