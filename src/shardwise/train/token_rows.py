"""Training a few tokens' rows of a frozen embedding and head, beside LoRA.

They are stored as LoRA is. A holds each token's change, and B, which never trains, picks its row.
So a checkpoint merges them like any other update. B is never held while training.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from shardwise.errors import UsageError
from shardwise.train.lora import Lora

MOST_TOKENS = 256
# A row must move by its own length, which at LoRA's learning rates would take hundreds of steps.
_GAIN = 4.0


def picker(lora: Lora, rows: int) -> Tensor:
    """B, which is [rows, tokens]."""
    return _GAIN * (torch.arange(rows)[:, None] == torch.tensor(lora.tokens))


def add_token_rows(
    model: nn.Module, lora: Lora, modules: Mapping[str, str], device: torch.device
) -> None:
    """`modules` maps their paths to their weights' first names. Other stages' are passed over."""
    ids, changes = torch.tensor(lora.tokens, device=device), dict[str, nn.Parameter]()
    for path, name in modules.items():
        module = model.get_submodule(path)
        if not isinstance(module.weight, nn.Parameter):
            continue
        if not isinstance(module, nn.Embedding | nn.Linear):
            raise UsageError(f"PEFT cannot hold single rows of a {type(module).__name__}")
        change = nn.Parameter(torch.empty(len(ids), module.weight.shape[1], device="meta"))
        module.register_parameter("weight_lora_a", changes.setdefault(name, change))
        vars(module).update(lora_tokens=lora.tokens, lora_scale=_GAIN * lora.scale)
        with_rows = _embedded if isinstance(module, nn.Embedding) else _projected
        vars(module)["forward"] = functools.partial(with_rows, module, ids, module.forward)


def _embedded(module: Any, ids: Tensor, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    change = module.weight_lora_a * module.lora_scale
    with _AddsToEmbedding(F.linear((x[..., None] == ids).to(change.dtype), change.T)):
        return forward(x)


class _AddsToEmbedding(TorchFunctionMode):
    """Inside the module's own code, since many scale what they have looked up."""

    def __init__(self, change: Tensor) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result + self._change.to(result.dtype) if func is F.embedding else result


def _projected(module: Any, ids: Tensor, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    rows = (torch.arange(module.out_features, device=ids.device)[:, None] == ids).to(x.dtype)
    return (
        forward(x)
        + F.linear(F.linear(x, module.weight_lora_a.to(x.dtype)), rows) * module.lora_scale
    )
