"""From the files and folders that were named to the files that are read."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardwise.data.options import DataOptions
from shardwise.data.read.files import TYPES, type_by_name
from shardwise.errors import UsageError, did_you_mean
from shardwise.paths import expanded

_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|dataset_infos?)(\.\w+)?|(state|dataset_dict)\.json|~\$.*"
)
_ARROW_HINT = " Export what save_to_disk wrote with the dataset's to_parquet or to_json."
# The names by which the Hugging Face Hub tells splits apart.
_HELD_OUT = "test(ing)?|val(id(ation)?)?|dev|eval(uation)?|held[-_]?out"
_HAS_TRAIN, _HAS_HELD_OUT = (
    re.compile(f"(?i)(?<![a-z])({words})(?![a-z])") for words in ("train(ing)?", _HELD_OUT)
)
_IS_HELD_OUT = re.compile(rf"(?i)({_HELD_OUT})([-_]\d.*|\..*)?")


class Found(NamedTuple):
    files: list[Path]
    passed_over: list[Path]
    remarks: list[str]


def find_files(
    paths: Sequence[Path],
    options: DataOptions,
    *,
    is_held_out: bool = False,
    held_out: Collection[Path] = (),
) -> Found:
    """Folders give their files of the right split, and none of those in `held_out`."""
    if not paths:
        raise UsageError("No data was given. Name a file or a folder.")
    found, taken = Found([], [], []), {os.path.realpath(file) for file in held_out}
    sources: dict[str, Path] = {}  # From a file's real path to the argument that first led to it.
    left: dict[str, list[Path]] = {"of another split": [], "given as --eval-data": [], "again": []}
    for path in map(expanded, paths):
        files, this_time = _data_in(path, options, found), set()
        if path.is_dir():
            others = _other_split(path, files, is_held_out)
            left["of another split"] += others
            files = sorted(set(files) - set(others))
            if kept := [file for file in files if os.path.realpath(file) not in taken]:
                left["given as --eval-data"] += sorted(set(files) - set(kept))
                files = kept
        for file in files:
            real = os.path.realpath(file)
            # To give the same argument again is to ask for its rows again.
            is_new = sources.setdefault(real, path) == path and real not in this_time
            (found.files if is_new else left["again"]).append(file)
            this_time.add(real)
    left["read already under another name"] = left.pop("again")
    for reason, files in left.items():
        found.passed_over.extend(files)
        if files:
            found.remarks.append(f"files left out, {reason}: {len(files):,} (first: {files[0]})")
    if both := [file for file in found.files if os.path.realpath(file) in taken]:
        found.remarks.append(
            f"files both trained on and held out: {len(both):,} (first: {both[0]})"
        )
    return found


def _data_in(path: Path, options: DataOptions, found: Found) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        beside = map(str, path.parent.glob("*"))
        raise UsageError(f"{path} does not exist.{did_you_mean(str(path), beside)}")
    if not path.is_dir():
        raise UsageError(f"{path} is not a regular file. Save the data to a file first.")
    try:
        inside = list(_visible_files(path, {}))
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    data = [
        file
        for file in inside
        if (options.file_type or type_by_name(file.name)) and not _NOT_DATA.fullmatch(file.name)
    ]
    if not data:
        hint = _ARROW_HINT * any(file.suffix == ".arrow" for file in inside)
        raise UsageError(f"{path} holds no data file ({', '.join(TYPES)}).{hint}")
    found.passed_over.extend(sorted(set(inside) - set(data)))
    return data


def _visible_files(folder: Path, visits: dict[Path, int]) -> Iterator[Path]:
    """A folder is listed a second time to name its files as repeats, and never a third."""
    real = folder.resolve()
    visits[real] = visits.get(real, 0) + 1
    for entry in sorted(folder.iterdir()) if visits[real] <= 2 else ():
        if entry.name.startswith((".", "__")):
            continue
        if not entry.is_dir():
            yield entry
        elif not real.is_relative_to(entry.resolve()):
            yield from _visible_files(entry, visits)


def _other_split(folder: Path, files: list[Path], is_held_out: bool) -> list[Path]:
    def split(file: Path) -> str | None:
        for name in reversed(file.relative_to(folder).parts):
            if _HAS_TRAIN.search(name):
                return "train"
            if _HAS_HELD_OUT.search(name):
                return "held out" if _IS_HELD_OUT.fullmatch(name) else "perhaps held out"
        return None

    splits = {file: split(file) for file in files}
    # Alone, a name such as dev-notes.txt says nothing.
    held_out = {"held out", *["perhaps held out"] * ("train" in splits.values())}
    wanted = {file for file in files if (splits[file] in held_out) == is_held_out}
    return [file for file in files if file not in wanted] if wanted else []
