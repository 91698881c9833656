"""Which driver branch came with which CUDA, and so which PTX it can compile."""

from llmkern.runtime.targets import CudaVersion

_BRANCHES = {
    CudaVersion(major, minor): branch
    for major, branches in {
        10: (410, 418, 440),
        11: (450, 455, 460, 465, 470, 495, 510, 515, 520),
        12: (525, 530, 535, 545, 550, 555, 560, 565, 570, 575),
        13: (580, 590, 595, 610),
    }.items()
    for minor, branch in enumerate(branches)
}


def cuda_of_driver(branch: int) -> CudaVersion | None:
    """The newest CUDA that a driver such as 550 is known to implement."""
    return max((cuda for cuda, first in _BRANCHES.items() if first <= branch), default=None)


def cuda_of_ptx(major: int, minor: int) -> CudaVersion:
    """The first CUDA to know that PTX version. The two count alike, but 12.6 brought no new PTX."""
    if (major, minor) < (7, 0):
        return CudaVersion(10, max(minor - 3, 0) if major == 6 else 0)
    return CudaVersion(major + 4, minor + (major == 8 and minor >= 6))


def driver_for_ptx(cuda: CudaVersion) -> str:
    """The drivers that compile that CUDA's PTX. Machine code asks less: see `Driver.runs`."""
    if cuda in _BRANCHES:
        return f"driver {_BRANCHES[cuda]} or newer (CUDA {cuda})"
    return f"a driver for CUDA {cuda} or newer"
