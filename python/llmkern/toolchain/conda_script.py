"""Solves and installs conda packages.

This runs as a script, in whichever Python has py-rattler, so it imports nothing of llmkern.
It answers as `runtime/child.py` describes. After the mark come an action and a JSON file: the job.
"""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import rattler
from rattler.install import InstallerReporter

# Locks must work on every machine that has the sysroot's glibc, not just on the one that solves.
_OLDEST_MACHINE = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}


class _Megabytes(InstallerReporter):
    """Prints `[done/total]`, counting packages that were downloaded earlier as done."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self._names, self._sizes = list(sizes), list(sizes.values())
        self._done = [0] * len(sizes)
        self._shown = -1
        self._under_way: set[int] = set()
        self._heard = time.monotonic()

    async def stalled(self, seconds: float) -> None:
        """Raise once nothing has arrived for that long. rattler can only limit a whole request."""
        while not (waiting := list(self._under_way)) or time.monotonic() - self._heard < seconds:
            await asyncio.sleep(seconds / 10)
        names = ", ".join(self._names[index] for index in waiting)
        raise TimeoutError(f"Timed out: nothing of {names} has arrived for {seconds:g} seconds.")

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return self._names.index(package_name)

    def on_download_start(self, cache_entry: int) -> int:
        self._under_way.add(cache_entry)
        self._heard = time.monotonic()
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._done[download_idx], self._heard = progress, time.monotonic()
        if (done := sum(self._done) // 10**6) != self._shown:
            self._shown = done
            print(f"[{done}/{sum(self._sizes) // 10**6}]", flush=True)

    def on_populate_cache_complete(self, cache_entry: int) -> None:
        self._under_way.discard(cache_entry)
        self.on_download_progress(cache_entry, self._sizes[cache_entry], None)


def _client(job: dict[str, Any], timeout: int | None = None) -> rattler.Client:
    config = rattler.Config.from_toml(f"tls-no-verify = {json.dumps(not job['verify'])}")
    return rattler.Client.from_config(config, timeout=timeout)


async def _solve(job: dict[str, Any]) -> dict[str, Any]:
    records = await rattler.solve(
        [rattler.Channel(job["channel"])],
        job["specs"],
        gateway=rattler.Gateway(
            cache_dir=Path(job["cache"]), client=_client(job, timeout=round(4 * job["timeout"]))
        ),
        platforms=[job["platform"], "noarch"],
        virtual_packages=[
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in _OLDEST_MACHINE.items()
        ],
    )
    return {
        f"{record.subdir}/{record.file_name}": {
            "sha256": bytes(record.sha256 or b"").hex(),
            "size": record.size,
        }
        for record in records
    }


async def _install(job: dict[str, Any]) -> None:
    channel = rattler.Channel(job["channel"]).base_url
    records = []
    for path, package in job["packages"].items():
        subdir, file_name = path.split("/")
        stem = file_name.removesuffix(".conda").removesuffix(".tar.bz2")
        name, version, build = stem.rsplit("-", 2)
        sha256 = bytes.fromhex(package["sha256"])
        record = rattler.PackageRecord(
            name,
            version,
            rattler.BuildString(build),
            0,
            subdir,
            sha256=sha256,
            size=package["size"],
        )
        records.append(rattler.RepoDataRecord(record, file_name, channel + path, channel))
    sizes = {record.name.normalized: record.size or 0 for record in records}
    reporter = _Megabytes(sizes)  # type: ignore[abstract]  # The rest default to nothing.
    installing = rattler.install(
        records,
        job["prefix"],
        cache_dir=Path(job["cache"]),
        execute_link_scripts=False,
        show_progress=False,
        client=_client(job),
        reporter=reporter,
    )
    await next(asyncio.as_completed([installing, reporter.stalled(job["timeout"])]))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    mark, action, file = sys.argv[1:]
    run: Any = {"solve": _solve, "install": _install}[action]
    status = 0
    try:
        answer = asyncio.run(run(json.loads(Path(file).read_bytes())))
        print(f"\n{mark}{json.dumps(answer)}")
    except Exception as error:  # rattler's errors share no base class.
        print(error)
        status = 1
    sys.stdout.flush()
    os._exit(status)  # rattler's threads can crash an interpreter that is shutting down.
