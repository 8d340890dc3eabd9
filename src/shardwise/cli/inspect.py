"""`shardwise inspect`: what a checkpoint is."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from shardwise.checkpoint import sources
from shardwise.checkpoint.summary import read_through, summarize
from shardwise.console import byte_progress, say


def inspect(
    path: Annotated[str, typer.Argument(help="A checkpoint in any format, or a Hub name.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every weight, to check checksums and replicas.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a checkpoint's format, degrees, model and sizes."""
    model = sources.read(path)
    if verify:
        with byte_progress("Reading") as progress:
            read_through(model, progress)
    summary = summarize(model)
    if as_json:
        say(json.dumps(summary, indent=2))
        return
    for label, text in _lines(summary):
        say(f"{label:<13}{text}")
    if verify:
        say(f"{'verified':<13}every checksum holds, and all replicas agree")


def _lines(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    styles = [
        f"{summary[key]} {what}"
        for key, what in (("names", "names"), ("expert_layout", "experts"))
        if summary[key]
    ]
    yield "path", summary["path"]
    yield "format", ", ".join([summary["format"], *styles])
    yield "degrees", " ".join(f"{name}={size}" for name, size in summary["degrees"].items())
    if summary["model"]:
        yield from _model_lines(summary["model"])
    dtypes = ", ".join(f"{decimal(n)} {name}" for name, n in summary["bytes_by_dtype"].items())
    yield (
        "size",
        f"{summary['parameters']:,} parameters in {summary['tensors']:,} tensors: {dtypes}",
    )
    yield "exports to", summary["class"] or f"nothing. {summary['blocked_by'] or ''}"
    if summary["assets"]:
        yield "carries", ", ".join(summary["assets"])
    yield from (("leaves", line) for line in summary["left_behind"])
    yield from (("note", line) for line in summary["notes"])


def _model_lines(model: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    sizes = (
        "{layers} layers, hidden size {hidden}, {heads} heads of {head_size}, {kv_heads} KV heads"
    )
    yield "model", sizes.format_map(model)
    activation = "gated " * model["gated"] + model["activation"]
    if len(model["sparse_layers"]) < model["layers"]:
        yield "mlp", f"width {model['mlp_width']}, {activation}"
    if model["experts"]:
        experts = "{experts} of width {expert_width}, top {top_k}".format_map(model)
        yield "experts", f"{experts}, {activation}, in {len(model['sparse_layers'])} layers"
    rotary = "rotary, base {rope_theta:g}, on {rope_fraction:.0%} of each head".format_map(model)
    kinds = ["learned"] * model["learned_positions"] + [rotary] * bool(model["rope_fraction"])
    yield "positions", ", ".join([str(model["positions"]), *kinds])
    tokens = f"{model['vocabulary']} tokens" if model["vocabulary"] else "size not stored"
    tying = "tied" if model["tied"] else "untied"
    yield "vocabulary", f"{tokens}, {model['embedding_rows']} rows, {tying}"
