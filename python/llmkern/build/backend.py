"""The PEP 517 backend: `pip wheel . -C cuda=12.2 -C arch=sm80`.

With no setting, the wheel holds no kernels. Settings with a dot go to scikit-build-core.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from scikit_build_core.build import build_sdist as build_sdist

from llmkern.build import wheel
from llmkern.build.order import Order
from llmkern.build.packer import Settings, packer
from llmkern.project.project import Project
from llmkern.project.request import Request
from llmkern.runtime.errors import RequestError
from llmkern.toolchain import display
from llmkern.toolchain.provision import RATTLER

_OURS = "cuda", "arch", "toolchain", "cutlass", "jobs"


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    with _reading(config_settings) as (order, _):
        return [RATTLER] if order.needs_download() else []


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    with (
        _reading(config_settings) as (order, others),
        packer(order.project, wheel.label(order), others) as packing,
    ):
        return packing.write_metadata(Path(metadata_directory))


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _build(wheel_directory, config_settings, editable=False)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _build(wheel_directory, config_settings, editable=True)


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def _build(out: str, settings: Settings | None, *, editable: bool) -> str:
    with _reading(settings) as (order, others):
        if order.rows:
            order.announce()
        return wheel.build_wheel(order, Path(out), others, editable=editable).name


@contextmanager
def _reading(settings: Settings | None) -> Iterator[tuple[Order, Settings]]:
    """The order, and the settings that are not ours. Our errors end the hook with no traceback."""
    with display.exiting_on_error():
        others = {key: value for key, value in (settings or {}).items() if "." in key}
        ours: dict[str, list[str]] = {}
        for key, value in (settings or {}).items():
            if key not in others:
                ours.setdefault(_known(key), []).extend(
                    [value] if isinstance(value, str) else value
                )
        yield _order(ours), others


def _known(key: str) -> str:
    if (name := key.lower().lstrip("-")) in _OURS:
        return name
    close = get_close_matches(name, _OURS, n=1)
    raise RequestError(
        f"There is no build setting {key!r}.",
        fix=f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(_OURS)}.",
    )


def _order(settings: dict[str, list[str]]) -> Order:
    project = Project.at(Path.cwd())
    if not settings.keys() - {"jobs"}:
        return Order(project)
    last = {key: values[-1] for key, values in settings.items()}
    return Order.place(
        project,
        Request.parse(settings.get("cuda", ()), settings.get("arch", ())),
        toolchain=last.get("toolchain", "locked"),
        cutlass=Path(last["cutlass"]).expanduser() if "cutlass" in last else None,
        job_count=last.get("jobs"),
    )
