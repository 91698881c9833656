"""Turning the wheel that a backend made into one that is checked, repaired, labelled and pinned."""

import re
from collections.abc import Sequence
from pathlib import Path

from packaging.tags import parse_tag
from packaging.utils import parse_wheel_filename

from llmkern.audit import elf
from llmkern.audit.contents import unpacked
from llmkern.audit.linkage import Linkage
from llmkern.audit.manylinux import oldest_tag
from llmkern.build import notices
from llmkern.build.extension import verify
from llmkern.build.extension.planning import Build
from llmkern.build.extension.recipe import Recipe
from llmkern.build.extension.repair import NvidiaWheel, Repairer
from llmkern.build.repack import dist_info, repack
from llmkern.project.identifier import labelled

_ANY_TORCH = re.compile(r"\nRequires-Dist: *torch *(?![\w.-])[^;\n]*$", re.I | re.M)


def finish(wheel: Path, recipe: Recipe, build: Build, repairer: Repairer) -> Path:
    """Return the wheel that takes the place of `wheel`."""
    name, version, _, _ = parse_wheel_filename(wheel.name)
    project, info = name.replace("-", "_"), dist_info(wheel)
    with unpacked(wheel) as contents:
        root, files = contents.root, list(filter(elf.is_library, contents.files))
        verify.has_gpu_code(files, build, recipe)
        libraries = repairer.repair(root, files, project)
        if build.torch:
            verify.has_torchs_symbols(files, build.torch, name)
        changes = {contents.name(library.path): library.path.read_bytes() for library in libraries}
        metadata, about = (
            (root / info / file).read_text("utf-8") for file in ("METADATA", "WHEEL")
        )

    new_version = labelled(str(version), build.id.label)
    metadata = _pinned(metadata, new_version, build, libraries)
    declared = notices.for_dist_info(notices.OF_COMPILERS, metadata.encode())
    changes |= {f"{info}/{file}": content for file, content in declared.items()}

    tag = "-".join([*wheel.name.split("-")[-3:-1], oldest_tag(libraries, floor="2.28")])
    lines = [line for line in about.splitlines() if line and not line.startswith("Tag:")]
    lines += sorted(f"Tag: {single}" for single in parse_tag(tag))
    changes[f"{info}/WHEEL"] = "\n".join([*lines, ""]).encode()

    finished = wheel.replace(wheel.with_name(f"{project}-{new_version}-{tag}.whl"))
    repack(finished, changes)
    return finished


def _pinned(metadata: str, version: str, build: Build, libraries: Sequence[Linkage]) -> str:
    """With that version, and requiring torch's release or else NVIDIA's libraries."""
    head, gap, body = metadata.partition("\n\n")
    if build.torch:
        verify.accepts(re.findall(r"^Requires-Dist: *(.*)", head, re.M), build.torch)
        head, required = _ANY_TORCH.sub("", head), [f"torch=={build.torch.release}.*"]
    else:
        wheels = (NvidiaWheel.holding(n, build.cuda) for user in libraries for n in user.needed)
        required = sorted({wheel.requirement for wheel in wheels if wheel})
    head = re.sub(r"^Version:.*", f"Version: {version}", head.rstrip("\n"), count=1, flags=re.M)
    return (
        "\n".join([head, *(f"Requires-Dist: {name}" for name in required)]) + (gap or "\n") + body
    )
