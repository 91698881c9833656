"""What the dynamic loader reads of one library: what it needs, and what it offers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from llmkern.audit import elf

FATBIN_SECTION = ".nv_fatbin"
# A mangled name that mentions the namespace c10, at or torch. The stable ABI's names are C.
TORCH_CXX_SYMBOL = re.compile(r"_Z\w*?N[KR]?(?:3c10|2at|5torch)\d")
TORCH_SYMBOL = re.compile(rf"{TORCH_CXX_SYMBOL.pattern}|_Z\w*?THP|THP|(?:aoti_)?torch_")
TORCH_LIBRARY = re.compile(r"lib(?:torch|c10)(?:_cpu|_cuda(?:_cu|_cpp)?|_hip|_python)?\.so$")
DRIVER_SYMBOL = re.compile(r"cu(?!File)[A-Z]|nvml[A-Z]")
DRIVER_LIBRARY = re.compile(r"lib(?:cuda|nvcuvid|nvidia-[\w-]+)\.so")
# The groups are the library's name and the number in its soname. auditwheel adds a hash between.
CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas(?:Lt)?|cudnn\w*|cufftw?|cufile|cupti|curand|cusolver(?:Mg)?|cusparse(?:Lt)?"
    r"|nccl|npp[a-z]+|nvJitLink|nvToolsExt|nvjpeg|nvrtc|nvshmem_host)(?:[-.]\w{8})?\.so\.(\d+)"
)

_MAX_VERSIONS = 256  # A damaged version table can be a loop.
_GLIBC_FEATURES = {"GLIBC_ABI_DT_RELR": "GLIBC_2.36"}
_EXECUTE = 1  # In a segment's flags.


@dataclass(frozen=True)
class Linkage:
    path: Path
    processor: str  # As wheel tags spell it, such as x86_64.
    is_program: bool
    has_gpu_code: bool
    wants_executable_stack: bool
    soname: str
    needed: tuple[str, ...]  # The libraries that it links.
    rpath: tuple[str, ...]  # Searched before LD_LIBRARY_PATH, and for its libraries' needs too.
    runpath: tuple[str, ...]  # Searched after LD_LIBRARY_PATH.
    needed_versions: Mapping[str, tuple[str, ...]]  # Such as GLIBC_2.28, for each library.
    versions: frozenset[str]  # Those that it offers.

    @classmethod
    def read(cls, path: Path) -> "Linkage":
        tags: dict[str, list[str]] = {"soname": [], "needed": [], "rpath": [], "runpath": []}
        needed_versions = {}
        versions: set[str] = set()
        with elf.opened(path) as file:
            sections = list(file.sections())
            for section in sections:
                if section["sh_type"] == "SHT_DYNAMIC":
                    for tag in section.iter_tags():
                        for name in tags.keys() & vars(tag):
                            tags[name].append(getattr(tag, name))
                elif section["sh_type"] == "SHT_GNU_verneed":
                    for library, names in islice(section.iter_versions(), _MAX_VERSIONS):
                        wanted = islice(names, _MAX_VERSIONS)
                        needed_versions[library.name] = tuple(name.name for name in wanted)
                elif section["sh_type"] == "SHT_GNU_verdef":
                    for _, names in islice(section.iter_versions(), _MAX_VERSIONS):
                        versions.update(name.name for name in islice(names, 1))
            flags = file.segment_flags()
            processor = file.processor
        # For a library that does not say, glibc on x86 assumes the worst.
        stack = flags.get("PT_GNU_STACK", _EXECUTE if processor in ("x86_64", "i686") else 0)
        rpath, runpath = (
            tuple(folder for folders in tags[name] for folder in folders.split(":"))
            for name in ("rpath", "runpath")
        )
        return cls(
            path=path,
            processor=processor,
            is_program="PT_INTERP" in flags or "PT_DYNAMIC" not in flags,
            has_gpu_code=any(section.name == FATBIN_SECTION for section in sections),
            wants_executable_stack=bool(stack & _EXECUTE),
            soname="".join(tags["soname"][:1]),
            needed=tuple(tags["needed"]),
            rpath=rpath,
            runpath=runpath,
            needed_versions=needed_versions,
            versions=frozenset(versions),
        )

    @property
    def glibc(self) -> str:
        """The oldest glibc that can load it; empty if it uses none."""
        names = (name for names in self.needed_versions.values() for name in names)
        found = (re.fullmatch(r"GLIBC_(\d+(?:\.\d+)+)", _GLIBC_FEATURES.get(n, n)) for n in names)
        numbers = (tuple(map(int, match[1].split("."))) for match in found if match)
        return ".".join(map(str, max(numbers, default=())))

    @property
    def cuda_major(self) -> int | None:
        """That of the CUDA runtime that it links dynamically."""
        found = (CUDA_LIBRARY.match(name) for name in self.needed)
        return next((int(match[2]) for match in found if match and match[1] == "cudart"), None)

    @property
    def calls_cuda(self) -> bool:
        return any(CUDA_LIBRARY.match(name) or DRIVER_LIBRARY.match(name) for name in self.needed)

    @property
    def needs_torch(self) -> bool:
        return any(map(TORCH_LIBRARY.match, self.needed))

    @property
    def imports(self) -> frozenset[str]:
        """The symbols that it cannot load without."""
        return self._symbols[0]

    @property
    def exports(self) -> frozenset[str]:
        return self._symbols[1]

    @property
    def is_python_module(self) -> bool:
        return f"PyInit_{self.path.name.partition('.')[0]}" in self.exports

    @cached_property
    def _symbols(self) -> tuple[frozenset[str], frozenset[str]]:
        """Read on first use, since they take longer than all the rest."""
        with elf.opened(self.path) as file:
            symbols = [s for table in file.sections("SHT_DYNSYM") for s in file.symbols(table)]
        return (
            frozenset(s.name for s in symbols if s.name and not (s.defined or s.weak)),
            frozenset(s.name for s in symbols if s.defined),
        )


def readable(symbol: str) -> str:
    """A function's qualified name, without template arguments or parameters."""
    names = []
    position = len(prefix[0]) if (prefix := re.match("_Z(?:T[VIS])?N?K?", symbol)) else len(symbol)
    while length := re.match(r"L?([0-9]{1,4})", symbol[position : position + 5]):
        start = position + length.end()
        position = start + int(length[1])
        names.append(symbol[start:position])
    return "::".join(name for name in names if not name.startswith("_GLOBAL__N")) or symbol
