"""The parts of an ELF file that an audit reads, with every size checked against the file's."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from llmkern.runtime.errors import MalformedError

_MAGIC = b"\x7fELF"
_OBJECT_FILE, _FOR_CUDA, _FOR_AMD_GPUS = 1, 190, 224
_WEAK_BINDING = 2
_PROCESSORS = {"386": "i686", "arm": "armv7l", "riscv": "riscv64", "s390": "s390x"}


@dataclass(frozen=True)
class Span:
    """Part of a file, read on demand: a section can be larger than we want to hold."""

    stream: IO[bytes]
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self.size)
        self.stream.seek(self.start + start)
        return self.stream.read(max(stop - start, 0))


class Symbol(NamedTuple):
    name: str
    defined: bool
    weak: bool


def is_elf(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


def is_library(path: Path) -> bool:
    """Whether a file is, or was before it was cut short, linked code for a CPU."""
    with path.open("rb") as stream:
        header = stream.read(20)
    if not header.startswith(_MAGIC):
        return path.suffix == ".so" and _MAGIC.startswith(header)
    kind, machine = (int.from_bytes(header[at : at + 2], "little") for at in (16, 18))
    return kind != _OBJECT_FILE and machine not in (_FOR_CUDA, _FOR_AMD_GPUS)


@contextmanager
def parsing() -> Iterator[None]:
    """pyelftools trusts its input, so damage surfaces as almost any built-in error."""
    try:
        yield
    except (
        *(ELFError, struct.error, ArithmeticError, AssertionError, AttributeError),
        *(LookupError, OSError, RecursionError, TypeError, ValueError),
    ) as error:
        raise MalformedError(f"its ELF structure is damaged or cut short ({error})") from error


@contextmanager
def opened(path: Path) -> Iterator["Elf"]:
    with parsing(), path.open("rb") as stream:
        yield Elf(stream)


class Elf:
    """Use within `parsing()`."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._size = stream.seek(0, io.SEEK_END)
        self._file: Any = ELFFile(stream)

    @property
    def processor(self) -> str:
        name = str(self._file["e_machine"]).removeprefix("EM_").lower()
        return _PROCESSORS.get(name, name) + "le" * (name == "ppc64" and self._file.little_endian)

    def segment_flags(self) -> dict[str, int]:
        return {segment["p_type"]: segment["p_flags"] for segment in self._file.iter_segments()}

    def sections(self, kind: str | None = None) -> Iterator[Any]:
        return self._file.iter_sections(kind)  # type: ignore[no-any-return]

    def content(self, section: Any) -> Span:
        size = 0 if section["sh_type"] == "SHT_NOBITS" else section["sh_size"]
        if size and section["sh_offset"] + size > self._size:
            raise MalformedError(f"its section {section.name} is cut short")
        return Span(self._file.stream, section["sh_offset"], size)

    def symbols(self, table: Any) -> Iterator[Symbol]:
        # pyelftools takes seconds over the 100,000 symbols of a large library.
        order = "<" if self._file.little_endian else ">"
        layout = order + ("IBxH16x" if self._file.elfclass == 64 else "I8xBxH")
        names = self.content(table.stringtable)[:]
        for start, info, section in struct.iter_unpack(layout, self.content(table)[:]):
            yield Symbol(name_at(names, start), section != 0, info >> 4 == _WEAK_BINDING)


def name_at(strings: bytes, start: int) -> str:
    return strings[start : strings.index(0, start)].decode(errors="replace")
