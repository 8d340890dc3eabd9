"""`shardwise reshard`: change a checkpoint's degrees or format."""

import contextlib
from typing import Annotated

import typer
import yaml
from rich.filesize import decimal

from shardwise.checkpoint import convert_checkpoint
from shardwise.checkpoint.foreign.nemo_config import value_of
from shardwise.console import byte_progress, say
from shardwise.errors import UsageError


def reshard(
    source: Annotated[str, typer.Argument(help="A checkpoint in any format, or a Hub name.")],
    target: Annotated[str, typer.Argument(help="The folder or archive to create.")],
    to: Annotated[
        str | None, typer.Option(help="hf, megatron, megatron-dist or nemo; else the source's.")
    ] = None,
    tp: Annotated[int, typer.Option(help="Tensor degree.")] = 1,
    pp: Annotated[int, typer.Option(help="Pipeline degree.")] = 1,
    vp: Annotated[int, typer.Option(help="Virtual pipeline chunks in each stage.")] = 1,
    ep: Annotated[int, typer.Option(help="Expert degree.")] = 1,
    etp: Annotated[int | None, typer.Option(help="Tensor degree within experts; else tp.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Cast to fp32, bf16 or fp16.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing target.")] = False,
    names: Annotated[str | None, typer.Option(help="Megatron's layer spec: local or te.")] = None,
    experts: Annotated[
        str | None,
        typer.Option(help="per-expert or fused for hf; else sequential, te-grouped or grouped."),
    ] = None,
    vocab_multiple: Annotated[
        int | None, typer.Option(help="A new make_vocab_size_divisible_by.")
    ] = None,
    archive: Annotated[str | None, typer.Option(help="For nemo: plain, gzip or folder.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A tokenizer's file or folder, in place of the source's.")
    ] = None,
    base: Annotated[str | None, typer.Option(help="A LoRA run's base model, if it moved.")] = None,
    nemo_config: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Correct a setting of a NeMo source. Repeatable."),
    ] = None,
) -> None:
    """Repartition or convert a checkpoint, exactly and in bounded memory.

    Also takes the flags of NeMo's megatron_change_num_partitions.py, such as --model_file,
    --target_file and --target_tensor_model_parallel_size.
    """
    with byte_progress("Writing") as progress:
        done = convert_checkpoint(
            source,
            target,
            to=to,
            tp=tp,
            pp=pp,
            vp=vp,
            ep=ep,
            etp=etp,
            dtype=dtype,
            force=force,
            names=names,
            experts=experts,
            vocab_multiple=vocab_multiple,
            archive=archive,
            tokenizer=tokenizer,
            base=base,
            nemo_config=dict(map(_setting, nemo_config or ())),
            progress=progress,
        )
    say(
        f"Wrote {target}: {done.source_format} to {done.target_format}, "
        f"{done.tensors:,} tensors, {decimal(done.bytes)}."
    )
    for line in done.left_behind:
        say(f"Left behind: {line}")
    for line in done.notes:
        say(f"Note: {line}")
    if done.update_rounding is not None:
        say(f"Note: the merged weights' rounding is {done.update_rounding:.1%} of the LoRA update.")


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if equals and "." not in key:
        with contextlib.suppress(yaml.YAMLError, ValueError):
            return key, value_of(value)
    raise UsageError(
        f"--nemo-config {text} must be KEY=VALUE with a top-level key and a YAML value, "
        "as in megatron_legacy=true."
    )
