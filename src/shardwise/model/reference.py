"""The judge: plain transformers, with eager attention and experts, on each document alone."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.model.configs import build_model, quietly
from shardwise.model.initialization import seeded

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Document = tuple[Tensor, Tensor]
"""Token ids, and labels that are not shifted."""


@torch.no_grad()
def random_model(config: "PreTrainedConfig", seed: int = 0) -> Any:
    """No stored tensor keeps a neutral value, at which a fault would not show."""
    with seeded(seed):
        model = build_model(config, device="cpu")
        state = model.state_dict(keep_vars=True)
        for name, tensor in {id(x): (name, x) for name, x in state.items()}.values():
            if not tensor.is_floating_point():
                continue
            is_parameter, is_constant = (
                isinstance(tensor, nn.Parameter),
                tensor.unique().numel() < 2,
            )
            if is_parameter and tensor.ndim > 1 and "norm" not in name:
                tensor.normal_(0, max(tensor.shape[1:]) ** -0.5)
            elif tensor.any() and (is_constant or not is_parameter):
                tensor.mul_(1 + 0.2 * torch.randn_like(tensor))
            else:
                tensor.normal_(0, 0.2)
    return model


@torch.no_grad()
def rounded_otherwise(model: Any) -> Any:
    """Moves its weights by about one unit in their last place."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.mul_(1 + 1e-7 * torch.randn(parameter.shape, generator=generator))
    return model


def loss_and_gradients(
    model: Any, documents: Sequence[Document]
) -> tuple[float, dict[str, Tensor]]:
    """The mean loss over the labelled tokens. A parameter with no gradient gets zeros."""
    model.zero_grad()
    tokens, total = sum(int((labels[1:] >= 0).sum()) for _, labels in documents), 0.0
    for ids, labels in documents:
        with quietly():
            logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        loss = F.cross_entropy(logits.float(), labels[1:], reduction="sum") / tokens
        loss.backward()
        total += loss.item()
    return total, {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in model.named_parameters()
    }


@torch.no_grad()
def sees_later_tokens(model: Any, ids: Tensor) -> bool:
    with quietly():
        whole, start = (model(input_ids=x[None], use_cache=False).logits for x in (ids, ids[:5]))
    return not torch.allclose(whole[:, :5], start[:, :5], atol=1e-3 * float(whole.abs().max()))
