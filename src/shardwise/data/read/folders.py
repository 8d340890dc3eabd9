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
_ARROW_HINT = " Of what save_to_disk wrote, name the folder that it was given."
_SPLIT = re.compile(
    r"(?:(train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|h[eo]ldout)(?:set)?"
)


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


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote it. Data files that were put there too come first."""
    is_marked = any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))
    return is_marked and not any(_is_data(file.name, None) for file in _visible_files(path, {}))


def _is_data(name: str, file_type: str | None) -> bool:
    return bool(file_type or type_by_name(name)) and not re.fullmatch(_NOT_DATA, name)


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
        if _is_data(file.name, options.file_type):
            names[file] = file.relative_to(folder).as_posix()
        else:
            left[file] = ""
    if not names:
        hint = _ARROW_HINT * any(file.suffix == ".arrow" for file in left)
        raise UsageError(f"{folder} holds no data file ({', '.join(TYPES)}).{hint}")
    tests = _held_out(names)
    others = {x for x in names if (x in tests) != is_held_out and 0 < len(tests) < len(names)}
    return {file: "of another split" * (file in others) for file in names}


def _held_out(names: dict[Path, str]) -> set[Path]:
    """By a folder that is named for a split, or else by the last or first word of a file's name."""
    trained, tests, has_train = set(), {}, False
    for file, name in names.items():
        bare = re.sub(r"\.(jsonl?|csv|tsv|txt|parquet)\b.*|\d+-of-.*", "", name.lower())
        *folders, words = (re.findall("[a-z]+", part) for part in bare.split("/"))
        sure = [x[0] for x in reversed(folders) if len(x) == 1 and _SPLIT.fullmatch(x[0])]
        split = next(filter(None, map(_SPLIT.fullmatch, sure + words[-1:] + words[:1])), None)
        rest = () if sure else tuple(x for x in words if not split or x != split[0])
        has_train |= bool(split and split[1])
        if split and not split[1]:
            tests[file] = rest
        else:
            trained.add(rest)
    # In the name of a plain text, such as dev-notes.txt, the word may be only a word.
    is_rows = {file: has_train and type_by_name(file.name) != "text" for file in tests}
    return {file for file, rest in tests.items() if not rest or rest in trained or is_rows[file]}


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
