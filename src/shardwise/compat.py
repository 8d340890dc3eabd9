"""Every private or renamed API of torch and transformers that Shardwise needs."""

import hashlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def new_group_among(ranks: tuple[int, ...]) -> torch.distributed.ProcessGroup:
    """A process group of `ranks`, in that order, made by its members alone.

    `new_group(use_local_synchronization=True)` will not do: it names a group by how many the
    process already has, so members with different histories wait for each other forever.
    """
    c10d: Any = torch.distributed.distributed_c10d
    world = c10d._get_default_group()
    backend, store = c10d._world.pg_map[world]
    options = [getattr(world._get_backend(kind), "options", None) for kind in world._device_types]
    timeout = next((each._timeout for each in options if each), c10d.default_pg_timeout)
    name = "shardwise-" + hashlib.sha256(repr(ranks).encode()).hexdigest()[:24]
    # With a bound device torch would split the world's communicator, which every rank must join.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            list(ranks),
            backend,
            store,
            name,
            timeout=timeout,
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def all_gather_single(out: torch.Tensor, x: torch.Tensor, group: Any) -> None:
    """Called `all_gather_into_tensor` before torch 2.13."""
    dist = torch.distributed
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(out, x, group=group)


def reduce_scatter_single(out: torch.Tensor, x: torch.Tensor, op: Any, group: Any) -> None:
    """Called `reduce_scatter_tensor` before torch 2.13."""
    dist = torch.distributed
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(out, x, op, group=group)


def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch hands this CPU's bf16 or fp16 matmuls to oneDNN, and not to its plain loops."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def has_default_gate(experts: Any) -> bool:
    """Whether a transformers experts module computes `act_fn(gate) * up` and nothing else."""
    from transformers.integrations.moe import _default_apply_gate

    return "_apply_gate" not in vars(experts) and type(experts)._apply_gate is _default_apply_gate


def apply_gate(experts: Any, gate_up: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(gate_up)


def post_expert_norm(experts: Any, rows: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


as_local_tensors = torch._C.DisableTorchFunctionSubclass
"""A context in which a sharded tensor acts as the plain local tensor that it is."""


PARAMETER_MARK = "_is_param"
"""The attribute that `nn.Parameter` sets on a tensor of a subclass, whose class it keeps."""


def version_of(x: torch.Tensor) -> int:
    """autograd's count of the writes to a tensor and its views."""
    return x._version


def in_python_backward() -> bool:
    """Whether the backward method of a custom autograd.Function is running."""
    node = torch._C._current_autograd_node()
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def retype_parameter_table(module: torch.nn.Module, kind: type[dict[str, Any]]) -> Any:
    """The dict in which a module looks up its parameters, made an instance of `kind`."""
    if not isinstance(module._parameters, kind):
        module._parameters = kind(module._parameters)
    return module._parameters


def in_backward() -> bool:
    """Whether this thread is inside a backward pass, as it is when activations are recomputed."""
    return torch._C._current_graph_task_id() != -1


def in_kernel() -> bool:
    """Whether the caller is below autograd: a kernel written in Python, or a TorchDispatchMode."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)


def flash_attention(*operands: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """The fused kernel by name, which on meta tensors saves what it would on a device."""
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return op(*operands, is_causal=mask is None, attn_mask=mask)[0]


without_dispatch_modes = torch._C._DisableTorchDispatch
"""A context whose ops no TorchDispatchMode sees."""
