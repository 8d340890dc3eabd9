"""Puts fused norms, rotary embeddings and gates in place of a model's own, without editing it.

Nothing is taken on a name alone: a module's own code must first give the fused pass's values on a
probe. Calls of any other form still go to the model's own code.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.model.experts import standing_in
from shardwise.ops import fused
from shardwise.ops.experts import activation_name
from shardwise.ops.fused import reference
from shardwise.tensor.sharded import layout_of

_ROTARY = "apply_rotary_pos_emb"
_DTYPES = (torch.float32, torch.bfloat16)
Projections = Callable[[Any, Tensor], tuple[Tensor, ...]]
# How an MLP makes its gates and ups, by the names of the children that do so.
_PROJECTIONS: dict[tuple[str, ...], Projections] = {
    ("gate_proj", "up_proj"): lambda mlp, x: (mlp.gate_proj(x), mlp.up_proj(x)),
    ("gate_up_proj",): lambda mlp, x: mlp.gate_up_proj(x).chunk(2, -1),
}


def fuse(model: nn.Module) -> None:
    for module in model.modules():
        if "forward" not in vars(module):
            forward = _fused_norm(module) or _fused_mlp(module) or _with_fused_rotary(module)
            if forward:
                module.forward = forward


def _fused_norm(module: Any) -> Callable[..., Any] | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: x.ndim for name, x in module.named_parameters()}
    if not isinstance(eps, float) or shapes != {"weight": 1} or not len(module.weight):
        return None

    def is_norm(offset: float, dtype: torch.dtype) -> bool:
        x, weight = _probe(dtype, 3, len(module.weight)), _probe(dtype, len(module.weight)).flip(0)
        x[0] *= eps**0.5  # Here eps counts.
        with standing_in(module, {"weight": weight}):
            return _agree(module.forward(x[None]), reference.norm(x, weight, eps, offset)[0][None])

    for offset in (0.0, 1.0):
        if _holds(functools.partial(is_norm, offset)):
            return functools.partial(_norm, module, module.forward, eps, offset)
    return None


def _norm(module: Any, own: Any, eps: float, offset: float, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return own(*args, **kwargs)
    (x,), weight = args, module.weight
    # Of a split row, the model's own code sends only the sum of squares.
    is_split = (layout := layout_of(x)) is not None and layout.axes_of(len(layout.shape) - 1)
    if is_split or x.dtype != weight.dtype or x.shape[-1:] != weight.shape:
        return own(x)
    return fused.rms_norm(x, weight, eps, offset)


def _fused_mlp(module: Any) -> Callable[..., Any] | None:
    children = dict(module.named_children())
    names = next((names for names in _PROJECTIONS if {*names, "down_proj"} <= children.keys()), ())
    others = [child for name, child in children.items() if name not in (*names, "down_proj")]
    if not names or len(others) != 1 or not (activation := activation_name(others[0])):
        return None

    def is_gated(dtype: torch.dtype) -> bool:
        # Large values meet any clamp, and zeros stay zero under any scale.
        x = _probe(dtype, 1, 4, 16) * torch.tensor([0.1, 2, 30, 1e4], dtype=dtype)[:, None]
        simple: list[Any] = [torch.neg, functools.partial(torch.flip, dims=[2])]
        down: dict[str, Any] = {"down_proj": functools.partial(torch.roll, shifts=1)}
        with standing_in(module, dict(zip(names, simple, strict=False)) | down):
            gates, ups = _PROJECTIONS[names](module, x)
            expected = module.down_proj(reference.gate(gates[0], ups[0], activation)[None])
            return _agree(module.forward(x), expected)

    if not _holds(is_gated):
        return None
    return functools.partial(_mlp, module, module.forward, _PROJECTIONS[names], activation)


def _mlp(
    module: Any, own: Any, project: Projections, activation: str, /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) != 1 or kwargs:
        return own(*args, **kwargs)
    gates, ups = project(module, *args)
    return module.down_proj(fused.gated(gates, ups, activation))


def _with_fused_rotary(module: nn.Module) -> Callable[..., Any] | None:
    forward = _rebound(type(module).forward)
    return forward and types.MethodType(forward, module)


@functools.cache
def _rebound(forward: Any) -> Any:
    """A copy of the function that finds our rotation under the name of its module's own."""
    if not isinstance(forward, types.FunctionType):
        return None
    names, cells = forward.__globals__, forward.__closure__
    if _ROTARY in forward.__code__.co_names and _ROTARY in names:
        names = names | {_ROTARY: functools.partial(_rotary, names[_ROTARY])}
    elif cells and (inner := _rebound(wrapped := vars(forward).get("__wrapped__"))):
        # A decorator is copied too, around the copy of what it wraps.
        original = types.CellType(wrapped)
        cells = tuple(types.CellType(inner) if cell == original else cell for cell in cells)
    else:
        return None
    copy = types.FunctionType(forward.__code__, names, None, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rotary(own: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or [getattr(x, "ndim", None) for x in args] != [4, 4, 3, 3]:
        return own(*args, **kwargs)
    q, k, cos, sin = args
    (rows, _, tokens, size), table = q.shape, cos.shape
    is_plain = (
        q.dtype == k.dtype == cos.dtype == sin.dtype
        and (rows, tokens, size) == (k.shape[0], *k.shape[2:])
        and table == sin.shape
        and table[:2] in ((rows, tokens), (1, tokens))
        and not (cos.requires_grad or sin.requires_grad)
    )
    if not (is_plain and _rotates_halves(own, size, table[2])):
        return own(*args)
    return fused.rotary(q, cos, sin), fused.rotary(k, cos, sin)


@functools.cache
def _rotates_halves(own: Any, size: int, rotated: int) -> bool:
    def is_rotation(dtype: torch.dtype) -> bool:
        (q, k), (cos, sin) = _probe(dtype, 2, 2, 3, 5, size), _probe(dtype, 2, 2, 5, rotated)
        return all(
            _agree(found.transpose(1, 2), reference.rotate(x.transpose(1, 2), cos, sin, False))
            for x, found in zip((q, k), own(q, k, cos, sin), strict=True)
        )

    return 0 < rotated <= size and rotated % 2 == 0 and _holds(is_rotation)


def _holds(check: Callable[[torch.dtype], bool]) -> bool:
    """Values are judged in fp32. In 16 bits, only the result's dtype can be."""
    with _unseen():
        try:
            return all(map(check, _DTYPES))
        except Exception:  # It is the model's own, of any class, and says that the form differs.
            return False


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """A probe is no part of the step, so whoever counts its ops must not see it."""
    with compat.without_dispatch_modes(), torch.no_grad(), torch.device("cpu"):
        yield


def _probe(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def _agree(found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return found.dtype != torch.float32 or torch.allclose(found, expected, rtol=1e-5, atol=2e-6)
