"""Uncompressed ZIP archives, as `torch.save` makes them."""

import struct
import zipfile
from collections.abc import Iterable
from typing import IO

from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.engine.output import write_checksummed

Member = tuple[str, int, Iterable[bytes | memoryview]]
"""Its name, its size and its bytes."""

_ALIGNMENT = 64
_VERSION = 45  # The first with ZIP64, which is always used here.
_DATE = 0x21  # 1980-01-01, the earliest.
_SEE_ZIP64 = 0xFFFFFFFF
_LOCAL_MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<4sH6xHIIIHH")
_LOCAL_CRC_OFFSET = 14
_CENTRAL = struct.Struct("<4sHH6xHIIIHH10xI")
_END_64 = struct.Struct("<4sQHH8xQQQQ")
_LOCATOR = struct.Struct("<4s4xQI")
_END = struct.Struct("<4s4xHHII2x")


def read(file: Extent) -> dict[str, tuple[Extent, int]]:
    """Each member's bytes and CRC-32. Raises whatever malformed input leads to."""
    members = {}
    for info in zipfile.ZipFile(file.open()).infolist():
        # Only the local header tells how much padding comes before the data.
        magic, *_, name, extra = _LOCAL.unpack(file.within(info.header_offset, _LOCAL.size).read())
        if magic != _LOCAL_MAGIC or info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its member {info.filename} is misplaced or compressed")
        start = info.header_offset + _LOCAL.size + name + extra
        members[info.filename] = file.within(start, info.file_size), info.CRC
    return members


def write(file: IO[bytes], members: Iterable[Member]) -> None:
    """From the file's present position. `zipfile`'s checksum would take as long as the copy."""
    origin, directory = file.tell(), []
    for text, size, blocks in members:
        name, offset = text.encode(), file.tell() - origin
        extra = struct.pack("<HHQQ", 1, 16, size, size)
        # torch maps storages in place, so a field of padding aligns them.
        padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
        sizes = (_SEE_ZIP64, _SEE_ZIP64, len(name))
        file.write(_LOCAL.pack(_LOCAL_MAGIC, _VERSION, _DATE, 0, *sizes, len(extra)) + name + extra)
        crc, end = write_checksummed(file, blocks), file.tell()
        file.seek(origin + offset + _LOCAL_CRC_OFFSET)
        file.write(struct.pack("<I", crc))
        file.seek(end)
        extra = struct.pack("<HHQQQ", 1, 24, size, size, offset)
        fields = (_VERSION, _VERSION, _DATE, crc, *sizes, len(extra), _SEE_ZIP64)
        directory.append(_CENTRAL.pack(b"PK\x01\x02", *fields) + name + extra)

    start, count = file.tell() - origin, len(directory)
    length = file.write(b"".join(directory))
    extent = (count, count, length, start)
    file.write(_END_64.pack(b"PK\x06\x06", _END_64.size - 12, _VERSION, _VERSION, *extent))
    file.write(_LOCATOR.pack(b"PK\x06\x07", start + length, 1))
    limits = (0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64)
    file.write(_END.pack(b"PK\x05\x06", *map(min, extent, limits)))
