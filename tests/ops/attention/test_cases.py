"""What random cases seldom reach: long documents, extreme numbers, and NaN."""

import pytest
import torch
from torch.nn import functional as F

from tests.ops.attention.suite import DTYPES, assert_matches_oracle, differentiate, operands


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sdpa(q, k, v, lengths):
    documents = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
    attend = F.scaled_dot_product_attention
    outputs = [attend(*each, is_causal=True, enable_gqa=True) for each in documents]
    return torch.cat(outputs, 1).transpose(0, 1)


def test_it_is_sdpa_on_each_document_alone(backend):
    lengths = [70, 1, 33]
    tensors = operands(lengths, heads=4, key_heads=2)
    got, want = (differentiate(f, *tensors, lengths) for f in (backend, sdpa))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("window", [None, 150])
def test_a_long_document(backend, window):
    tensors = operands([530], heads=1)
    assert_matches_oracle(backend, *tensors, [530], window=window, sink=torch.randn(1))


def test_a_window_of_one_gives_the_values(backend):
    _, q, k, v = operands([5, 80], heads=1)
    torch.testing.assert_close(backend(q, k, v, [5, 80], window=1), v, rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_stays_in_its_document(backend, poison, dtype):
    lengths, others = [21, 9, 35], [*range(21), *range(30, 65)]
    tensors = operands(lengths, size=20, dtype=dtype)
    clean = differentiate(backend, *tensors, lengths)
    for x in tensors:
        x[21:30] = poison
    for name, spoiled in differentiate(backend, *tensors, lengths).items():
        assert torch.equal(spoiled[others], clean[name][others]), name
        assert not spoiled[21:30].isfinite().any(), name


def test_large_scores_do_not_overflow(backend):
    """Small integers make the scores exact, and `lse` is then rounded by up to 3e-5."""
    grad, q, k, v = operands([90])
    q, k = (4 * q).round(), (4 * k).round()
    assert (q[-1, 0] @ k[:, 0].T).abs().max() > 100
    assert_matches_oracle(backend, grad, q, k, v, [90], scale=1.0, slack=6)


def test_sinks_may_take_nothing_or_nearly_all(backend):
    sink = torch.tensor([-torch.inf, -200, 20, 200])
    assert_matches_oracle(backend, *operands([3, 40], heads=4), [3, 40], sink=sink)


def test_a_wide_cap_keeps_the_scores_precise(backend):
    assert_matches_oracle(backend, *operands([50]), [50], softcap=1000.0)


def test_gradients_repeat_bit_for_bit(backend):
    tensors = operands([140, 7], heads=3)
    first, second = (differentiate(backend, *tensors, [140, 7]) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
