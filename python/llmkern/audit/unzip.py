"""Unpacking a wheel.

Inflating takes most of an audit's time, and ISA-L needs under half of zlib's. So zipfile reads the
directory, and the members are read here.
"""

import os
import struct
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from isal import isal_zlib

from llmkern.runtime.errors import MalformedError

MAX_MEMBERS = 200_000
MAX_UNPACKED_BYTES = 16 << 30
MAX_DEPTH = 100
_THREADS = 4
_READ, _WRITE = 1 << 16, 1 << 20  # Bytes at a time.
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that follow.

ERRORS = (
    *(zipfile.BadZipFile, isal_zlib.error, struct.error, EOFError, OSError),
    *(OverflowError, RuntimeError, ValueError),
)


def extract(wheel: Path, root: Path) -> None:
    with wheel.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        _check_members(archive.infolist())
        files = {root / m.filename: m for m in archive.infolist() if not m.filename.endswith("/")}
        for folder in {file.parent for file in files}:
            folder.mkdir(parents=True, exist_ok=True)

        def write(file: Path) -> None:
            member, checksum = files[file], 0
            with file.open("wb") as target:
                for piece in _content(stream.fileno(), member):
                    checksum = isal_zlib.crc32(piece, checksum)
                    target.write(piece)
                    if target.tell() > member.file_size:
                        break
                if (target.tell(), checksum) != (member.file_size, member.CRC):
                    raise zipfile.BadZipFile(f"{member.filename} has the wrong size or checksum")

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(write, sorted(files, key=lambda file: -files[file].file_size)))


def _content(descriptor: int, member: zipfile.ZipInfo) -> Iterator[bytes]:
    header = os.pread(descriptor, _LOCAL_HEADER.size, member.header_offset)
    start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
    end = min(start + member.compress_size, os.fstat(descriptor).st_size)
    inflater = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)
    for position in range(start, end, _READ):
        stored = os.pread(descriptor, min(_READ, end - position), position)
        if member.compress_type == zipfile.ZIP_STORED:
            yield stored
            continue
        while not inflater.eof and (piece := inflater.decompress(stored, _WRITE)):
            yield piece
            stored = inflater.unconsumed_tail
        if inflater.eof:
            return


def _check_members(members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_MEMBERS:
        raise MalformedError(f"The wheel has {len(members)} members. The limit is {MAX_MEMBERS}.")
    if (size := sum(member.file_size for member in members)) > MAX_UNPACKED_BYTES:
        limit = MAX_UNPACKED_BYTES >> 30
        raise MalformedError(f"The wheel unpacks to {size} bytes. The limit is {limit} GiB.")
    for member in members:
        path = PurePosixPath(member.filename)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise MalformedError(f"The wheel's member {member.filename!r} lies outside it.")
        if len(path.parts) > MAX_DEPTH:
            raise MalformedError(f"The wheel nests its folders past the limit of {MAX_DEPTH}.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise MalformedError(f"The wheel's member {member.filename!r} is not deflated.")
