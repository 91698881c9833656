"""Turning the wheel that a backend made into one that installs and loads on other machines."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.utils import parse_wheel_filename

from llmkern.audit import elf
from llmkern.audit.contents import unpacked
from llmkern.audit.linkage import CUDA_LIBRARY, DRIVER_LIBRARY, Linkage
from llmkern.audit.manylinux import Promise, oldest_tag
from llmkern.build import notices
from llmkern.build.extension import stubs, verify
from llmkern.build.extension.planning import Build
from llmkern.build.extension.recipe import on_torch
from llmkern.build.repack import dist_info, repack
from llmkern.project.identifier import labelled
from llmkern.runtime.errors import BuildError
from llmkern.toolchain.process import Log
from llmkern.toolchain.tools import Toolchain

# NVIDIA's wheels go by these names, where the library's differs.
_NVIDIA_NAMES = {
    "cudart": "cuda_runtime",
    "cublasLt": "cublas",
    "cufftw": "cufft",
    "cusolverMg": "cusolver",
    "nvrtc": "cuda_nvrtc",
    "nvJitLink": "nvjitlink",
    "nvToolsExt": "nvtx",
}


@dataclass(frozen=True)
class Finisher:
    build: Build
    toolchain: Toolchain
    patchelf: Path
    search: Sequence[Path]  # Folders with libraries that the user supplied.
    log: Log

    def finish(self, wheel: Path) -> Path:
        """Check and repair `wheel`, and return the wheel that takes its place."""
        name, version, _, tags = parse_wheel_filename(wheel.name)
        project = name.replace("-", "_")
        with unpacked(wheel) as contents:
            root = contents.root
            files = list(filter(elf.is_library, contents.files))
            verify.has_gpu_code(files, self.build, name)
            libraries = {file: Linkage.read(file) for file in files}
            libraries |= self._bundle(list(libraries.values()), root / f"{project}.libs")
            for library in libraries.values():
                self._point_at_needs(library, libraries, root)
            if torch := self.build.torch:
                verify.has_torchs_symbols(files, torch, name)
            platform = oldest_tag(libraries.values(), floor="2.28")
            changes = {str(file.relative_to(root)): file.read_bytes() for file in libraries}
            info = dist_info(wheel)
            metadata, description = ((root / info / f).read_bytes() for f in ("METADATA", "WHEEL"))

        new_version = labelled(str(version), self.build.id.label)
        metadata = self._metadata(metadata, new_version, list(libraries.values()))
        linked_in = notices.for_dist_info(notices.OF_COMPILERS, metadata)
        changes |= {f"{info}/{file}": content for file, content in linked_in.items()}
        python, abi = ({getattr(tag, part) for tag in tags} for part in ("interpreter", "abi"))
        lines = [f"Tag: {p}-{a}-{platform}\n" for p in sorted(python) for a in sorted(abi)]
        untagged = re.sub(rb"^Tag:.*\n", b"", description.rstrip() + b"\n", flags=re.M)
        changes[f"{info}/WHEEL"] = untagged + "".join(lines).encode()
        tag = "-".join([".".join(sorted(python)), ".".join(sorted(abi)), platform])
        finished = wheel.replace(wheel.with_name(f"{project}-{new_version}-{tag}.whl"))
        repack(finished, changes)
        return finished

    def _bundle(self, libraries: list[Linkage], folder: Path) -> dict[Path, Linkage]:
        """Copy in what the libraries need and nothing else supplies, such as libgomp."""
        bundled = {}
        for library in libraries:
            for name in library.needed:
                if self._is_supplied(name) or any(name == held.path.name for held in libraries):
                    continue
                places = *(place / name for place in self.search), self.toolchain.gcc_file(name)
                if not (found := next(filter(Path.is_file, places), None)):
                    raise BuildError(
                        f"{library.path.name} needs {name}, which is not in the wheel, in torch "
                        "or on every Linux, so the wheel would not load.",
                        fix="Give its folder with `--env LIBRARY_PATH=DIR`, and it is bundled.",
                    )
                folder.mkdir(exist_ok=True)
                copy = Path(shutil.copyfile(found, folder / name))
                bundled[copy] = Linkage.read(copy)
                libraries.append(bundled[copy])
        return bundled

    def _is_supplied(self, name: str) -> bool:
        promise = Promise.of(stubs.PLATFORM)
        is_nvidias = CUDA_LIBRARY.match(name) or DRIVER_LIBRARY.match(name)
        return bool(is_nvidias or self._is_torchs(name) or (promise and promise.allows(name)))

    def _is_torchs(self, name: str) -> bool:
        return bool(self.build.torch and (self.build.torch.folder / "lib" / name).exists())

    def _point_at_needs(self, library: Linkage, held: Mapping[Path, Linkage], root: Path) -> None:
        """Replace the build's folders in the library's search path with those it will have."""
        folders = []
        for name in library.needed:
            beside = sorted(
                (f for f in held if f.name == name), key=lambda f: f.parent != library.path.parent
            )
            folders += [_installed(file.parent, root) for file in beside[:1]]
            folders += [PurePosixPath("torch/lib")] if self._is_torchs(name) else []
            folders += [folder for _, folder in self._nvidia_wheel(name)]
        home = _installed(library.path.parent, root)
        old = library.runpath or library.rpath
        new = [folder for folder in old if folder.startswith(("$ORIGIN", "${ORIGIN}"))]
        new += (f"$ORIGIN/{os.path.relpath(f'/{folder}', f'/{home}')}" for folder in folders)
        if (path := tuple(dict.fromkeys(new))) != old:
            change = (
                ["--force-rpath", "--set-rpath", ":".join(path)] if path else ["--remove-rpath"]
            )
            self.log.run("Setting a library's RPATH", [self.patchelf, *change, library.path])

    def _nvidia_wheel(self, library: str) -> Iterator[tuple[str, PurePosixPath]]:
        """The requirement that brings one of NVIDIA's libraries, and the folder that it is in."""
        if match := CUDA_LIBRARY.match(library):
            name, cuda = _NVIDIA_NAMES.get(match[1], match[1]), self.build.cuda
            package = f"nvidia-{name.replace('_', '-')}"
            if name in ("cudnn", "nccl") or cuda.major == 12:
                yield f"{package}-cu{cuda.major}", PurePosixPath("nvidia", name, "lib")
            else:
                yield f"{package}=={match[2]}.*", PurePosixPath("nvidia", f"cu{cuda.major}", "lib")

    def _metadata(self, metadata: bytes, version: str, libraries: Sequence[Linkage]) -> bytes:
        """With the labelled version, and requiring torch's release or else NVIDIA's libraries."""
        head, gap, body = metadata.decode().replace("\r\n", "\n").partition("\n\n")
        if torch := self.build.torch:
            verify.accepts(on_torch(re.findall(r"^Requires-Dist: *(.*)", head, re.M)), torch)
            head = re.sub(r"(?i)\nRequires-Dist: *torch *(?![\w.-])[^;\n]*$", "", head, flags=re.M)
            required = [f"torch=={torch.release}.*"]
        else:
            names = (name for library in libraries for name in library.needed)
            required = sorted({needed for name in names for needed, _ in self._nvidia_wheel(name)})
        head = re.sub(r"^Version:.*", f"Version: {version}", head.rstrip("\n"), count=1, flags=re.M)
        lines = [head, *(f"Requires-Dist: {needed}" for needed in required)]
        return ("\n".join(lines) + (gap or "\n") + body).encode()


def _installed(folder: Path, root: Path) -> PurePosixPath:
    """Where a folder of the wheel goes, from site-packages."""
    inside = folder.relative_to(root).as_posix()
    return PurePosixPath(re.sub(r"^[^/]+\.data/(plat|pure)lib/?", "", inside))
