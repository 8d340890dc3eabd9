"""The flags of NeMo's `megatron_change_num_partitions.py`, as those of `shardwise reshard`."""

import argparse
from typing import Any

from typer.core import TyperCommand

from shardwise.errors import UsageError

_PRECISIONS = {"32": "fp32", "16": "fp16", "bf16": "bf16"}
_VIRTUAL_SOURCE = ("virtual_pipeline_model_parallel_size", "ckpt_name", "hparams_file")
_SAME_MEANING = {
    "target_tensor_model_parallel_size": "--tp",
    "target_pipeline_model_parallel_size": "--pp",
    "tokenizer_vocab_file": "--tokenizer",
    "tokenizer_model_path": "--tokenizer",
}
_SOURCE_DEGREES = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
_OTHERS = ("model_file", "model_extracted_dir", "target_file", "model_class", "precision")
# The script uses these for encoder-decoder models, and to pretend that it runs on GPUs.
_WITHOUT_EFFECT = ("target_pipeline_model_parallel_split_rank", "num_gpu_per_node")


class WithNemoFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, translate(args))


def translate(arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in (*_OTHERS, *_SAME_MEANING, *_VIRTUAL_SOURCE, *_WITHOUT_EFFECT):
        parser.add_argument(f"--{name}")
    for name in _SOURCE_DEGREES:
        parser.add_argument(f"--{name}", type=int, default=-1)
    for name in ("megatron_legacy", "tp_conversion_only"):
        parser.add_argument(f"--{name}", action="store_true")
    try:
        namespace, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(f"{error}.") from None
    flags = vars(namespace)
    _check(flags)

    paths = (flags["model_extracted_dir"] or flags["model_file"], flags["target_file"])
    ours = [f"{flag}={flags[name]}" for name, flag in _SAME_MEANING.items() if flags[name]]
    if flags["precision"]:
        ours.append(f"--dtype={_PRECISIONS[flags['precision'].partition('-')[0]]}")
    if all(flags[name] >= 0 for name in _SOURCE_DEGREES):
        ours += [f"--nemo-config={name}={flags[name]}" for name in _SOURCE_DEGREES]
    if flags["megatron_legacy"]:
        ours.append("--nemo-config=megatron_legacy=true")
    return [*ours, *filter(None, paths[:1]), *rest, *filter(None, paths[1:])]


def _check(flags: dict[str, Any]) -> None:
    for name in _VIRTUAL_SOURCE:
        if flags[name] not in (None, "1"):
            raise UsageError(
                f"--{name} is for a Lightning checkpoint with a virtual pipeline, which neither "
                "NeMo's script nor Shardwise reads. Give a .nemo archive with --model_file."
            )
    if "GPT" not in (flags["model_class"] or "GPT"):
        raise UsageError(f"--model_class {flags['model_class']} must be a GPT model's class.")
    if (flags["precision"] or "32").partition("-")[0] not in _PRECISIONS:
        raise UsageError(f"--precision {flags['precision']} must be 32, 16 or bf16.")
    target_stages = flags["target_pipeline_model_parallel_size"] or "1"
    if flags["tp_conversion_only"] and (
        target_stages != "1" or flags["pipeline_model_parallel_size"] > 1
    ):
        raise UsageError("--tp_conversion_only needs a pipeline size of 1 on both sides. Drop it.")
