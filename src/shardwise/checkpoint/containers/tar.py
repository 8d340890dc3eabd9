"""Tar archives. Members are read where they lie, so nothing is ever extracted by its name."""

import gzip
import shutil
import tarfile
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from shardwise.checkpoint.engine.files import Extent, Listing, inner_name
from shardwise.checkpoint.engine.output import Content
from shardwise.checkpoint.errors import DamagedCheckpoint, parsing

_BLOCK_BYTES = 1 << 22


def is_gzip(file: Extent) -> bool:
    return file.open().read(2) == b"\x1f\x8b"


def is_archive(file: Extent) -> bool:
    return is_gzip(file) or file.open().read(262)[257:] == b"ustar"


class Scratch:
    """A temporary folder that lasts as long as this object."""

    def __init__(self, parent: Path | None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="shardwise-", dir=parent))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def unpack(file: Extent, target: Path) -> Extent:
    """The plain archive that a gzip file holds."""
    with gzip.open(file.path) as packed, target.open("wb") as plain:
        while True:
            with parsing(file.label, "gzip file"):
                block = packed.read(_BLOCK_BYTES)
            if not block:
                return Extent(target, 0, plain.tell(), file.label)
            plain.write(block)


def read(file: Extent) -> Listing:
    members, end = Listing(file.label, ()), 0
    with (
        parsing(file.label, "tar archive"),
        tarfile.open(fileobj=file.open(), mode="r:") as archive,
    ):
        for info in archive:
            name = inner_name(info.name, file.label)
            if not (info.isdir() or (info.isfile() and not info.issparse())):
                raise DamagedCheckpoint(
                    f"{info.name} in {file.label} is a link or a special file, which could point "
                    "outside the archive. Pack the archive again with plain files."
                )
            if info.isfile():
                label = f"{file.label}/{name}"
                members[name] = Extent(file.path, 0, file.size, label).within(
                    info.offset_data, info.size
                )
            end = archive.offset
        # tarfile takes a damaged or absent header for the archive's end.
        if any(file.within(end, tarfile.BLOCKSIZE).read()):
            raise ValueError(f"there is no valid header at byte {end:,}")
    return members


def content(files: Mapping[str, Content]) -> Content:
    def write(file: IO[bytes]) -> None:
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
        for folder in sorted(folders):
            file.write(_header(folder, None))
        for name, member in files.items():
            # A GNU header has the same length for any size, so it can be filled in afterwards.
            start = file.tell()
            body = start + file.write(_header(name, 0))
            member.write(file)
            size = file.tell() - body
            file.seek(start)
            file.write(_header(name, size))
            file.seek(body + size)
            file.write(bytes(-size % tarfile.BLOCKSIZE))
        file.write(bytes(2 * tarfile.BLOCKSIZE))

    return Content(sum(member.size for member in files.values()), write)


def _header(name: str, size: int | None) -> bytes:
    """A folder has no size."""
    info = tarfile.TarInfo("." if name == "." else f"./{name}")
    if size is None:
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    else:
        info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


def gzipped(plain: Content) -> Content:
    def write(file: IO[bytes]) -> None:
        with tempfile.TemporaryFile(dir=Path(file.name).parent) as scratch:
            plain.write(scratch)
            scratch.seek(0)
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed:
                shutil.copyfileobj(scratch, packed, _BLOCK_BYTES)

    return Content(plain.size, write)
