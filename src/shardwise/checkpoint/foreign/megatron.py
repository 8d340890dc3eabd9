"""Megatron-LM's `torch` format: a file for each rank."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise.checkpoint.architecture import Architecture
from shardwise.checkpoint.containers import torch_save
from shardwise.checkpoint.engine.assemble import some_of
from shardwise.checkpoint.engine.computed import Reordered
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.foreign import mcore_names, mcore_ranks, megatron_args, megatron_run
from shardwise.checkpoint.foreign.mcore_names import LEGACY, SPECS, Description
from shardwise.checkpoint.foreign.mcore_ranks import Held, Partition, Rank, RankReader
from shardwise.checkpoint.model import Degrees, Model, Options, Plan, Tensors
from shardwise.checkpoint.settings import Settings
from shardwise.errors import UsageError

_FILE = "model_optim_rng.pt"
_NESTING = 4
# Models from before megatron-core changed their names over the years.
_OLD_NAMES = {
    "language_model.transformer.": "language_model.encoder.",
    ".attention.": ".self_attention.",
    ".input_norm.": ".input_layernorm.",
    ".post_attention_norm.": ".post_attention_layernorm.",
    ".final_norm.": ".final_layernorm.",
    "word_embeddings_for_head.": "word_embeddings.",
}
_OLD_NAME = re.compile("|".join(map(re.escape, _OLD_NAMES)))


def _folder(rank: Rank, degrees: Degrees) -> str:
    stage = f"_{rank.pp:03d}" if degrees.pp > 1 else ""
    return f"mp_rank_{rank.tp:02d}{stage}" + (f"_{rank.ep:03d}" if degrees.ep > 1 else "")


def _model_key(chunk: int, degrees: Degrees) -> str:
    return f"model{chunk}" if degrees.vp > 1 else "model"


def _check_folders_differ(degrees: Degrees) -> None:
    if degrees.tp % degrees.etp:
        raise UsageError(
            f"Megatron names a rank's file by its tensor rank, so etp={degrees.etp} must divide "
            f"tp={degrees.tp}. Choose another etp, or --to megatron-dist."
        )


def read(folder: Path) -> Model:
    present = sorted(path.name for path in folder.glob("mp_rank_*"))
    if not present:
        raise DamagedCheckpoint.because(f"{folder} holds neither mp_rank_* nor metadata.json")
    first = torch_save.Saved(Extent.of(folder / present[0] / _FILE))
    top = first.mapping(first.value)
    args = megatron_run.args_in(top, first.label)
    architecture, degrees = megatron_args.read_args(args), megatron_args.read_degrees(args)
    _check_folders_differ(degrees)
    version = Settings(top, first.label).number("checkpoint_version", 0)

    reader, unread = RankReader(), set(present)
    for rank in _stored_ranks(degrees, unread):
        saved = torch_save.Saved(Extent.of(folder / _folder(rank, degrees) / _FILE))
        unread.discard(_folder(rank, degrees))
        for chunk, state in enumerate(_chunks(saved, degrees, top.get("iteration"))):
            tensors = reader.weights(saved, state)
            tensors = _from_version_1(tensors, architecture) if version == 1 else tensors
            reader.held.append(Held(rank, chunk, tensors, saved.label))
    if unread:
        raise DamagedCheckpoint(
            f"{folder} holds {some_of(sorted(unread))}, which its degrees ({degrees}) have no "
            "place for. Remove what belongs to another save."
        )
    spec = mcore_names.spec_of(reader.keys)
    names = SPECS.get(spec) or replace(LEGACY, grouped_qkv=version > 0)
    found, style = reader.find(architecture, degrees, names)

    model = megatron_run.model_from(
        "megatron", folder, top, args, found, replace(style, names=spec)
    )
    beside = sorted({path.name for path in folder.glob("mp_rank_*/*")} - {_FILE})
    lost = (f"files beside each rank's: {some_of(beside)}",) if beside else ()
    return replace(
        model,
        buffers=reader.buffers,
        extras={**model.extras, "stateful": mcore_ranks.stateful_modules(reader.keys)},
        left_behind=(*model.left_behind, *lost, *reader.left_behind),
    )


def _stored_ranks(degrees: Degrees, present: set[str]) -> Iterator[Rank]:
    """Past the ranks that hold everything once, a stage has only replicas, which may be absent."""
    needed, stage, count = max(degrees.tp, degrees.ep * degrees.etp), 0, 0
    for rank in mcore_ranks.ranks(degrees):
        stage, count = rank.pp, count + 1 if rank.pp == stage else 1
        if count <= needed or _folder(rank, degrees) in present:
            yield rank


def _chunks(saved: torch_save.Saved, degrees: Degrees, iteration: Any) -> Iterator[dict[str, Any]]:
    top = saved.mapping(saved.value)
    if isinstance(iteration, int) and top.get("iteration") != iteration:
        raise DamagedCheckpoint.because(
            f"{saved.label} is not of iteration {iteration}, as the others are"
        )
    for chunk in range(degrees.vp):
        key = _model_key(chunk, degrees)
        yield dict(_flattened(saved, top.get(key), key, "", _NESTING))
    if (count := sum(bool(megatron_run.MODEL_KEY.fullmatch(key)) for key in top)) != degrees.vp:
        raise DamagedCheckpoint.because(f"{saved.label} holds {count} models, but vp={degrees.vp}")


def _flattened(
    saved: torch_save.Saved, state: Any, what: str, prefix: str, depth: int
) -> Iterator[tuple[str, Any]]:
    for key, value in saved.mapping(state, what).items():
        if isinstance(value, dict) and depth and mcore_ranks.EXTRA_STATE not in key:
            yield from _flattened(saved, value, key, f"{prefix}{key}.", depth - 1)
        else:
            name = _OLD_NAME.sub(lambda match: _OLD_NAMES[match[0]], prefix + key)
            yield name if prefix else key, value


def _from_version_1(tensors: Tensors, architecture: Architecture) -> dict[str, Any]:
    """Within a head it alternated a query's, a key's and a value's rows."""
    size = architecture.head_size
    order = [row for part in range(3) for row in range(part, 3 * size, 3)]
    return {name: Reordered(t, order) if LEGACY.qkv in name else t for name, t in tensors.items()}


def plan(model: Model, options: Options) -> Plan:
    degrees, target = options.degrees, megatron_run.prepare(model, options, "torch")
    _check_folders_differ(degrees)
    names = SPECS[target.style.names or "local"]
    description = Description(model.described("Megatron"), target.model.tensors, names)
    partition = Partition(description, degrees, target.style)

    def saved(rank: Rank) -> Mapping[str, Any]:
        chunks = {
            _model_key(n, degrees): mcore_ranks.with_extra_states(
                partition, rank, n, target.stateful
            )
            for n in range(degrees.vp)
        }
        return {**target.top, **chunks}

    return target.plan(
        {
            f"{_folder(rank, degrees)}/{_FILE}": torch_save.content(saved(rank))
            for rank in mcore_ranks.ranks(degrees)
        }
    )
