"""`llmkern index`, and what pip and uv install from it."""

import hashlib
import json
import random
import re
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from llmkern.errors import MalformedError, RequestError
from llmkern.ship.index import update, wheels_to_add
from support import run, run_llmkern
from support.wheels import MANYLINUX, tiny_wheel

INSTALLERS = {
    "pip": [sys.executable, "-m", "pip", "install", "--isolated", "--no-cache-dir"],
    "uv": ["uv", "pip", "install", "--no-config", "--no-cache", "--python", sys.executable],
}


@pytest.fixture
def site(tmp_path):
    return tmp_path / "my site"


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist"


@pytest.fixture
def url(tmp_path):
    """The address at which `tmp_path` is served."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=INSTALLERS)
def install(request, tmp_path_factory):
    """Call it to install from one index alone. Returns what was installed, or else the error."""

    def install(index, *requirements, fails=False):
        target = tmp_path_factory.mktemp("target")
        command = [*INSTALLERS[request.param], "--target", target, "--index-url", index]
        result = run(*command, *requirements, status=int(fails), PIP_CONFIG_FILE="/dev/null")
        return result.stderr if fails else {info.stem for info in target.glob("*.dist-info")}

    return install


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}


def listed(page):
    return re.findall(r">([^<]+)</a>", page.read_text())


def test_a_folder_installs_its_own_wheel_though_others_sort_higher(install, site, dist, url):
    labels = "cu122", "cu129", "cu129.sm80", "cu129.cu130", "cpu"
    update(site, [tiny_wheel(dist, f"1.0+{label}") for label in labels])
    assert install(f"{url}/my%20site/cu129", "sample") == {"sample-1.0+cu129"}


def test_an_earlier_release_still_installs_after_a_newer_one(install, site, dist):
    for version in ("1.0+cu129", "1.1+cu129"):
        update(site, [wheel := tiny_wheel(dist, version)])
        wheel.unlink()
    assert install((site / "cu129").as_uri(), "sample==1.0") == {"sample-1.0+cu129"}


def test_installers_refuse_a_hosted_wheel_that_changed_since_it_was_listed(
    install, site, dist, url
):
    update(site, [tiny_wheel(dist, "1.0+cu129")], hosted_at=f"{url}/dist/")
    update(site, [tiny_wheel(dist, "1.1+cu129")], hosted_at=f"{url}/dist")
    assert not list(site.rglob("*.whl"))
    assert install(f"{url}/my%20site/cu129", "sample==1.0") == {"sample-1.0+cu129"}
    tiny_wheel(dist, "1.1+cu129", code="altered = True")
    assert "hash" in install(f"{url}/my%20site/cu129", "sample", fails=True).lower()


def test_another_projects_folder_offers_the_kernel_free_llmkern(install, site, dist):
    ours = (tiny_wheel(dist, f"2.0+{label}", name="llmkern") for label in ("cpu", "cu130"))
    update(site, [tiny_wheel(dist, "1.0+cu129", name="My_Kernels"), *ours])
    installed = install((site / "cu129").as_uri(), "my.kernels", "llmkern")
    assert installed == {"My_Kernels-1.0+cu129", "llmkern-2.0+cpu"}
    assert listed(site / "cu130/llmkern/index.html") == [
        f"llmkern-2.0+cu130-py3-none-{MANYLINUX}.whl"
    ]


@pytest.mark.parametrize(
    ("version", "folder"),
    [
        ("1.0+cu129", "cu129"),
        ("1.0+cu129.dirty", "cu129"),
        ("1.0.dev3+cu122.sm80.sm90.g1a2b3c4", "cu122.sm80.sm90"),
        ("1.0+cu122.sm80.cu130", "cu122.sm80.cu130"),
        ("1.0+cpu.dirty", "cpu"),
        ("1.0", "cpu"),
    ],
)
def test_a_wheel_goes_into_the_folder_of_its_label(site, dist, version, folder):
    update(site, [wheel := tiny_wheel(dist, version)])
    assert (site / folder / "sample" / wheel.name).read_bytes() == wheel.read_bytes()
    assert listed(site / "index.html") == [folder]
    assert listed(site / folder / "index.html") == ["sample"]


def test_a_link_has_the_hash_and_the_python_requirement_as_text(site, dist):
    update(site, [wheel := tiny_wheel(dist, "1.0+cu129", 'Requires-Python: >=3.10"><script>')])
    page = (site / "cu129/sample/index.html").read_text()
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    assert f'href="{wheel.name.replace("+", "%2B")}#sha256={digest}"' in page
    assert 'data-requires-python="&gt;=3.10&quot;&gt;&lt;script&gt;"' in page


@pytest.mark.parametrize("seed", range(5))
def test_the_index_is_the_same_in_whatever_batches_its_wheels_arrive(tmp_path, dist, seed):
    chance = random.Random(seed)
    wheels = [
        tiny_wheel(dist, f"{version}+{label}", name=name)
        for name in ("sample", "llmkern")
        for version in ("1.9", "1.10")
        for label in chance.sample(["cpu", "cu122", "cu129", "cu129.sm80"], 2)
    ]
    update(tmp_path / "at-once", wheels)
    arriving = chance.sample(wheels * 2, 2 * len(wheels))
    for start in range(0, len(arriving), 3):
        update(tmp_path / "in-batches", arriving[start : start + 3])
    assert snapshot(tmp_path / "in-batches") == snapshot(tmp_path / "at-once")


def test_runs_at_the_same_time_lose_no_wheel(site, dist):
    wheels = [tiny_wheel(dist, f"1.{minor}+cu129") for minor in range(8)]
    threads = [threading.Thread(target=update, args=(site, [wheel])) for wheel in wheels]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert listed(site / "cu129/sample/index.html") == [wheel.name for wheel in wheels]


def test_a_listed_file_is_never_replaced_and_nothing_else_is_added_then(site, dist):
    update(site, [tiny_wheel(dist, "1.0+cu129")])
    before = snapshot(site)
    with pytest.raises(RequestError, match="two different files"):
        update(site, [tiny_wheel(dist, "2.0+cu129"), tiny_wheel(dist, "1.0+cu129", code="x = 1")])
    assert snapshot(site) == before


def test_deleting_a_wheel_takes_it_off_the_pages_at_the_next_run(site, dist):
    update(site, [tiny_wheel(dist, "1.0+cu122"), tiny_wheel(dist, "1.0+cu129")])
    next(site.glob("cu122/sample/*.whl")).unlink()
    update(site, [])
    assert listed(site / "index.html") == ["cu129"]
    assert not snapshot(site / "cu122")


def test_a_page_of_the_users_own_is_not_overwritten(site, dist):
    site.mkdir()
    (site / "index.html").write_text("Welcome")
    with pytest.raises(RequestError, match="not written by llmkern"):
        update(site, [tiny_wheel(dist, "1.0+cu129")])
    assert snapshot(site) == {Path("index.html"): b"Welcome"}


def test_an_index_inside_another_is_left_alone(site, dist):
    update(site / "nightly", [tiny_wheel(dist, "2.0+cu129")])
    before = snapshot(site / "nightly")
    update(site, [tiny_wheel(dist, "1.0+cu129")])
    assert snapshot(site / "nightly") == before


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda wheel: wheel.write_bytes(wheel.read_bytes()[:200]), MalformedError, "not a wheel"),
        (lambda wheel: wheel.rename(wheel.with_name("copy (1).whl")), MalformedError, "file name"),
        (lambda wheel: tiny_wheel(wheel.parent, "1.0", platform=MANYLINUX), RequestError, "CUDA"),
        (lambda wheel: wheel.unlink(), RequestError, "holds no wheel"),
    ],
)
def test_what_is_no_wheel_of_ours_is_refused(site, dist, spoil, error, words):
    spoil(tiny_wheel(dist, "1.0+cu129"))
    with pytest.raises(error, match=words):
        update(site, wheels_to_add(site, [dist]))
    assert not site.exists()


@pytest.mark.parametrize(
    "address",
    [
        "https://me:secret@localhost/x",
        "javascript:x",
        "",
        "/srv",
        "http://[x",
        "http://",
        "http://a:b",
    ],
)
def test_an_address_that_cannot_be_published_is_refused(site, dist, address):
    with pytest.raises(RequestError, match="public address"):
        update(site, [tiny_wheel(dist, "1.0+cu129")], hosted_at=address)


def test_the_command_takes_dist_and_suggests_a_pin_that_pypi_cannot_satisfy(tmp_path, site, dist):
    for version in ("1.9+cu129", "1.10+cu129", "1.11+cpu"):
        tiny_wheel(dist, version)
    tiny_wheel(dist, "2.0+cpu", name="llmkern")
    result = run_llmkern("index", site, cwd=tmp_path)
    pins = "sample==1.10+cu129 llmkern==2.0+cpu"
    assert f"pip install {pins} --extra-index-url {site.as_uri()}/cu129" in result.stderr


def test_the_command_indexes_a_folder_of_wheels_in_place(dist):
    wheel = tiny_wheel(dist, "1.0+cu129")
    (entry,) = json.loads(run_llmkern("index", dist, "--json", cwd=dist).stdout)
    assert (entry["folder"], entry["file"]) == ("cu129", wheel.name)
    assert wheel.exists()


def test_an_index_of_nothing_is_a_usage_error(tmp_path, site):
    assert "no wheel" in run_llmkern("index", site, cwd=tmp_path, status=2).stderr
    assert not site.exists()
