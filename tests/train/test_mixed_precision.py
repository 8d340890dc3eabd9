"""bf16 steps on fp32 masters, against transformers' own model cast to bf16."""

import copy

import pytest
import torch
from torch import nn

from shardwise.parallel.mixed_precision import ComputeCopies
from shardwise.parallel.state import clip_gradients, gradient_norm, local_shards
from tests.models import tiny_model

IDS = torch.randint(3, 90, (3, 1, 12), generator=torch.Generator().manual_seed(0))


def copies_of(model):
    return ComputeCopies(model, list(model.parameters()), torch.bfloat16)


def test_each_micro_batchs_gradient_is_added_in_fp32_with_the_present_weights():
    model = tiny_model("qwen2")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.model.norm.weight.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3))
    masters, copies = dict(model.named_parameters()), copies_of(model)
    for _ in range(2):
        plain, sums = copy.deepcopy(model), {}
        for parameter in plain.parameters():
            parameter.data = parameter.data.bfloat16()
        for ids in IDS:
            plain.zero_grad()
            plain(ids, labels=ids).loss.backward()
            for name, parameter in plain.named_parameters():
                if parameter.grad is not None:
                    sums[name] = sums.get(name, 0) + parameter.grad.float()
        with copies.in_use():
            for ids in IDS:
                model(ids, labels=ids).loss.backward()
                assert all(parameter.grad is None for parameter in model.parameters())
        assert all(p is masters[name] for name, p in model.named_parameters())
        ours = {name: p.grad for name, p in masters.items() if p.grad is not None}
        torch.testing.assert_close(ours, sums, rtol=0, atol=0)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()


def test_the_masters_come_back_after_an_error():
    model = nn.Linear(2, 3)
    master = model.weight
    with pytest.raises(RuntimeError, match="dtype"), copies_of(model).in_use():
        model(torch.ones(2))
    assert model.weight is master


def test_gradients_of_several_dtypes_are_clipped_as_torch_does():
    torch.manual_seed(0)
    kinds = [((), torch.float32), ((0, 3), torch.float32), ((4, 5), torch.float64)]
    kinds += [((7,), torch.bfloat16), ((2, 3, 4), torch.float32), ((3,), torch.complex64)]
    model = nn.ParameterList(nn.Parameter(torch.ones(shape, dtype=kind)) for shape, kind in kinds)
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)
    before, shards = [p.grad.clone() for p in model], local_shards(model)
    norm = gradient_norm(shards, None, torch.device("cpu"))
    expected = torch.cat([g.flatten().to(torch.complex128) for g in before]).norm()
    torch.testing.assert_close(norm, expected, rtol=1e-7, atol=0)
    clip_gradients(shards, norm, 0.5)
    for parameter, grad in zip(model, before, strict=True):
        torch.testing.assert_close(parameter.grad, grad * (0.5 / (expected.item() + 1e-6)))
