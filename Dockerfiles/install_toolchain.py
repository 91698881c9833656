"""Install one row's toolchain into the builder image: install_toolchain.py FOLDER CUDA."""

import shutil
import sys
from pathlib import Path

from llmkern.project.project import Project, read_matrix
from llmkern.runtime.sources import MATRIX_FILE
from llmkern.runtime.targets import CudaVersion
from llmkern.toolchain import display

folder, cuda = Path(sys.argv[1]), CudaVersion.parse(sys.argv[2])
with display.exiting_on_error():
    project = Project(folder, read_matrix(folder / MATRIX_FILE))
    installed = project.toolchain(cuda)

# These records hold each package's address, with the password of a mirror if it has one.
shutil.rmtree(installed.nvcc.parents[1] / "conda-meta")
