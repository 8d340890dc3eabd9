"""Finding a checkpoint, and telling its format."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from shardwise.checkpoint.foreign import megatron, megatron_dist, megatron_run, meta, nemo
from shardwise.checkpoint.hf import folder as hf
from shardwise.checkpoint.model import Model
from shardwise.checkpoint.native import trained, training
from shardwise.errors import UsageError, did_you_mean
from shardwise.paths import StrPath, expanded

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "LICENSE*", "model*.safetensors"]


def read(
    source: StrPath,
    *,
    scratch: Path | None = None,
    base: StrPath | None = None,
    merged: bool = True,
    nemo_config: Mapping[str, object] | None = None,
) -> Model:
    """`scratch` is where to unpack a compressed archive, and `base` a LoRA run's moved base.

    Without `merged`, a LoRA run gives its frozen weights.
    """
    path = locate(source)
    try:
        if nemo.recognizes(path) and not hf.recognizes(path):
            return nemo.read(path, scratch, nemo_config)
        if nemo_config:
            raise UsageError(
                f"{path} is no NeMo archive, so {', '.join(nemo_config)} cannot be set."
            )
        if hf.recognizes(path):
            return hf.read(path)
        if iteration := megatron_run.find(path):
            return (megatron_dist if megatron_dist.recognizes(iteration) else megatron).read(
                iteration
            )
        if meta.recognizes(path):
            return meta.read(path)
        if step := training.find(path):
            return trained.read(step, read, base, merged)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    if (path / "adapter_config.json").is_file():
        raise UsageError(f"{path} holds only an adapter. Give a whole model, or a run's folder.")
    raise UsageError(
        f"{path} is not a checkpoint in a known format. Give a .nemo file, or the folder that has "
        "model.safetensors or its index (Hugging Face), latest_checkpointed_iteration.txt "
        "(Megatron), model_config.yaml (NeMo), params.json (Meta) or checkpoints/ (Shardwise)."
    )


def has_other_settings(path: Path) -> bool:
    """Whether `read` would take the settings from elsewhere than a `config.json` in `path`."""
    others = (nemo.recognizes, megatron_run.find, meta.recognizes, training.find)
    return not hf.recognizes(path) and any(recognizes(path) for recognizes in others)


def narrowed(path: Path) -> Path:
    """What `read` would open: of a run's folder, only its newest checkpoint."""
    return path if hf.recognizes(path) else training.find(path) or path


def locate(source: StrPath, only: list[str] | None = None, *, bare_names: bool = False) -> Path:
    """A local path, or else the local copy of a Hub model, or of `only` those of its files.

    With `bare_names`, a name such as gpt2 is looked for on the Hub too.
    """
    path = expanded(source)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long.)
        return path
    if _HUB_NAME.fullmatch(str(source)) and not path.parent.exists():
        return _download(str(source), only)
    siblings = [entry.name for entry in path.parent.glob("*")] if path.name else []
    hint = did_you_mean(path.name, siblings)
    if bare_names and re.fullmatch(r"\w[\w-]*", str(source)):
        with contextlib.suppress(UsageError):
            return _download(str(source), only)
        hint = f" Nor could it be fetched from the Hugging Face Hub.{hint}"
    raise UsageError(f"{source} does not exist.{hint}")


def _download(name: str, only: list[str] | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="original/*"))

    try:
        if only:
            return fetch(only)
        folder = fetch(_HUB_FILES)
        return folder if any(folder.glob("model*.safetensors")) else fetch(["pytorch_model*.bin"])
    except Exception as error:  # The Hub's client passes on those of its HTTP library too.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{name} is not a path here, and could not be fetched from the Hugging Face Hub "
            f"({reason}). Check the name, or give a local folder."
        ) from error
