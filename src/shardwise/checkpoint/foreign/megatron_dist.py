"""Megatron-LM's `torch_dist` format: global tensors in chunks, which load under any degrees."""

from dataclasses import replace
from pathlib import Path

from shardwise.checkpoint.containers import distributed, torch_save
from shardwise.checkpoint.engine.files import Listing
from shardwise.checkpoint.foreign import mcore_ranks, mcore_stacked, megatron_args, megatron_run
from shardwise.checkpoint.foreign.mcore_names import LOCAL_DISTRIBUTED, TE, Description
from shardwise.checkpoint.model import Model, Options, Plan


def recognizes(folder: Path) -> bool:
    marks = (distributed.MARKER, distributed.INDEX, distributed.COMMON)
    return any((folder / name).exists() for name in marks)


def read(folder: Path) -> Model:
    files = Listing.of(folder)
    found = distributed.read(files)
    common = torch_save.Saved(found.common or files[distributed.COMMON])
    # From megatron-core 0.19 it is an entry of the checkpoint, which makes it a list of one.
    is_entry = isinstance(common.value, list) and len(common.value) == 1
    top = common.mapping(common.value[0] if is_entry else common.value)
    args = megatron_run.args_in(top, common.label)
    buffers = mcore_ranks.take_buffers(found.tensors)
    tensors, spec = mcore_stacked.find(megatron_args.read_args(args), found.tensors, str(folder))
    style = megatron_run.style_in(args)
    style = replace(style, names=spec or style.names)
    model = megatron_run.model_from("megatron-dist", folder, top, args, tensors, style)
    return replace(
        model,
        buffers=buffers,
        extras={**model.extras, "stateful": mcore_ranks.stateful_modules(found.extra_states)},
        left_behind=model.left_behind + mcore_stacked.left_behind(found, style.names),
    )


def plan(model: Model, options: Options) -> Plan:
    target = megatron_run.prepare(model, options, "torch_dist")
    names = TE if target.style.names == "te" else LOCAL_DISTRIBUTED
    description = Description(model.described("Megatron"), target.model.tensors, names)
    # Megatron goes by the argument, whether or not the layers differ.
    by_layer = target.top["args"].state.get("moe_layer_freq") not in (None, 1)
    tensors = mcore_stacked.describe(description, by_layer=by_layer)
    objects = mcore_stacked.empty_extra_states(tensors, target.stateful)
    return target.plan(distributed.contents(tensors, objects, target.top))
