"""The compiled kernels. A wheel puts its variants and their manifests in this folder."""

from rms_norm._runtime import Shim

kernels = Shim("rms_norm", __path__)
