"""A torch extension with the habits of real ones."""

import os
import urllib.error
import urllib.request

import torch
from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from torch.utils.cpp_extension import BuildExtension, CUDAExtension


class PrebuiltFirst(bdist_wheel):
    def run(self):
        try:
            urllib.request.urlretrieve(os.environ.get("PREBUILT", "file:///none.whl"), "got.whl")
        except urllib.error.HTTPError:
            super().run()


def gencode(*sms):
    return [word for sm in sms for word in ("-gencode", f"arch=compute_{sm},code=sm_{sm}")]


extensions = []
if torch.cuda.is_available() and not os.environ.get("NO_CUDA"):
    major, minor = torch.cuda.get_device_capability()
    extensions = [
        CUDAExtension(
            "torch_ext._C",
            ["csrc/module.cpp", "csrc/scale.cu"],
            define_macros=[
                ("GPU", f"{major}{minor}"),
                *[(m, "1") for m in os.environ.get("MACROS", "").split()],
            ],
            libraries=os.environ.get("LIBRARIES", "").split(),
            extra_compile_args={"cxx": [], "nvcc": ["--threads", "4", *gencode(80, 87, 90)]},
        ),
        CUDAExtension(
            "torch_ext._hopper",
            ["csrc/hopper.cu"],
            extra_compile_args={"nvcc": gencode("90a"), "cxx": []},
        ),
    ]

setup(
    name="torch_ext",
    version="1.2",
    packages=["torch_ext"],
    install_requires=["torch>=2.1", "packaging"],
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtension, "bdist_wheel": PrebuiltFirst},
)
