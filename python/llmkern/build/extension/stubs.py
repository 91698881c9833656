"""Libraries that have the names and symbols of real ones, and none of their code."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from llmkern.audit.linker import TORCH_ROOTS, Linker
from llmkern.audit.manylinux import Promise
from llmkern.build.extension.torches import Torch
from llmkern.runtime.machine import host_cpu
from llmkern.toolchain import cache
from llmkern.toolchain.process import open_log
from llmkern.toolchain.tools import Toolchain

# The oldest systems that torch itself runs on. The locked toolchains have their glibc.
PLATFORM = f"manylinux_2_28_{host_cpu()}"

_RUNTIMES = {"libstdc++.so.6": "libstdc++.a", "libgcc_s.so.1": "libgcc.a"}
_SYMBOL = re.compile(r" (\S+) (FUNC|OBJECT|TLS) .* \d+ (\S+)@@(\S+)$", re.M)
_SECTIONS = {
    "FUNC": (".text", "function"),
    "OBJECT": (".bss", "object"),
    "TLS": (".section .tbss", "tls_object"),
}

# With gcc 13 and later, <iostream> leaves it to a new libstdc++ to set up std::cout.
_STREAMS = """
#include <ios>
namespace std { __attribute__((visibility("hidden"))) void ios_base_library_init() {} }
static std::ios_base::Init streams __attribute__((init_priority(101)));
"""


def for_importing(torch: Torch, toolchain: Toolchain) -> Path:
    """A folder of the NVIDIA libraries that torch cannot be imported without, and does not find.

    setup.py imports torch and calls none of them, but for the CUDA runtime, which is the real one.
    """
    library = (torch.folder / "lib/libtorch_cuda.so").stat()
    entry = cache.supply(
        f"stubs-{torch.version}", torch.site, library.st_mtime_ns, library.st_size, toolchain.nvcc
    )

    def make() -> None:
        # Python brings the C++ runtime, which this machine need not have.
        real = {name: toolchain.gcc_file(name) for name in _RUNTIMES}
        for runtime in toolchain.cuda_folder("lib").glob("libcudart.so.??"):
            (entry / runtime.name).symlink_to(runtime)
            real[runtime.name] = runtime
        linker = Linker(fallback=real)
        roots = [torch.folder / "lib" / name for name in TORCH_ROOTS]
        found = [linker.resolve(root) for root in roots]
        unmet = [lack for resolution in found for lack in resolution.unmet]
        symbols = {u.name for u in unmet if u.kind == "symbol" and not re.match("_?Py", u.name)}
        code = "".join(f".globl {name}\n.type {name},%function\n{name}:\n" for name in symbols)
        _link(toolchain, entry / "libnvidia_stubs.so", f".text\n{code}ret\n", {})
        users = [user for resolution in found for user in resolution.libraries.values()]
        for name in {lack.name for lack in unmet if lack.kind == "library"}:
            versions = {v: () for user in users for v in user.needed_versions.get(name, ())}
            _link(toolchain, entry / name, "", versions, entry / "libnvidia_stubs.so")

    cache.fill(entry, make)
    return entry


def portable_runtime(toolchain: Toolchain) -> Path:
    """A folder to link with, which keeps a library from needing this gcc's new libstdc++.

    As with Red Hat's toolsets, what every manylinux system has is linked dynamically, so that the
    extension and torch share one runtime. Only what is newer is linked statically.
    """
    entry = cache.supply(f"cxx-{toolchain.cuda}", toolchain.cxx, PLATFORM, _STREAMS)
    promise = Promise.of(PLATFORM)
    assert promise

    def make() -> None:
        (entry / "streams.cpp").write_text(_STREAMS)
        archiver = toolchain.binutil("ar")
        with open_log() as log:
            log.run("Preparing libstdc++", [toolchain.cxx, "-fPIC", "-c", "streams.cpp"], cwd=entry)
            log.run("Preparing libstdc++", [archiver, "rc", "streams.a", "streams.o"], cwd=entry)
        for shared, static in _RUNTIMES.items():
            command: list[str | Path] = [
                toolchain.binutil("readelf"),
                "-W",
                "--dyn-syms",
                toolchain.gcc_file(shared),
            ]
            code, versions = list[str](), defaultdict(list)
            for size, kind, name, version in _SYMBOL.findall(
                subprocess.check_output(command, text=True)
            ):
                if promise.offers(version):
                    section, sort = _SECTIONS[kind]
                    code += section, f".globl {name}", f".type {name},%{sort}"
                    code += f".size {name},{size}", f"{name}: .zero {size}"
                    versions[version].append(name)
            _link(
                toolchain, entry / f"old-{shared}", "\n".join([*code, ""]), versions, soname=shared
            )
            inputs = entry / f"old-{shared}", entry / "streams.a", toolchain.gcc_file(static)
            script = "INPUT({})\n".format(" ".join(f'"{file}"' for file in inputs))
            (entry / shared.rpartition(".")[0]).write_text(script)

    cache.fill(entry, make)
    return entry


def _link(
    toolchain: Toolchain,
    library: Path,
    assembly: str,
    versions: Mapping[str, Iterable[str]],
    *needed: Path,
    soname: str = "",
) -> None:
    (source := Path(f"{library}.s")).write_text(assembly)
    options: Sequence[str] = f"-Wl,-soname,{soname or library.name}", "-Wl,-z,noexecstack"
    if versions:
        nodes = (f"{v} {{ {''.join(f'{n};' for n in names)} }};" for v, names in versions.items())
        Path(f"{library}.map").write_text("\n".join(nodes))
        options = *options, f"-Wl,--version-script={library.name}.map"
    command: list[str | Path] = [
        toolchain.cc,
        "-shared",
        "-nostdlib",
        source,
        *options,
        "-Wl,--no-as-needed",
        *needed,
    ]
    with open_log() as log:
        log.run(f"Making a stub of {library.name}", [*command, "-o", library], cwd=library.parent)
