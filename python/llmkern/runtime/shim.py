"""The bridge from torch tensors to the variant that fits their device."""

from collections.abc import Mapping, Sequence

import torch

from . import simulation, torch_builds
from .installed import Installed
from .loader import Loader, Support
from .packet import pack, require_memory


class Shim:
    """A package's compiled kernels, found in `folders` and loaded on first use.

    `alternatives` says what to do without a kernel, in words that follow "or" in an error's fix.
    `self_test` names the module whose `CHECKS` doctor runs on each GPU: for each kernel, a function
    that takes a device and raises if the answer is wrong.
    """

    def __init__(
        self,
        package: str,
        folders: Sequence[str],
        *,
        alternatives: Mapping[str, str] | None = None,
        self_test: str | None = None,
    ) -> None:
        torch_builds.require(package, torch.__version__)
        self.alternatives = alternatives or {}
        self.self_test = self_test
        self._loader = Loader(package, Installed(package, folders))
        self._loader.alternatives = self.alternatives

    @staticmethod
    def serves(tensor: torch.Tensor) -> bool:
        """Whether `tensor` goes to a kernel. If not, it takes the op's PyTorch path."""
        return tensor.is_cuda or simulation.active is not None

    def call(
        self, kernel: str, op: str, first: torch.Tensor, *rest: torch.Tensor | float | None
    ) -> None:
        """Run `op` of the family `kernel` on the device of `first`, on its current stream."""
        arguments = first, *rest
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        for tensor in tensors:
            require_memory(tensor)
        self.send(kernel, op, pack(op, arguments), tensors)

    def send(self, kernel: str, op: str, body: bytes, tensors: list[torch.Tensor]) -> None:
        """Like `call`, for packed arguments. Scratch memory is added to their `tensors`."""
        first = tensors[0]

        def allocate(size: int) -> torch.Tensor:
            # torch reuses this memory only for later work on the same stream.
            tensors.append(torch.empty(size, dtype=torch.uint8, device=first.device))
            return tensors[-1]

        if first.is_cuda:
            device = first.get_device()
            library = self._loader.library(kernel, device)
            # torch.cuda.current_stream builds a Stream object, which takes microseconds.
            library.call(op, device, torch._C._cuda_getCurrentRawStream(device), body, allocate)
        else:
            assert simulation.active, "a tensor that `serves` refuses reached a kernel"
            library = self._simulated(simulation.active).library(kernel, 0)
            with simulation.active.lend(tensors):
                library.call(op, 0, 0, body, allocate)

    def supports(self, kernel: str, device: torch.device | str | int | None = None) -> Support:
        """Whether `kernel` can run on `device` (by default the current GPU), and why or why not."""
        if simulation.active:
            return self._simulated(simulation.active).supports(kernel, 0)
        if not isinstance(device, int):
            parsed = torch.device(device or "cuda")
            if parsed.type != "cuda":
                return Support(True, f"{parsed.type} tensors take the PyTorch path")
            device = parsed.index
        if device is None:
            device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return self._loader.supports(kernel, device)

    def _simulated(self, gpu: simulation.Simulation) -> Loader:
        loader = gpu.loader(self._loader.package)
        loader.alternatives = self.alternatives
        return loader
