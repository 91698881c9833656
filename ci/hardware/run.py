#!/usr/bin/env python3
"""Test and measure llmkern's kernels on this machine's GPU.

    ./run --steps smoke,tests --out results

It needs torch and NumPy, and neither uses the network nor installs anything. Send back the folder
of results: it has summary.txt, each step's log, and the figures.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

FOLDER = Path(__file__).resolve().parent
STEP_SECONDS = 530  # With the grace below, no step takes more than 9 minutes.
GRACE_SECONDS = 5
HANG_SECONDS = 60  # Of one test. The sanitizers allow three times that.
GIB_PER_WORKER = 5
GENERATION_GIB, GENERATION_SECONDS = 40, 70

# In the order in which they run, each with its share of a --budget.
SHARES = {"smoke": 2, "doctor": 1, "tests": 4, "sanitizers": 4, "bench": 9}


class StepFailedError(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    gib: int  # Of the GPU. It is 0 in a rehearsal.
    site: Path  # Where the packages are unpacked.

    @property
    def workers(self) -> int:
        cores = min(len(os.sched_getaffinity(0)), 16)
        return max(min(cores, self.gib // GIB_PER_WORKER), 1)


@dataclass(frozen=True)
class Step:
    """Each of the steps is a method, which may return a note for the summary."""

    machine: Machine
    out: Path
    log: Path
    deadline: float

    def smoke(self) -> None:
        self._pytest("tests/kernels/test_smoke.py")

    def doctor(self) -> None:
        saved = self.out / "machine.json"
        # Without a GPU, doctor has something to report.
        fine = (0,) if self.machine.gib else (0, 1)
        self._python("-m", "llmkern", "doctor", f"--save={saved}", fine=fine)
        if not saved.exists():
            raise StepFailedError("it saved no machine file")

    def tests(self) -> None:
        self._pytest("tests", "--deselect=tests/kernels/test_smoke.py")

    def sanitizers(self) -> str | None:
        """On the smoke cases, which launch every kernel and capture no graph."""
        home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{home}/bin")
        if not (self.machine.gib and program):
            return "not run: it needs a GPU and the CUDA toolkit's compute-sanitizer"
        failures = []
        for tool in "memcheck", "synccheck", "racecheck":
            sanitizer = [program, f"--tool={tool}", "--error-exitcode=1", "--target-processes=all"]
            try:
                self._pytest(
                    "tests/kernels/test_smoke.py",
                    under=[*sanitizer, "--kernel-name=kns=llmkern"],
                    hang_seconds=3 * HANG_SECONDS,
                    PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # Gives each tensor bounds of its own.
                )
            except StepFailedError as failure:
                failures.append(f"{tool} {failure}")
        if failures:
            raise StepFailedError("; ".join(failures))
        return None

    def bench(self) -> str | None:
        fits_model = self.machine.gib >= GENERATION_GIB and find_spec("transformers")
        generates = fits_model and self._seconds_left() > 3 * GENERATION_SECONDS
        budget = self._seconds_left() - 2 * GRACE_SECONDS - (GENERATION_SECONDS if generates else 0)
        options = [f"--budget={max(int(budget), 1)}", f"--save={self.out / 'latest.json'}"]
        options += [] if self.machine.gib else ["--rehearse=cpu", "--no-compiled"]
        self._python("-m", "llmkern", "bench", *options)
        if not generates:
            return "passed, without the whole model: it needs transformers, 40 GiB and more time"
        self._python("benchmarks/generation.py", f"--save={self.out / 'generation.json'}")
        return None

    def _seconds_left(self) -> float:
        return self.deadline - monotonic()

    def _pytest(
        self,
        *selection: str,
        under: list[str] | None = None,
        hang_seconds: int = HANG_SECONDS,
        **variables: str,
    ) -> None:
        options = (
            f"--places={'gpu' if self.machine.gib else 'cpu'}",
            *("-p", "xdist.plugin", "-p", "no:cacheprovider"),
            f"--numprocesses={self.machine.workers}",
            "--dist=worksteal",
            "--max-worker-restart=100",
            f"--override-ini=faulthandler_timeout={hang_seconds}",
            "--override-ini=faulthandler_exit_on_timeout=true",
            "-Wdefault",  # That machine's torch may warn of things that ours does not.
            *("--verbose", "--tb=short", "-rfEs", "--durations=10"),
        )
        with tempfile.TemporaryDirectory() as lost:
            variables |= {"LLMKERN_LOST_TESTS": lost, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
            variables |= {"OMP_NUM_THREADS": "1"}
            self._python("-m", "pytest", *options, *selection, under=under, variables=variables)

    def _python(
        self,
        *arguments: str,
        under: list[str] | None = None,
        variables: dict[str, str] | None = None,
        fine: tuple[int, ...] = (0,),
    ) -> None:
        command = [*(under or ()), sys.executable, *arguments]
        paths = filter(None, (str(self.machine.site), os.environ.get("PYTHONPATH")))
        own = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        if self._seconds_left() <= 0:
            raise StepFailedError("ran out of time")
        with self.log.open("a") as log:
            print("$", *command, file=log, flush=True)
            process = subprocess.Popen(
                command,
                cwd=FOLDER,
                env=os.environ | own | (variables or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            if (status := process.wait(self._seconds_left())) not in fine:
                raise StepFailedError(f"ended with status {status}")
        except subprocess.TimeoutExpired:
            raise StepFailedError("ran out of time") from None
        finally:
            end(process)


def end(process: subprocess.Popen[bytes]) -> None:
    """With all its children. An interrupted pytest still reports its failures."""
    for how in signal.SIGINT, signal.SIGKILL:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, how)
            process.wait(GRACE_SECONDS)


def parse_arguments() -> argparse.Namespace:
    def steps(text: str) -> list[str]:
        names = set(text.lower().replace(",", " ").split())
        if not names or names - SHARES.keys():
            raise argparse.ArgumentTypeError(f"choose among {', '.join(SHARES)}, not {text!r}")
        return [name for name in SHARES if name in names]

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=steps, default=list(SHARES), help=f"some of {','.join(SHARES)}")
    add("--budget", type=int, metavar="SECONDS", help="for all steps; each has 9 minutes at most")
    add("--out", type=Path, default=Path("gpu-results"), help="default: gpu-results")
    add("--rehearse", action="store_true", help="try the folder out on the CPU, with no GPU")
    arguments = parser.parse_args()
    if arguments.budget is not None and arguments.budget < 1:
        parser.error("--budget takes a number of seconds from 1")
    return arguments


def gpu_gib() -> int:
    """Asked in a child, so that this process keeps no hold on the GPU."""
    question = "import torch; print(torch.cuda.get_device_properties(0).total_memory >> 30)"
    answer = subprocess.run([sys.executable, "-c", question], capture_output=True, text=True)
    if answer.returncode:
        sys.exit(
            f"Error: torch cannot use a GPU here: {answer.stderr.strip().splitlines()[-1]}\n"
            "Fix: use a Python whose torch is a CUDA build, or pass --rehearse to try the CPU."
        )
    return int(answer.stdout.split()[-1])


def unpack(site: Path) -> None:
    (archive,) = FOLDER.glob("packages-python*.zip")
    packed, own = archive.stem.removeprefix("packages-python"), "{}.{}".format(*sys.version_info)
    if packed != own:
        sys.exit(
            f"Error: this folder is for Python {packed}, and {sys.executable} is {own}.\n"
            f"Fix: run `python{packed} {FOLDER / 'run'}`, or pack it again with --python {own}."
        )
    if missing := [name for name in ("torch", "numpy") if not find_spec(name)]:
        sys.exit(f"Error: {sys.executable} lacks {' and '.join(missing)}.\nFix: install that.")
    shutil.unpack_archive(archive, site)


def run_step(name: str, machine: Machine, out: Path, seconds: float) -> bool:
    """Adds its line to the summary, which so keeps the steps of earlier runs."""
    start, log = monotonic(), out / f"{name}.log"
    log.write_text("")
    try:
        verdict = getattr(Step(machine, out, log, start + seconds), name)() or "passed"
    except StepFailedError as failure:
        verdict = f"FAILED: {failure}; see {log.name}"
    lines = [f"{name:<11} {verdict} ({monotonic() - start:.0f} s)"]
    if not machine.gib:
        lines[0] += " in a rehearsal on the CPU"
    for line in log.read_text(errors="replace").splitlines():
        if line.startswith(("FAILED ", "ERROR ")) or (line.startswith("==") and " in " in line):
            lines.append(f"  {line.strip('= ')[:200]}")
    with (out / "summary.txt").open("a") as summary:
        for file in summary, sys.stdout:
            print(*lines, sep="\n", file=file, flush=True)
    return not verdict.startswith("FAILED")


def main() -> None:
    arguments = parse_arguments()
    deadline = monotonic() + (arguments.budget or float("inf"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as site:
        unpack(Path(site))
        machine = Machine(0 if arguments.rehearse else gpu_gib(), Path(site))
        out = arguments.out.resolve()
        out.mkdir(parents=True, exist_ok=True)
        passed = True
        for index, name in enumerate(arguments.steps):
            # Time that a step does not use passes on to the later ones.
            share = SHARES[name] / sum(SHARES[later] for later in arguments.steps[index:])
            seconds = min((deadline - monotonic()) * share, STEP_SECONDS)
            passed &= run_step(name, machine, out, seconds)
    print(f"The results are in {out}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
