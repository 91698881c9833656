"""The images, against a real engine. Each test has its own, and builds once."""

import json
import sys
from importlib import metadata

import pytest

from support import SAMPLE, build_sample, copy_sample, run, run_llmkern
from support.docker import BASE, BASE_PYTHON, CACHE, docker
from support.machines import A100, H100

pytestmark = pytest.mark.full

BUILD = "--base", BASE, "--network", "host"
SECRET = "password-of-the-mirror"
LOAD = """
from sample._C import kernels
library = kernels._loader.library("scale", 0)
print(library.path.name, "scale" in library.ops)
"""


@pytest.fixture
def torch_wheel():
    """The tests' own torch, as a wheel for the base image's Python."""
    version = metadata.version("torch")
    if not list(CACHE.glob(pattern := f"torch-{version}-*.whl")):
        download = "download", "--no-deps", "--python-version", BASE_PYTHON, "--dest", CACHE
        run(sys.executable, "-m", "pip", *download, f"torch=={version}")
    return next(CACHE.glob(pattern))


@pytest.fixture
def secret(monkeypatch):
    """A secret among the mirror settings, in the one that names no address to connect to."""
    monkeypatch.setenv("PIP_TRUSTED_HOST", SECRET)


def offline(*arguments, **options):
    return docker("run", "--rm", "--network=none", *arguments, **options)


def assert_holds_no_secret(image):
    search = f"docker save {image} | grep --count --text --fixed-strings {SECRET}"
    assert run("bash", "-c", search, status=1).stdout == "0\n"


def test_the_runtime_image_comes_back_from_a_registry_and_loads_its_variant(
    engine, registry, driver, torch_wheel, secret
):
    arguments = "--cuda", "12.9", "--arch", "sm80,sm90", "--torch", torch_wheel, *BUILD
    built = run_llmkern("image", *arguments, "--push", f"{registry}/team/x", "--json", cwd=SAMPLE)
    report = json.loads(built.stdout)
    (image,) = report["push"]
    docker("image", "rm", image, report["image"])
    docker("pull", image)

    # Where the NVIDIA container runtime would put the driver.
    libcuda = driver().resolve()
    mount = f"--volume={libcuda}:/usr/local/nvidia/lib64/libcuda.so.1:ro"
    for gpu, variant in ((A100, "cu129-sm80"), (H100, "cu129-sm90")):
        machine = mount, f"--env=FAKE_GPUS={gpu}", "--env=FAKE_CUDA=12040"
        assert offline(*machine, image, "python", "-c", LOAD) == f"{variant}.so True\n"
    # Left to itself it runs doctor, which finds the variant, and that this torch cannot use it.
    assert "cu129-sm90" in offline(*machine, image, status=1)

    assert offline(image, "id", "-u") == "10001\n"
    assert offline(image, "sh", "-c", "which nvcc gcc cc; ls /usr/local/cuda* 2>&-; true") == ""
    config = json.loads(docker("image", "inspect", image))[0]["Config"]
    assert {"NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_REQUIRE_CUDA=cuda>=12.0"} <= set(config["Env"])
    assert "+cu129.sm80.sm90" in config["Labels"]["org.opencontainers.image.version"]
    assert "GCC RUNTIME LIBRARY" in offline(image, "cat", "/licenses/third-party/gcc-runtime.txt")
    assert_holds_no_secret(image)

    history = docker("history", "--human=false", "--format={{.Size}}", image)
    _notices, ours, torch, *_ = (size for size in map(int, history.split()) if size)
    assert ours < 100e6 < torch


def test_the_builder_image_builds_the_hosts_wheel_offline_as_any_user(engine, secret, tmp_path):
    project = copy_sample(tmp_path / "sample")
    project.chmod(0o777)
    row = "--cuda", "12.9", "--arch", "sm80"
    run_llmkern("image", "--target", "builder", *row, *BUILD, "--tag", "builder:1", cwd=project)

    offline("--user=4321", f"--volume={project}:/work", "builder:1")
    (wheel,) = (project / "dist").iterdir()
    assert wheel.read_bytes() == build_sample(tmp_path / "out", *row, project=project).read_bytes()
    assert_holds_no_secret("builder:1")


def test_an_engine_that_is_not_running_is_named_in_the_error(tmp_path):
    host = f"unix://{tmp_path}/none"
    result = run_llmkern("image", "--cuda", "12.9", cwd=SAMPLE, status=1, DOCKER_HOST=host)
    assert "No Docker engine can be reached" in result.stderr
    assert str(tmp_path) in result.stderr
