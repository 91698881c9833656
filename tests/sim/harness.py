"""What the simulator's own tests share."""

from functools import cache
from pathlib import Path

from llmkern import Shim, sim
from llmkern.audit import fatbin
from llmkern.audit.library import gpu_code
from llmkern.build.simulator import build_for_simulator
from llmkern.project import plan
from llmkern.project.project import Project
from llmkern.project.request import Request
from llmkern.sim import cudart

PROJECT = Path(__file__).with_name("project")
probes = Shim("probes", [])


@cache
def _modules():
    project = Project.at(PROJECT)
    (variant,) = plan.variants_in(plan.plan(project.matrix, Request.parse(["12.9"], ["sm90"])))
    library = build_for_simulator(project, variant, "small", cudart.SOURCE)
    entries = fatbin.entries(gpu_code(library))
    return [entry.payload().decode() for entry in entries if entry.kind == "ptx"]


def run_small(kernel, *arguments, gpu=None, **shape):
    """Launch one of the project's `extern "C"` kernels on sm90."""
    (ptx,) = (text for text in _modules() if f".entry {kernel}(" in text)
    return sim.launch_ptx(gpu or sim.Gpu("sm90"), ptx, kernel, arguments, **shape)


def run_snippet(body, *arguments, sm="sm90", **shape):
    """Launch a few lines of PTX. Its 64-bit arguments are in %rd0 and up."""
    numbers = range(len(arguments))
    ptx = f"""
        .visible .entry snippet({", ".join(f".param .u64 p{i}" for i in numbers)}) {{
            .reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<9>; .reg .b64 %rd<9>;
            {"".join(f"ld.param.u64 %rd{i}, [p{i}];" for i in numbers)}
            {body}
        }}"""
    return sim.launch_ptx(sim.Gpu(sm), ptx, "snippet", arguments, **shape)
