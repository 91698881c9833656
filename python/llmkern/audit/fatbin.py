"""nvcc's fatbin format: one container a source file, holding one entry a target.

NVIDIA documents the container's header alone. The entry's layout is what nvcc 12 and 13 write.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

import cramjam

from llmkern.runtime.errors import MalformedError
from llmkern.runtime.targets import Target

MAX_PAYLOAD_BYTES = 1 << 30

_MAGIC = 0xBA55ED50
# Magic, version, header size, size of the entries.
_CONTAINER = struct.Struct("<IHHQ")
# Kind, header size, padded size, compressed size, minor and major version, SM, flags, full size.
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_KINDS: dict[int, Literal["ptx", "sass"]] = {1: "ptx", 2: "sass"}
_LZ4, _ZSTD, _ONE_CHIP, _ONE_FAMILY = 0x2000, 0x8000, 0x100000, 0x200000
_PADDING_STEP = 4096


class Data(Protocol):
    """Bytes, or a view that reads them on demand."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> bytes | memoryview: ...


@dataclass(frozen=True, eq=False)
class Entry:
    """One source file's machine code or PTX for one target."""

    kind: Literal["ptx", "sass"]
    target: Target
    version: tuple[int, int]  # Of PTX, such as (8, 7).
    size: int  # As stored, which may be compressed.
    _data: Data = field(repr=False)
    _start: int
    _flags: int
    _unpacked_size: int

    def payload(self) -> bytes:
        """The cubin, or the PTX text without its terminating zeros."""
        if max(self.size, self._unpacked_size) > MAX_PAYLOAD_BYTES:
            raise MalformedError(f"a fatbin entry is over the limit of {MAX_PAYLOAD_BYTES} bytes")
        content = bytes(self._data[self._start : self._start + self.size])
        if self._flags & (_LZ4 | _ZSTD):
            content = self._decompress(content)
        return content.rstrip(b"\0") if self.kind == "ptx" else content

    def _decompress(self, stored: bytes) -> bytes:
        # Anonymous pages cost nothing until they are written, whatever the header claims.
        with mmap.mmap(-1, self._unpacked_size + 1) as content:
            try:
                if self._flags & _LZ4:
                    size = cramjam.lz4.decompress_block_into(stored, content, len(content))
                else:
                    size = cramjam.zstd.decompress_into(stored, content)
            except cramjam.DecompressionError as error:
                raise MalformedError(f"the {self.target} code cannot be decompressed") from error
            if size != self._unpacked_size:
                raise MalformedError(f"the {self.target} code is not of the size in its header")
            return content[:size]


def entries(data: Data) -> Iterator[Entry]:
    """Every entry in a run of containers, such as a library's `.nv_fatbin` section."""
    for container in containers(data):
        yield from container


def containers(data: Data) -> Iterator[tuple[Entry, ...]]:
    """The entries of each container. The driver loads one of them, or none if none fits."""
    start = 0
    while (start := _skip_padding(data, start)) < len(data):
        magic, _, header_size, size = _header(_CONTAINER, data, start, len(data))
        if magic != _MAGIC or header_size < _CONTAINER.size:
            raise MalformedError(f"there is no fatbin header at byte {start} of the GPU code")
        end = start + header_size + size
        if end > len(data):
            raise MalformedError(f"the fatbin at byte {start} of the GPU code is cut short")
        yield tuple(_entries(data, start + header_size, end))
        start = end


def _entries(data: Data, start: int, end: int) -> Iterator[Entry]:
    while start < end:
        fields = _header(_ENTRY, data, start, end)
        kind, header_size, padded_size, compressed_size, minor, major, sm, flags, unpacked = fields
        payload = start + header_size
        if header_size < _ENTRY.size or not compressed_size <= padded_size <= end - payload:
            raise MalformedError(f"the fatbin entry at byte {start} has impossible sizes")
        if kind in _KINDS:  # The other kinds, such as LTO's IR, are input for a linker.
            target = Target(sm, "a" if flags & _ONE_CHIP else "f" if flags & _ONE_FAMILY else "")
            size = compressed_size or padded_size
            yield Entry(_KINDS[kind], target, (major, minor), size, data, payload, flags, unpacked)
        start = payload + padded_size


def _header(layout: struct.Struct, data: Data, start: int, end: int) -> tuple[int, ...]:
    if start + layout.size > end:
        raise MalformedError(f"the fatbin header at byte {start} of the GPU code is cut short")
    return layout.unpack(data[start : start + layout.size])


def _skip_padding(data: Data, start: int) -> int:
    """The linker aligns each container with zeros."""
    while block := bytes(data[start : start + _PADDING_STEP]):
        rest = block.lstrip(b"\0")
        start += len(block) - len(rest)
        if rest:
            break
    return start
