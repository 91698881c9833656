"""The licences of what a build links in, as files for a wheel or an image and as metadata."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from email import message_from_bytes
from email.policy import EmailPolicy
from pathlib import Path

from packaging.version import Version

from llmkern.build.repack import dist_info
from llmkern.project.project import Project
from llmkern.runtime.manifest import Variant
from llmkern.toolchain import resources

FOLDER = "third-party"
_TEXTS = Path(__file__).with_name("licenses")
_FIRST_WITH_LICENSE_FILES = Version("2.4")


@dataclass(frozen=True)
class Notice:
    file: str
    spdx: str
    covers: str


TOOLKIT = Notice("llmkern.txt", "Apache-2.0", "llmkern's entry points and loader")
CUDART = Notice(
    "cuda-eula.txt",
    "LicenseRef-NVIDIA-CUDA-EULA",
    "NVIDIA's CUDA runtime, cudart, and CUDA's headers. The text is that of CUDA 12.9; the "
    "agreement of the CUDA version that was used applies",
)
CCCL = Notice(
    "cccl.txt",
    "Apache-2.0 WITH LLVM-exception AND BSD-3-Clause",
    "NVIDIA's CCCL (libcu++, CUB and Thrust), as far as the kernels include its headers",
)
GCC = Notice("gcc-runtime.txt", "GPL-3.0-or-later WITH GCC-exception-3.1", "libstdc++ and libgcc")
CUTLASS = Notice("cutlass.txt", "BSD-3-Clause", "NVIDIA's CUTLASS")
OF_COMPILERS = CUDART, CCCL, GCC  # What nvcc and gcc put into any library.


def for_variants(project: Project, variants: Sequence[Variant]) -> list[Notice]:
    """Those of a wheel with these variants, or with none."""
    return [
        *([] if project.holds_toolkit else [TOOLKIT]),
        *(OF_COMPILERS if variants else []),
        *([CUTLASS] if project.matrix.using_cutlass(variants) else []),
    ]


def files(notices: Sequence[Notice]) -> dict[str, bytes]:
    """Each licence's text, and a list of what each covers, by path in a folder of licences."""
    texts = {}
    for notice in notices:
        path = resources.root() / "LICENSE" if notice == TOOLKIT else _TEXTS / notice.file
        texts[f"{FOLDER}/{notice.file}"] = path.read_bytes()
    entries = (f"{notice.file} ({notice.spdx})\n  {notice.covers}.\n" for notice in notices)
    listing = "\n".join(["This software holds the following, under these licences.\n", *entries])
    return {f"{FOLDER}/NOTICE.txt": listing.encode(), **texts} if notices else {}


def write(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def expression(notices: Sequence[Notice], own: str = "") -> str:
    """The SPDX expression for software under the licence `own` that holds these too."""
    present = own.split(" AND ")
    terms = dict.fromkeys(term for notice in notices for term in notice.spdx.split(" AND "))
    first = [f"({own})" if " OR " in own else own] if own else []
    return " AND ".join([*first, *(term for term in terms if term not in present)])


def for_wheel(notices: Sequence[Notice], wheel: Path) -> dict[str, bytes]:
    """The changes with which `repack` gives `wheel` these notices."""
    info = dist_info(wheel)
    declared = for_dist_info(notices, zipfile.Path(wheel, f"{info}/METADATA").read_bytes())
    return {f"{info}/{name}": content for name, content in declared.items()}


def for_dist_info(notices: Sequence[Notice], metadata: bytes) -> dict[str, bytes]:
    """The files to put into a wheel's metadata folder, whose METADATA is `metadata` so far."""
    if not (texts := files(notices)):
        return {}
    head, _, description = metadata.partition(b"\n\n")
    policy = EmailPolicy(utf8=True, max_line_length=0, refold_source="none")
    fields = message_from_bytes(head.rstrip(b"\n") + b"\n", policy=policy)
    version = max(Version(fields["Metadata-Version"]), _FIRST_WITH_LICENSE_FILES)
    fields.replace_header("Metadata-Version", str(version))
    # An expression stands for the whole wheel, so there is none without the project's own licence.
    if own := fields["License-Expression"]:
        fields.replace_header("License-Expression", expression(notices, own))
    for name in texts:
        fields["License-File"] = name
    return {
        "METADATA": fields.as_bytes() + description,
        **{f"licenses/{name}": text for name, text in texts.items()},
    }
