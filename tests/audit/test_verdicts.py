"""What audit calls an error in a wheel, and what it does not."""

import pytest

from llmkern.audit.drivers import cuda_of_ptx
from llmkern.audit.report import audit
from support import run, run_llmkern
from support.machines import c_library, tools

MANYLINUX = "manylinux_2_28_x86_64"
STUBS = """
#include <cassert>
#include <cstdio>
#if __CUDA_ARCH__ >= 900
#define OR(stub) *out = 1
#else
#define OR(stub) stub
#endif
__global__ void traps(int* out) { OR(__trap()); }
__global__ void breaks(int* out) { OR(asm volatile("brkpt;")); }
__global__ void asserts(int* out) { OR(assert(false)); }
__global__ void explains(int* out) { OR(if (threadIdx.x == 0) printf("sm%d\\n", 90); __trap()); }
#ifdef SOUND
__global__ void checks(int* in) { assert(*in); }
__global__ void may_trap(int* in) { if (*in) __trap(); }
__global__ void adds(int* out, int n) { if (n) __trap(); atomicAdd(out, 1); }
__global__ void prints() { printf("hello"); }
__global__ void idles() {}
#endif
"""
MODULE = "void* PyInit_fast(void) { return 0; }"


def verdicts(path, *sms):
    found = audit(path, sms).findings
    return [(f.code, f.severity) for f in found if f.code != "absolute-rpath"]


@pytest.fixture
def library(tmp_path):
    return lambda source, *options: c_library(tmp_path / "a.so", source, *options).read_bytes()


@pytest.fixture(scope="module")
def gpu_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")

    def build(source, *options):
        (folder / "a.cu").write_text(source)
        nvcc = tools().nvcc, "-ccbin", tools().cxx, "-Xcompiler", "-fPIC"
        run(*nvcc, "-shared", "a.cu", "-o", "a.so", *options, cwd=folder)
        return (folder / "a.so").read_bytes()

    return build


@pytest.fixture(scope="module")
def kernel(gpu_library):
    """Libraries of one kernel each, by its name and target."""
    source = "__global__ void {}(int* out) {{ *out = 1; }}"
    return {
        (name, sm): gpu_library(source.format(name), f"-gencode=arch=compute_{sm},code=sm_{sm}")
        for name, sm in [("gemm", "90"), ("gemm", "120"), ("norm", "120"), ("tma", "90a")]
    }


def test_kernels_that_are_only_a_trap_on_the_gpu_are_named(wheel, gpu_library):
    targets = "-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90"
    path = wheel({"demo/a.so": gpu_library(STUBS, "-DSOUND", *targets)})
    (finding,) = (f for f in audit(path, [86, 90]).findings if f.code != "absolute-rpath")
    assert (finding.code, finding.severity) == ("trap-kernel", "warning")
    assert "sm86 in 4 of 9 kernels: asserts, breaks, explains and 1 more" in finding.message


def test_a_library_of_traps_does_not_run_even_through_ptx(wheel, gpu_library):
    path = wheel({"demo/a.so": gpu_library(STUBS, "-gencode=arch=compute_80,code=compute_80")})
    assert verdicts(path, 120) == [("trap-kernel", "error")]
    assert audit(path, [120]).libraries[0].runs_on[120] == "no"


def test_ptx_names_the_driver_that_can_compile_it(compiled):
    report = audit(compiled / "portable.so", [120])
    assert report.to_json()["libraries"][0]["ptx_cuda"] == "12.9"
    assert "driver 575 or newer (CUDA 12.9)" in report.findings[0].message
    versions = (6, 5), (7, 8), (8, 5), (8, 7), (9, 2)
    assert [str(cuda_of_ptx(*v)) for v in versions] == ["10.2", "11.8", "12.5", "12.8", "13.2"]


@pytest.mark.parametrize(
    ("lacking", "running", "source", "severity"),
    [
        (("gemm", "90"), ("gemm", "120"), "", "note"),
        (("gemm", "90"), ("norm", "120"), "", "error"),
        (("tma", "90a"), ("norm", "120"), "", "warning"),
        (("gemm", "90"), ("norm", "120"), "from . import main", "warning"),
        (("gemm", "90"), ("norm", "120"), "from . import main, extra", "error"),
        (("gemm", "90"), ("norm", "120"), "from . import main\nload('extra.so')", "error"),
    ],
)
def test_a_library_without_code_is_an_error_unless_the_package_can_do_without_it(
    wheel, kernel, lacking, running, source, severity
):
    files = {"demo/extra.so": kernel[lacking], "demo/main.so": kernel[running]}
    assert verdicts(wheel({**files, "demo/__init__.py": source}), 120) == [
        ("no-gpu-code", severity)
    ]


def test_alternatives_that_all_lack_the_gpu_are_errors(wheel, kernel, library):
    files = {"d/k_12.so": kernel["gemm", "90"], "d/k_13.so": kernel["gemm", "120"]}
    path = wheel({**files, "d/k_0.so": library("int for_the_cpu;")})
    assert verdicts(path, 80) == [("no-gpu-code", "error")] * 2


def test_an_executable_stack_is_an_error_in_a_library(wheel, library):
    path = wheel({"demo/a.so": library("int x;", "-Wl,-z,execstack")})
    assert verdicts(path) == [("executable-stack", "error")]


def test_libstdcxx_is_held_against_the_tag(wheel, tmp_path):
    source = "#include <string>\nstd::string f(const char* text) { return text; }"
    (tmp_path / "a.cc").write_text(source)
    run(tools().cxx, "-shared", "-fPIC", "a.cc", "-o", "a.so", cwd=tmp_path)
    files = {"demo/a.so": (tmp_path / "a.so").read_bytes()}
    assert verdicts(wheel(files, "manylinux2014_x86_64")) == [("libstdcxx-above-tag", "error")]
    assert verdicts(wheel(files, MANYLINUX)) == []


@pytest.mark.parametrize(
    ("needed", "more", "expected"),
    [
        ("libnuma.so.1", {}, [("missing-library", "error")]),
        ("libnuma.so.1", {"demo.libs/libnuma.so.1": None}, []),
        ("libz.so.1", {}, []),
        ("libc10.so", {}, []),
        ("libcublas.so.12", {}, [("outside-library", "note")]),
        (
            "libtvm_ffi.so",
            {"demo-1.0.dist-info/METADATA": "Requires-Dist: apache-tvm-ffi>=0.1"},
            [("outside-library", "note")],
        ),
    ],
)
def test_a_needed_library_is_bundled_allowed_or_supplied(wheel, tmp_path, needed, more, expected):
    other = c_library(tmp_path / "other.so", "int x;", f"-Wl,-soname,{needed}")
    user = c_library(tmp_path / "a.so", "extern int x; int* p = &x;", other)
    files = {name: text or other.read_bytes() for name, text in more.items()}
    assert verdicts(wheel({"demo/a.so": user.read_bytes(), **files}, MANYLINUX)) == expected


@pytest.mark.parametrize(
    ("tag", "source", "expected"),
    [
        ("cp39-abi3", "from demo import fast", ["error"]),
        ("py3-none", "from demo import fast", ["error"]),
        ("cp39-abi3", "try:\n from demo import fast\nexcept ImportError: ...", ["warning"]),
        ("cp39-cp39", "from demo import fast", []),
    ],
)
def test_a_module_for_one_python_needs_a_tag_for_that_python(wheel, library, tag, source, expected):
    files = {"demo/fast.cpython-39-x86_64-linux-gnu.so": library(MODULE), "demo/api.py": source}
    path = wheel({**files, "demo/__init__.py": ""})
    path = path.rename(path.with_name(f"demo-1.0-{tag}-{MANYLINUX}.whl"))
    assert verdicts(path) == [("one-python-module", severity) for severity in expected]


def test_a_label_must_have_its_kernels(wheel, kernel, library):
    def labelled(label, content):
        path = wheel({"demo/a.so": content})
        return verdicts(path.rename(path.with_name(path.name.replace("1.0", f"1.0+{label}"))))

    assert labelled("cu128.torch2.8", library("int x;")) == [("label-mismatch", "error")]
    assert labelled("cu128.sm120", kernel["gemm", "90"]) == [("label-mismatch", "error")]
    assert labelled("cu128.sm90", kernel["gemm", "90"]) == []
    assert labelled("cpu", library("int x;")) == []


def test_the_processor_is_named_and_held_against_the_tag(wheel, library):
    path = wheel({"demo/a.so": library("int x;")}, "manylinux_2_28_aarch64")
    printed = run_llmkern("audit", path, status=1).stdout
    assert "is for x86_64, but the wheel's tag is manylinux_2_28_aarch64" in printed
    assert audit(path).to_json()["libraries"][0]["processor"] == "x86_64"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("k.DLL", b"MZ"),
        ("k.pyd", b"MZ"),
        ("k.so", b"\xcf\xfa\xed\xfe"),
        ("k.ptx", b""),
        ("k.a", b""),
    ],
)
def test_nothing_is_claimed_of_a_file_that_was_not_read(wheel, name, content):
    (finding,) = audit(wheel({f"demo/{name}": content}), [90]).findings
    assert (finding.code, f"demo/{name}" in finding.message) == ("unread-file", True)
