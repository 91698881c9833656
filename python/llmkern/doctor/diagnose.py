"""One run of doctor. All that could hang or crash happens in child processes."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

from llmkern.audit.findings import Finding, gravest_first
from llmkern.doctor import imports, judged, machine_file, self_test
from llmkern.doctor.collect_env import Answers
from llmkern.doctor.diagnosis import Diagnosis, judge
from llmkern.doctor.environment import Environment
from llmkern.doctor.files import Files
from llmkern.doctor.optional import OptionalPackage
from llmkern.project.request import Request
from llmkern.runtime.errors import RequestError
from llmkern.runtime.installed import has_variants, hidden_copy, shadowing
from llmkern.runtime.machine import Machine, probe_in_child

_SELF_TEST_TIMEOUTS = 4  # It imports torch, starts CUDA and loads kernels.
_SELF_TESTS_AT_ONCE = 4


def diagnose(
    *,
    saved: Path | None = None,
    answers: Answers | None = None,
    wheel: Path | None = None,
    request: Request | None = None,
    package: str | None = None,
    save_to: Path | None = None,
    run_kernels: bool = True,
    optional: Sequence[OptionalPackage] = (),
    timeout: float = 30,
) -> Diagnosis:
    """Judge this machine or a `saved` one against the install, a `wheel` or a planned build."""
    if wheel and request:
        raise RequestError(
            "--wheel contradicts --cuda and --arch.", fix="Give a wheel or a planned build."
        )
    if saved:
        machine, broken = machine_file.load(saved, answers or Answers())
    elif answers:
        raise RequestError("--gpu and --driver complete a report.", fix="Give it with --machine.")
    else:
        machine, broken = this_machine(optional, timeout)
    if save_to:
        machine_file.save(machine, save_to)

    with ExitStack() as stack:
        if wheel:
            kernels = stack.enter_context(judged.wheel(wheel))
        elif request:
            kernels = judged.planned(request, machine, package)
        else:
            kernels = judged.installed(package)
        if saved:  # A variable that is set here says nothing of that machine.
            kernels = replace(kernels, package=replace(kernels.package, forced=""))
        diagnosis = judge(machine, kernels, broken)

    if saved or wheel or request:
        return diagnosis
    return try_install(diagnosis, timeout, run_kernels=run_kernels)


def this_machine(
    optional: Iterable[OptionalPackage], timeout: float
) -> tuple[Machine, list[Finding]]:
    """The machine, and the findings about its Python environment."""
    with ThreadPoolExecutor() as pool:
        hardware = pool.submit(probe_in_child, timeout)
        torch = pool.submit(imports.ask, "describe_torch", timeout=timeout)
        files = Files()
        machine = replace(hardware.result(), torch=torch.result().torch)
        environment = Environment(files, machine, torch.result(), timeout)
        false = {package.name: pool.submit(package.finding, environment) for package in optional}
        broken = environment.findings()
    named = {name for package in broken if broken[package] for name in package.packages}
    findings = [*environment.about_torch(), *chain(*broken.values())]
    findings += filter(None, (false[name].result() for name in false if name not in named))
    return machine, findings


def _shadowing(package: str, timeout: float) -> Finding | None:
    for found in map(Path, imports.ask("locate", package, timeout=timeout).places):
        if hidden := hidden_copy(found):
            loses_kernels = has_variants(hidden) and not has_variants(found)
            return Finding.of(shadowing(found, hidden), "error" if loses_kernels else "warning")
    return None


def try_install(diagnosis: Diagnosis, timeout: float, *, run_kernels: bool) -> Diagnosis:
    """See that Python finds the install that was judged and, if nothing forbids it, run it."""
    package = diagnosis.judged.package.name
    if shadow := _shadowing(package, timeout):
        others = [finding for finding in diagnosis.findings if finding.code != shadow.code]
        return replace(diagnosis, findings=gravest_first([shadow, *others]))
    if not (run_kernels and diagnosis.torch_works):
        return diagnosis

    def test(device: int) -> self_test.Outcome:
        kernels = diagnosis.gpus[device].kernels
        return self_test.run(package, f"cuda:{device}", kernels, _SELF_TEST_TIMEOUTS * timeout)

    with ThreadPoolExecutor(_SELF_TESTS_AT_ONCE) as pool:
        outcomes = list(pool.map(test, range(len(diagnosis.gpus))))
    gpus = [
        replace(
            report, self_test=dict.fromkeys(done.passed, True) | dict.fromkeys(done.failed, False)
        )
        for report, done in zip(diagnosis.gpus, outcomes, strict=True)
    ]
    failures = [finding for outcome in outcomes for finding in outcome.failed.values()]
    return replace(diagnosis, gpus=gpus, findings=gravest_first([*diagnosis.findings, *failures]))
