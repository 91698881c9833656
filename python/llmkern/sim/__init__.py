"""A PTX simulator: kernels run on the CPU, through their real host code, as any SM.

with llmkern.sim.device("sm90") as gpu:
    my_kernels.softmax(x)
print(gpu.launches[0].opcodes)
"""

from llmkern.runtime.errors import SimulationError
from llmkern.sim.counters import Launch, Traffic
from llmkern.sim.direct import launch_ptx
from llmkern.sim.gpu import Gpu
from llmkern.sim.session import device
from llmkern.sim.tensor_map import TensorMap

__all__ = ["Gpu", "Launch", "SimulationError", "TensorMap", "Traffic", "device", "launch_ptx"]
