"""Write one folder that tests and measures llmkern's kernels on a machine with a GPU.

    ci/gpu --pack gpu-check --arch sm90 --python 3.12

Copy the folder to that machine, and start `gpu-check/run` there. It needs torch and NumPy, but
no network and no checkout.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[1]
COPIED = "tests/support", "tests/kernels", "tests/bench", "benchmarks"
NEED_A_NETWORK = ("test_flash_attn_suite.py",)
TEST_TOOLS = "hypothesis", "pytest>=9", "pytest-xdist"
ON_THE_MACHINE = "torch", "numpy"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ci/gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--pack", type=Path, required=True, metavar="DIR", help="the folder to write")
    add("--arch", default="sm90", help="the GPU's SM (default: sm90)")
    add("--python", default="3.12", help="the version of that machine's Python (default: 3.12)")
    add("--cuda", help="the CUDA version to build with (default: that of `llmkern build`)")
    add("--wheel", type=Path, help="a wheel of llmkern to pack, in place of building one")
    arguments = parser.parse_args()

    if not re.fullmatch(r"3\.[1-9]\d", arguments.python):
        parser.error(f"--python takes a version from 3.10, like 3.12, not {arguments.python!r}")
    if arguments.wheel and not arguments.wheel.is_file():
        parser.error(f"there is no wheel at {arguments.wheel}")
    folder = arguments.pack
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder: remove it, or name another")
    return arguments


def build_wheel(out: Path, arch: str, cuda: str | None) -> Path:
    options = f"--arch={arch}", f"--out={out}", *([f"--cuda={cuda}"] if cuda else [])
    subprocess.run([sys.executable, "-m", "llmkern", "build", *options], cwd=REPOSITORY, check=True)
    (wheel,) = out.glob("*.whl")
    return wheel


def install(wheel: Path, python: str, site: Path) -> None:
    """With uv, since pip would judge the dependencies' markers by this Python and not by that."""
    excluded = site.with_name("excluded.txt")
    excluded.write_text("\n".join(ON_THE_MACHINE))
    options = {
        "target": site,
        "python": sys.executable,
        "python-version": python,
        "python-platform": "x86_64-manylinux_2_28",
        "only-binary": ":all:",
        "excludes": excluded,
    }
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet"]
    command += [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(
        [*command, f"llmkern[sim] @ {wheel.resolve().as_uri()}", *TEST_TOOLS], check=True
    )


def write_folder(folder: Path, site: Path, python: str) -> None:
    for name in COPIED:
        left_out = shutil.ignore_patterns("__pycache__", "results", *NEED_A_NETWORK)
        shutil.copytree(REPOSITORY / name, folder / name, ignore=left_out)
    for name in "pyproject.toml", "tests/conftest.py":
        shutil.copy(REPOSITORY / name, folder / name)
    shutil.copy(HERE / "run.py", folder / "run")
    shutil.copy(HERE / "isolation.py", folder / "conftest.py")
    shutil.make_archive(str(folder / f"packages-python{python}"), "zip", site)


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        try:
            wheel = arguments.wheel or build_wheel(work, arguments.arch, arguments.cuda)
            install(wheel, arguments.python, work / "site")
        except subprocess.CalledProcessError as failure:  # It has said why.
            sys.exit(failure.returncode)
        write_folder(arguments.pack, work / "site", arguments.python)

    size = sum(path.stat().st_size for path in arguments.pack.rglob("*") if path.is_file())
    print(f"Packed {wheel.name} into {arguments.pack} ({size / 1e6:.0f} MB).")
    print(f"Next: copy that folder to the GPU's machine, and run {arguments.pack.name}/run there.")


if __name__ == "__main__":
    main()
