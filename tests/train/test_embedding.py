import pytest
import torch
from torch import nn

from shardwise.train.embedding import Embedding


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"padding_idx": -2}, {"scale_grad_by_freq": True}])
def test_an_embedding_has_torchs_gradient_in_recycled_memory(dtype, options):
    torch.manual_seed(0)
    theirs, ours = (kind(5000, 1024, dtype=dtype, **options) for kind in (nn.Embedding, Embedding))
    ours.load_state_dict(theirs.state_dict())
    for first in (0, 4990):  # The second pass gets the memory that the first wrote to.
        ids, grad = first + torch.randint(10, (3, 20)), torch.randn(3, 20, 1024, dtype=dtype)
        results = [each(ids) for each in (theirs, ours)]
        assert torch.equal(*results)
        torch.autograd.backward(results, [grad, grad])
        assert torch.equal(theirs.weight.grad, ours.weight.grad)
        theirs.weight.grad = ours.weight.grad = None
