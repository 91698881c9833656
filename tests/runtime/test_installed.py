"""The loader against really compiled variants, whole and damaged."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest

from llmkern.errors import InstallError, KernelUnavailableError, LlmkernError, TorchError
from llmkern.runtime.installed import Installed
from llmkern.runtime.loader import Loader
from llmkern.runtime.machine import Driver, Gpu, Machine
from llmkern.runtime.targets import CudaVersion
from support import copy_sample, edit

A100 = Machine(Driver(CudaVersion(12, 4)), (Gpu("NVIDIA A100", 80),), glibc="2.34")


def loader_in(root, machine=A100):
    return Loader("sample", Installed("sample", [str(root / "sample/_C")]), lambda: machine)


def refusal(root, machine=A100, kernel="scale"):
    with pytest.raises(KernelUnavailableError) as raised:
        loader_in(root, machine).library(kernel, 0)
    support = loader_in(root, machine).supports(kernel, 0)
    assert (bool(support), support.reason) == (False, str(raised.value))
    return raised.value


def with_gpu(sm):
    return replace(A100, gpus=(Gpu("NVIDIA GPU", sm),), driver=Driver(CudaVersion(12, 8)))


@pytest.fixture
def checkout(site, tmp_path):
    """The sample's sources, with the variants that were built from them."""
    root = copy_sample(tmp_path / "checkout")
    shutil.copytree(site / "sample/_C", root / "python/sample/_C", dirs_exist_ok=True)
    return root


def test_a_variant_loads_on_a_driver_of_an_older_minor_version(site):
    library = loader_in(site, with_gpu(120)).library("scale", 0)
    assert library.path.name == "cu129-sm120.so"
    assert set(library.ops) == {"scale", "scale_twice"}


def test_a_gpu_without_a_variant_gets_every_reason_and_a_build_command(site):
    error = refusal(site, with_gpu(100))
    assert error.code == "no-variant"
    assert "cu129-sm90   holds code for sm_90a, which does not run on sm100" in error.message
    assert error.fix == (
        "llmkern build --cuda 12.9 --arch sm100 --install   (in the source folder of sample)"
    )


def test_a_kernel_that_no_build_has_for_the_gpu_offers_no_build(site):
    error = refusal(site, kernel="hopper")
    assert error.code == "kernel-unsupported"
    assert "hopper needs sm90" in error.message
    assert error.fix == "No build of this version of sample has hopper for sm80."


def test_a_misspelt_kernel_is_told_the_real_ones(site):
    assert "is not among its kernels: scale" in refusal(site, kernel="scael").message


def test_an_op_that_the_library_lacks_is_a_stale_build(site):
    with pytest.raises(InstallError, match="has no op 'shift'"):
        loader_in(site).library("scale", 0).call("shift", 0, 0, b"", None)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda library: library.unlink(), "is missing"),
        (lambda library: library.write_bytes(library.read_bytes()[:9000]), "has 9000 bytes"),
        (lambda library: library.write_bytes(library.read_bytes()[::-1]), "was altered"),
        (lambda library: library.with_suffix(".manifest.json").unlink(), "lost its manifest"),
    ],
)
def test_a_damaged_library_is_refused_before_it_is_loaded(site, damage, words):
    damage(site / "sample/_C/cu129-sm80.so")
    error = refusal(site)
    assert (type(error), error.code) == (InstallError, "corrupt-variant")
    assert words in error.message
    assert "Reinstall" in error.fix


@pytest.mark.parametrize(
    "change",
    [{"schema": 2}, {"cuda": 12.9}, {"target": "x"}, {"kernels": "scale"}, {"binary": {}}, None],
)
def test_a_malformed_manifest_is_a_damaged_install(site, change):
    path = site / "sample/_C/cu129-sm80.manifest.json"
    text = path.read_text()
    path.write_text(json.dumps(json.loads(text) | change) if change else text[:40])
    error = refusal(site)
    assert error.code == "corrupt-variant"
    assert path.name in error.message
    assert "\n" not in error.message


def test_an_old_glibc_is_told_what_is_needed_and_found(site):
    needed = json.loads((site / "sample/_C/cu129-sm80.manifest.json").read_text())["binary"]
    error = refusal(site, replace(A100, glibc="2.5"))
    assert error.code == "glibc-too-old"
    assert f"needs glibc {needed['glibc']}, and this machine has 2.5" in error.message


def test_binaries_from_other_sources_than_the_checkouts_are_refused(checkout):
    assert loader_in(checkout / "python").supports("scale", 0)
    edit(checkout / "csrc/scale.cu", "x[i] * factor", "x[i] / factor")
    error = refusal(checkout / "python")
    assert error.code == "stale-build"
    assert f"pip install -e {checkout} -C cuda=12.9 -C arch=sm80,sm90,sm120" in error.fix


def test_a_checkout_that_hides_the_install_names_both_places(site, tmp_path, monkeypatch):
    python = copy_sample(tmp_path / "checkout") / "python"
    assert "holds no compiled kernels" in refusal(python).message
    monkeypatch.syspath_prepend(site)
    error = refusal(python)
    assert error.code == "shadowed-package"
    assert str(python / "sample") in error.message
    assert str(site / "sample") in error.message


def test_the_packages_own_variable_forces_a_variant(site, monkeypatch):
    for part in (".so", ".manifest.json"):
        shutil.copy(site / f"sample/_C/cu129-sm80{part}", site / f"sample/_C/cu122-sm80{part}")
    edit(site / "sample/_C/cu122-sm80.manifest.json", '"12.9"', '"12.2"')
    monkeypatch.setenv("LLMKERN_VARIANT", "cu122-sm80")
    assert loader_in(site).library("scale", 0).path.stem == "cu129-sm80"
    monkeypatch.setenv("SAMPLE_VARIANT", "CU122-sm80 ")
    assert loader_in(site).library("scale", 0).path.stem == "cu122-sm80"


@pytest.mark.parametrize("forced", ["cu129-sm90", "cu999-sm80"])
def test_a_forced_variant_that_cannot_run_is_an_error(site, monkeypatch, forced):
    monkeypatch.setenv("SAMPLE_VARIANT", forced)
    error = refusal(site)
    assert f"cu129-sm80   fits, but {forced} is forced" in error.message
    assert error.fix.startswith("Unset SAMPLE_VARIANT")


def test_an_error_survives_pickling_with_its_cause(site):
    (site / "sample/_C/cu129-sm80.manifest.json").write_text("{")
    error = refusal(site)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.code, str(copy)) == (InstallError, error.code, str(error))
    assert isinstance(copy.__cause__.__cause__, json.JSONDecodeError)


@pytest.mark.parametrize(
    "kind", [LlmkernError, TorchError, *KernelUnavailableError.__subclasses__()]
)
def test_an_error_survives_pickling_even_if_its_cause_would_not(kind):
    class Local(Exception):
        pass

    error = kind("wanted one, found another", fix="Do this.", code="some-code")
    error.__cause__ = Local("the original")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.code, str(copy)) == (kind, "some-code", str(error))
    assert str(copy.__cause__) == "Local: the original"
