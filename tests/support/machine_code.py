"""A kernel family's machine code, and what the compiler said about it."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from llmkern.build.simulator import MESSAGES_FILE, build_for_simulator
from llmkern.project import plan
from llmkern.project.project import Project
from llmkern.runtime.targets import CudaVersion, Target
from llmkern.sim import cudart

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(.*?);", re.MULTILINE)


@dataclass(frozen=True)
class Compiled:
    """The simulator's library, which has the very objects that a wheel has."""

    library: Path
    tools: Path

    @classmethod
    def of(cls, variant, family):
        cuda, sm = variant.split("-")
        project = Project.of_package("llmkern")
        planned = plan.variant_for(project.matrix, Target.parse(sm), CudaVersion.parse(cuda))
        library = build_for_simulator(project, planned, family, cudart.SOURCE)
        return cls(library, project.toolchain(planned.cuda).nvcc.parent)

    @property
    def messages(self):
        return self.library.with_name(MESSAGES_FILE).read_text()

    def kernels(self):
        """The instructions of each, by its mangled name."""
        _, *parts = re.split(r"Function : (\S+)", self.cuobjdump("-sass"))
        assert parts
        return dict(zip(parts[::2], map(instructions, parts[1::2]), strict=True))

    def cuobjdump(self, *options):
        command = [self.tools / "cuobjdump", *options, self.library]
        return subprocess.check_output(command, env={"PATH": str(self.tools)}, text=True)


def instructions(sass):
    """The address and the text of each."""
    return [(int(address, 16), text) for address, text in _INSTRUCTION.findall(sass)]
