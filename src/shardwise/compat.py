"""Every private or renamed API of torch and transformers that Shardwise needs."""

import contextlib
import copy
import hashlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_aten = torch.ops.aten
FSDP_TAKES_INTEGERS = torch.__version__ >= "2.12"


def new_group_among(
    ranks: tuple[int, ...], owner: str, backend: str
) -> torch.distributed.ProcessGroup:
    """A process group of `ranks`, in that order, made by its members alone.

    `new_group(use_local_synchronization=True)` will not do: it names a group by how many the
    process already has, so members with different histories wait for each other forever.
    """
    c10d: Any = torch.distributed.distributed_c10d
    world = c10d._get_default_group()
    _, store = c10d._world.pg_map[world]
    options = [getattr(world._get_backend(kind), "options", None) for kind in world._device_types]
    timeout = next((each._timeout for each in options if each), c10d.default_pg_timeout)
    name = f"{owner}-" + hashlib.sha256(repr(ranks).encode()).hexdigest()[:24]
    # With a bound device torch would split the world's communicator, which every rank must join.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            list(ranks),
            c10d.Backend(backend),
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


def configure_allocator(settings: str) -> None:
    """As PYTORCH_ALLOC_CONF does, which torch reads only once."""
    torch._C._accelerator_setAllocatorSettings(settings)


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


def is_view(x: torch.Tensor) -> bool:
    return x._is_view()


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


def swap_parameter(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    """`setattr` without its checks and hooks, which take ten times as long."""
    module._parameters[name] = parameter


# On a GPU each takes a few launches for a whole list of tensors of one dtype.
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def in_backward() -> bool:
    """Whether this thread is inside a backward pass, as it is when activations are recomputed."""
    return torch._C._current_graph_task_id() != -1


def in_kernel() -> bool:
    """Whether the caller is below autograd: a kernel written in Python, or a TorchDispatchMode."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)


def varlen_flash_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *documents: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal flash attention and its log-sum-exp. See `_flash_options` for `documents`."""
    options = _flash_options(*documents)
    return _aten._flash_attention_forward(q, k, v, return_debug_mask=False, **options)[:2]


def varlen_flash_backward(operands: list[torch.Tensor], lse: torch.Tensor, *documents: Any) -> Any:
    """`operands` are the output's gradient, q, k, v and the output."""
    seeds = {"rng_state": lse.new_empty(2, dtype=torch.uint64), "unused": lse.new_empty(0)}
    options = _flash_options(*documents)
    return _aten._flash_attention_backward(*operands, lse, **seeds, **options)


def _flash_options(
    bounds: torch.Tensor, longest: int, scale: float, window: int | None
) -> dict[str, Any]:
    return {
        "cum_seq_q": bounds,
        "cum_seq_k": bounds,
        "max_q": longest,
        "max_k": longest,
        "dropout_p": 0.0,
        "is_causal": window is None,
        "scale": scale,
        "window_size_left": -1 if window is None else window - 1,
        "window_size_right": 0,
    }


without_dispatch_modes = torch._C._DisableTorchDispatch
"""A context whose ops no TorchDispatchMode sees."""


def writes_first_argument(op: Any) -> bool:
    """Of an op that a TorchDispatchMode sees."""
    alias = op._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def share_members(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """Gives `module` the children, parameters and buffers of `other`, now and when they change."""
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[table] = vars(other)[table]


def eager_model(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    return kind._from_config(
        config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def takes_other_attention(model: Any) -> bool:
    """Whether the model attends through transformers' attention interface."""
    return model._can_set_attn_implementation()


def set_attention(model: torch.nn.Module, name: str) -> None:
    for module in model.modules():
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            config._attn_implementation = name  # type: ignore[union-attr]


@contextlib.contextmanager
def masks_ignoring_documents() -> Iterator[None]:
    """transformers looks for packed documents whenever it makes a mask, and the host waits."""
    from transformers import masking_utils

    search = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = search


def mark_initialized(tensor: Any) -> None:
    """transformers' initialisation then leaves it alone."""
    tensor._is_hf_initialized = True


def fp32_patterns(model: Any) -> Collection[str]:
    return model._keep_in_fp32_modules_strict or ()


def ignorable_patterns(model: Any) -> Collection[str]:
    """Of stored tensors that transformers leaves out without a word, such as a draft head's."""
    return model._keys_to_ignore_on_load_unexpected or ()


def convert_weights(
    model: Any, stored: Mapping[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """What `from_pretrained` makes of stored tensors, and the names that it has no place for."""
    from transformers.core_model_loading import WeightRenaming

    transforms, known = _weight_transforms(model), model.state_dict()
    by_pattern = {pattern: each for each in transforms[1] for pattern in each.source_patterns}
    groups: dict[str, Any] = {}
    others = []
    for source, target, pattern in _routes(model, stored, transforms):
        if target not in known:
            others.append(source)
            continue
        if target not in groups:
            groups[target] = (
                copy.deepcopy(by_pattern[pattern]) if pattern else WeightRenaming(source, target)
            )
        groups[target].add_tensor(target, source, pattern or source, stored[source])
    converted = {}
    for target, group in groups.items():
        for name, value in group.convert(target, model=model, config=model.config).items():
            converted[name] = value[0] if isinstance(value, list) else value
    return converted, others


def revert_weights(
    model: Any, tensors: dict[str, torch.Tensor], stored_names: Collection[str]
) -> dict[str, torch.Tensor]:
    """What `save_pretrained` writes, had the model been loaded from tensors of those names."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import revert_weight_conversion

    if stored_names:
        listed = get_model_conversion_mapping(model)
        _routes(model, stored_names, _weight_transforms(model, listed))
        model._weight_conversions = [each for each in listed if each.was_used()]
    return revert_weight_conversion(model, tensors)


def _weight_transforms(model: Any, listed: Any = None) -> tuple[list[Any], list[Any]]:
    """The renamings and the converters."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    listed = get_model_conversion_mapping(model) if listed is None else listed
    return (
        [each for each in listed if isinstance(each, WeightRenaming)],
        [each for each in listed if isinstance(each, WeightConverter)],
    )


def _routes(
    model: Any, names: Collection[str], transforms: tuple[list[Any], list[Any]]
) -> list[tuple[str, str, str | None]]:
    """Each stored name, the name that it leads to, and the pattern of its converter."""
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    known, prefix, routes = model.state_dict(), model.base_model_prefix, []
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, *transforms, prefix, known)
        if target not in known and name in known:
            target, pattern = rename_source_key(name, [], [], prefix, known)
        routes.append((name, target, pattern))
    return routes


def in_custom_forward() -> bool:
    """Whether the forward method of a custom autograd.Function is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def selecting_everything() -> Any:
    """A context in which a meta mask or `nonzero` selects every element."""
    from torch.fx.experimental import _config

    return _config.patch(meta_nonzero_assume_all_nonzero=True)  # type: ignore[attr-defined]
