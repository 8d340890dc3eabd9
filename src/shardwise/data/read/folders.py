"""From the files and folders that were named to the files that are read."""

import re
from collections.abc import Collection, Iterator, Sequence
from os.path import realpath
from pathlib import Path

from shardwise.data.options import DataOptions
from shardwise.data.read.files import TYPES, type_by_name
from shardwise.errors import UsageError, did_you_mean
from shardwise.paths import expanded

_NOT_DATA = r"(?i)(readme|licen[cs]e|dataset_infos?)(\.\w+)?|(state|dataset_dict)\.json|~\$.*"
_ARROW_HINT = " Export what save_to_disk wrote with the dataset's to_parquet or to_json."
# The names by which the Hugging Face Hub tells splits apart. The last in a path counts.
_HELD_OUT = "test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|held[-_]?out"
_SPLIT = re.compile(f"(?is)(?:.*/)?[^/]*?(?<![a-z])(?:(train(?:ing)?)|({_HELD_OUT}))(?![a-z])")
_ONLY_SPLIT = re.compile(rf"(?i)(^|/)({_HELD_OUT})([-_]\d|[./])")


def find_files(
    paths: Sequence[Path], options: DataOptions, is_held_out: bool, held_out: Collection[str]
) -> tuple[list[Path], dict[Path, str]]:
    """The files to read, and those passed over, each with its reason if it looks like data.

    Folders give only their files of the right split, and none whose real path is in `held_out`.
    """
    if not paths:
        raise UsageError("No data was given. Name a file or a folder.")
    files, left, sources = [], dict[Path, str](), dict[str, tuple[Path, Path]]()
    for path in map(expanded, paths):
        found = {path: ""} if path.is_file() else _in_folder(path, options, left, is_held_out)
        taken = {file for file, why in found.items() if not why and realpath(file) in held_out}
        if len(taken) < list(found.values()).count(""):
            found |= dict.fromkeys(taken, "given as --eval-data")
        for file, why in found.items():
            # To give the same argument again is to ask for its rows again.
            if why or sources.setdefault(realpath(file), (path, file)) != (path, file):
                left[file] = why or "read already under another name"
            else:
                files.append(file)
    return files, left


def _in_folder(
    folder: Path, options: DataOptions, left: dict[Path, str], is_held_out: bool
) -> dict[Path, str]:
    if not folder.is_dir():
        if folder.exists():
            raise UsageError(f"{folder} is not a regular file. Save the data to a file first.")
        beside = map(str, folder.parent.glob("*"))
        raise UsageError(f"{folder} does not exist.{did_you_mean(str(folder), beside)}")
    names = {}
    for file in _visible_files(folder, {}):
        if (options.file_type or type_by_name(file.name)) and not re.fullmatch(
            _NOT_DATA, file.name
        ):
            names[file] = file.relative_to(folder).as_posix()
        else:
            left[file] = ""
    if not names:
        hint = _ARROW_HINT * any(file.suffix == ".arrow" for file in left)
        raise UsageError(f"{folder} holds no data file ({', '.join(TYPES)}).{hint}")
    splits = {file: split for file, name in names.items() if (split := _SPLIT.match(name))}
    # With no training file beside it, a name such as dev-notes.txt says nothing.
    has_train = any(split[1] for split in splits.values())
    tests = {f for f, x in splits.items() if x[2] and (has_train or _ONLY_SPLIT.search(names[f]))}
    others = {
        file for file in names if (file in tests) != is_held_out and 0 < len(tests) < len(names)
    }
    return {file: "of another split" * (file in others) for file in names}


def _visible_files(folder: Path, visits: dict[Path, int]) -> Iterator[Path]:
    """A folder is listed a second time to name its files as repeats, and never a third."""
    real = folder.resolve()
    visits[real] = visits.get(real, 0) + 1
    try:
        entries = sorted(folder.iterdir()) if visits[real] <= 2 else []
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    for entry in (entry for entry in entries if not entry.name.startswith((".", "__"))):
        if not entry.is_dir():
            yield entry
        elif not real.is_relative_to(entry.resolve()):
            yield from _visible_files(entry, visits)
