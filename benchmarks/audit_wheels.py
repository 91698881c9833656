"""Holds `llmkern audit` against unzip plus cuobjdump: the same targets, in less time.

pip download --no-deps -d wheels vllm==0.10.2
python benchmarks/audit_wheels.py wheels/*.whl
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from cost import Cost

from llmkern.project.project import Project


def with_audit(wheel: Path, cost: Cost) -> dict[str, tuple[set[str], ...]]:
    report = json.loads(cost.run(sys.executable, "-m", "llmkern", "audit", wheel, "--json"))
    # cuobjdump's listing leaves out the suffix f.
    return {
        library["path"]: tuple({t.rstrip("f") for t in library[kind]} for kind in ("sass", "ptx"))
        for library in report["libraries"]
    }


def with_cuobjdump(wheel: Path, cuobjdump: Path, cost: Cost) -> dict[str, tuple[set[str], ...]]:
    targets = {}
    with tempfile.TemporaryDirectory() as folder:
        cost.run("unzip", "-q", wheel, "-d", folder)
        for library in Path(folder).rglob("*.so*"):
            listing = cost.run(
                cuobjdump, "--list-elf", "--list-ptx", library, stderr=subprocess.DEVNULL
            )
            targets[str(library.relative_to(folder))] = tuple(
                set(re.findall(rf"\.(sm_\d+a?)f?\.{kind}$", listing, re.M))
                for kind in ("cubin", "ptx")
            )
        cost.run("find", folder, "-mindepth", "1", "-delete")  # Audit's time includes this too.
    return targets


def main(wheels: list[Path]) -> int:
    project = Project.of_package("llmkern")
    newest = max(project.matrix.rows)
    cuobjdump = project.toolchain(newest).nvcc.with_name("cuobjdump")
    print(f"| Wheel | Size | Lists that agree | audit | unzip and cuobjdump {newest} |")
    print("|---|---|---|---|---|")
    differences = []
    for wheel in wheels:
        ours, theirs = Cost(), Cost()
        found, listed = with_audit(wheel, ours), with_cuobjdump(wheel, cuobjdump, theirs)
        differing = [path for path in listed if found.get(path) != listed[path]]
        differences += (f"{path}: {found.get(path)}, not {listed[path]}" for path in differing)
        name, size = " ".join(wheel.name.split("-")[:2]), wheel.stat().st_size / 1e6
        agreement = f"{len(listed) - len(differing)} of {len(listed)}"
        print(f"| {name} | {size:.0f} MB | {agreement} | {ours} | {theirs} |", flush=True)
    print(*differences, sep="\n")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main(list(map(Path, sys.argv[1:]))))
