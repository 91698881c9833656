"""One run of doctor: which machine, against what."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from llmkern.doctor import machine_file, subject
from llmkern.doctor.diagnosis import Diagnosis
from llmkern.doctor.examination import Examination, diagnose, examine, try_install
from llmkern.project.request import Request
from llmkern.runtime.errors import RequestError


def consult(
    *,
    saved: Path | None = None,
    wheel: Path | None = None,
    request: Request | None = None,
    package: str | None = None,
    save_to: Path | None = None,
    run_kernels: bool = True,
    try_neighbours: bool = True,
    timeout: float = 30,
) -> Diagnosis:
    """Judge this machine or a `saved` one against the install, a `wheel` or a planned build."""
    if wheel and request:
        raise RequestError(
            "--wheel contradicts --cuda and --arch.", fix="Give a wheel or a planned build."
        )
    if saved:
        examination = Examination(machine_file.read(saved), None, [])
    else:
        examination = examine(timeout, try_neighbours=try_neighbours)
    if save_to:
        machine_file.save(examination.machine, save_to)

    with ExitStack() as stack:
        if wheel:
            judged = stack.enter_context(subject.wheel(wheel))
        elif request:
            judged = subject.planned(request, examination.machine, package)
        else:
            judged = subject.installed(package)
        if saved:  # A variable that is set here says nothing of that machine.
            judged = replace(judged, package=replace(judged.package, forced=""))
        diagnosis = diagnose(examination, judged)

    if saved or wheel or request:
        return diagnosis
    return try_install(diagnosis, timeout, run_kernels=run_kernels)
