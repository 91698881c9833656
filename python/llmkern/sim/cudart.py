"""The Python half of the stand-in for cudart: a method for each function that cudart.c forwards."""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

from llmkern.audit import fatbin
from llmkern.runtime.errors import LaunchError, SimulationError
from llmkern.runtime.library import Library
from llmkern.runtime.targets import CudaVersion
from llmkern.sim import gpu as limits
from llmkern.sim import tensor_map
from llmkern.sim.counters import span
from llmkern.sim.engine.geometry import Shape
from llmkern.sim.engine.regions import Regions
from llmkern.sim.formats import Array
from llmkern.sim.gpu import Gpu
from llmkern.sim.ptx.module import SHARED_START, Kernel, parse

SOURCE = Path(__file__).with_suffix(".c")

_INVALID_VALUE, _LAUNCH_FAILURE, _CAPTURE_UNSUPPORTED = 1, 719, 900
_ERROR_NAMES = {
    0: b"cudaSuccess",
    _INVALID_VALUE: b"cudaErrorInvalidValue",
    _LAUNCH_FAILURE: b"cudaErrorLaunchFailure",
    _CAPTURE_UNSUPPORTED: b"cudaErrorStreamCaptureUnsupported",
}
_RELAXED = 2  # Of cudaStreamCaptureMode.
# The first driver whose graphs hold overlapped launches, and which loads kernels during capture.
_FULL_CAPTURE = CudaVersion(12, 3)
_LAST_WITH_TMA_BUG = CudaVersion(13, 3)
_MAX_DYNAMIC_SHARED_BYTES = 8  # Of cudaFuncAttribute.
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # Of cudaLaunchAttributeID.
_ELEMENT_BYTES = 1, 2, 4, 4, 8, 8, 2, 4, 8, 2  # By CUtensorMapDataType.
_HANDLER = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int
)


class _LaunchAttribute(ctypes.Structure):
    _fields_ = ("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


class _CaptureError(LaunchError):
    """A call that a graph's capture does not allow."""


@dataclass
class Call:
    """One call into a library: the GPU that serves it, and the memory that it may touch."""

    gpu: Gpu
    memory: Callable[[], Iterable[tuple[int, int]]]
    # No exception can cross the C code in between, so it waits here for the call to return.
    failures: list[BaseException] = field(default_factory=list)


class Cudart:
    call: Call  # Set while a library is being called.

    def __init__(self, library: Library, cuda: CudaVersion, driver: CudaVersion) -> None:
        self.library = library
        self._cuda = cuda
        self._driver = driver
        self._capture_mode = 0
        self._allocations: dict[int, Array] = {}
        self._kernels: dict[int, Kernel] = {}
        self._granted: dict[int, int] = {}
        self._last_error = 0
        self._text = ctypes.create_string_buffer(1024)
        self._handler = _HANDLER(self._handle)
        library.handle.llmkern_sim_kernel.restype = ctypes.c_char_p
        library.handle.llmkern_sim_attach(self._handler)

    def _handle(self, function: bytes, words: Any, count: int) -> int:
        try:
            return int(getattr(self, function.decode())(*words[:count]) or 0)
        except LaunchError as refusal:  # The host code gets to handle what CUDA would refuse.
            self._text.value = refusal.message.encode()[:1023]
            error = _CAPTURE_UNSUPPORTED if isinstance(refusal, _CaptureError) else _INVALID_VALUE
        except BaseException as failure:
            self.call.failures.append(failure)
            error = _LAUNCH_FAILURE
        if function.startswith(b"cuda"):  # The runtime does not hear of the driver API's errors.
            self._last_error = error
        return error

    def _refuse_in_capture(self, action: str, *, relaxable: bool = False) -> None:
        if self.call.gpu.capturing and not (relaxable and self._capture_mode == _RELAXED):
            raise _CaptureError(f"{action} is not allowed while a graph is captured")

    def _memory(self) -> list[tuple[int, int]]:
        return [*self.call.memory(), *map(span, self._allocations.values())]

    def _kernel(self, stub: int) -> Kernel:
        if stub not in self._kernels:
            if self._driver < _FULL_CAPTURE:
                self._refuse_in_capture("before CUDA 12.3, loading a kernel", relaxable=True)
            start, size = ctypes.c_void_p(), ctypes.c_uint64()
            find = self.library.handle.llmkern_sim_kernel
            name = find(ctypes.c_void_p(stub), ctypes.byref(start), ctypes.byref(size))
            if name is None:
                raise LaunchError("the function is not a kernel")
            sm = self.call.gpu.sm
            entries = fatbin.entries(ctypes.string_at(start, size.value))
            fitting = [e for e in entries if e.kind == "ptx" and e.target.runs_on(sm)]
            if not fitting:
                raise SimulationError(f"{self.library.path.name} has no PTX for sm{sm}.")
            entry = max(fitting, key=lambda entry: entry.target.specificity)
            self._kernels[stub] = parse(entry.payload().decode(errors="replace")).kernel(
                name.decode()
            )
        return self._kernels[stub]

    def _check_bounds(self, start: int, size: int) -> None:
        regions = Regions(self._memory())
        if size and regions.holding(start, start + size) is None:
            problem = f"The host code's access to {regions.miss(start, start + size)}."
            raise SimulationError(problem, code="out-of-bounds")

    def _shape(self, config_address: int, kernel: Kernel) -> Shape:
        config = _LaunchConfig.from_address(config_address)
        attributes = {a.id: a.value for a in config.attributes[: config.attribute_count]}
        declared = (*kernel.directive("reqnctapercluster"), 1, 1, 1)
        x, y, z = attributes.get(_CLUSTER_DIMENSION, declared)[:3]
        overlaps = bool(attributes.get(_PROGRAMMATIC_SERIALIZATION, [0])[0])
        return Shape(
            tuple(config.grid), tuple(config.block), (x, y, z), config.shared_bytes, overlaps
        )

    def cudaLaunchKernelExC(self, config: int, stub: int, arguments: int) -> None:
        if self.call.failures:
            raise LaunchError("an earlier kernel faulted")
        kernel = self._kernel(stub)
        pointers = _array(ctypes.c_uint64, arguments, len(kernel.parameters))
        values = list(map(ctypes.string_at, pointers, [p.size for p in kernel.parameters]))
        shape = self._shape(config, kernel)
        if shape.overlaps_previous and self._driver < _FULL_CAPTURE:
            self._refuse_in_capture("before CUDA 12.3, an overlapped launch")
        self.call.gpu.launch(kernel, shape, values, self._memory(), self._granted.get(stub))

    def cudaFuncSetAttribute(self, stub: int, attribute: int, value: int) -> None:
        if attribute == _MAX_DYNAMIC_SHARED_BYTES:
            total, most = self._kernel(stub).static_shared_bytes + value, self.call.gpu.shared_bytes
            if total > most:
                raise LaunchError(f"a block can have {most} bytes of shared memory, not {total}")
            self._granted[stub] = value

    def cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        self, blocks: int, stub: int, threads: int, shared_bytes: int
    ) -> None:
        _answer(blocks, self.call.gpu.resident_blocks(self._kernel(stub), threads, shared_bytes))

    def cudaOccupancyMaxActiveClusters(self, clusters: int, stub: int, config: int) -> None:
        kernel, gpu = self._kernel(stub), self.call.gpu
        shape = self._shape(config, kernel)
        each = gpu.resident_blocks(kernel, prod(shape.block), shape.shared_bytes)
        _answer(clusters, each * gpu.multiprocessors // prod(shape.cluster))

    def cudaSetDevice(self, device: int) -> None:
        if device:
            raise LaunchError(f"there is no device {device}")

    def cudaGetDevice(self, device: int) -> None:
        _answer(device, 0)

    def cudaGetDeviceCount(self, count: int) -> None:
        _answer(count, 1)

    def cudaDriverGetVersion(self, version: int) -> None:
        _answer(version, _number(self._driver))

    def cuGetProcAddress(self, found: int, function: int, version: int, not_found: int) -> None:
        if version > _number(self._driver):
            raise LaunchError(f"a driver for CUDA {self._driver} has no functions of {version}")
        ctypes.c_uint64.from_address(function).value = found
        if not_found:
            _answer(not_found, not found)

    cudaGetDriverEntryPointByVersion = cuGetProcAddress

    def cudaGetDriverEntryPoint(self, found: int, function: int, not_found: int) -> None:
        self.cuGetProcAddress(found, function, _number(self._cuda), not_found)

    def cudaStreamIsCapturing(self, status: int) -> None:
        _answer(status, self.call.gpu.capturing)

    def cuThreadExchangeStreamCaptureMode(self, mode: int) -> None:
        given = ctypes.c_int.from_address(mode)
        given.value, self._capture_mode = self._capture_mode, given.value

    def cudaDeviceSynchronize(self) -> None:
        self._refuse_in_capture("synchronising")

    cudaStreamSynchronize = cudaDeviceSynchronize

    def cudaMalloc(self, address: int, size: int) -> None:
        self._refuse_in_capture("allocating", relaxable=True)
        buffer = limits.aligned(size)
        buffer[:] = 0xFF  # NaN in every floating-point type.
        self._allocations[buffer.ctypes.data] = buffer
        ctypes.c_uint64.from_address(address).value = buffer.ctypes.data

    def cudaFree(self, address: int) -> None:
        self._refuse_in_capture("freeing memory", relaxable=True)
        if address and self._allocations.pop(address, None) is None:
            raise LaunchError(f"{address:#x} did not come from cudaMalloc")

    def cudaDeviceGetAttribute(self, value: int, attribute: int) -> None:
        gpu = self.call.gpu
        answers = {  # By cudaDeviceAttr.
            1: limits.MAX_BLOCK_THREADS,
            **dict(enumerate((*limits.MAX_BLOCK, *limits.MAX_GRID), start=2)),
            8: limits.DEFAULT_SHARED_BYTES,
            10: 32,  # The warp's size.
            16: gpu.multiprocessors,
            38: gpu.multiprocessors * 384 * 1024,  # The L2 cache, in an H100's proportion.
            39: gpu.resident_threads,
            75: gpu.sm // 10,
            76: gpu.sm % 10,
            81: gpu.shared_bytes + SHARED_START,  # A multiprocessor's shared memory.
            97: gpu.shared_bytes,
        }
        if attribute not in answers:
            problem = f"The simulator does not know the device attribute {attribute}."
            raise SimulationError(problem, code="unsupported")
        _answer(value, answers[attribute])

    def cudaMemsetAsync(self, memory: int, value: int, size: int) -> None:
        self._check_bounds(memory, size)
        ctypes.memset(memory, value, size)

    def cudaMemcpyAsync(self, destination: int, source: int, size: int) -> None:
        self._check_bounds(destination, size)
        ctypes.memmove(destination, source, size)

    def cudaPeekAtLastError(self) -> int:
        return self._last_error

    def cudaGetLastError(self) -> int:
        error, self._last_error = self._last_error, 0
        return error

    def cudaGetErrorName(self, error: int) -> int | None:
        name = ctypes.c_char_p(_ERROR_NAMES.get(error, b"cudaErrorUnknown"))
        return ctypes.cast(name, ctypes.c_void_p).value

    def cudaGetErrorString(self, error: int) -> int:
        return ctypes.addressof(self._text)

    def cuTensorMapEncodeTiled(
        self,
        destination: int,
        element: int,
        rank: int,
        address: int,
        shape: int,
        strides: int,
        box: int,
        steps: int,
        interleave: int,
        swizzle: int,
        fill: int,
    ) -> None:
        plain = set(_array(ctypes.c_uint32, steps, rank)) <= {1} and not (interleave or fill)
        if not plain or element >= len(_ELEMENT_BYTES) or swizzle > 3:
            raise SimulationError(
                "The simulator knows only tensor maps with a plain element type and swizzle, "
                "element strides of 1, no interleaving, and zeros as fill.",
                code="unsupported",
            )
        described = tensor_map.TensorMap(
            address,
            _ELEMENT_BYTES[element],
            _array(ctypes.c_uint64, shape, rank),
            _array(ctypes.c_uint64, strides, rank - 1),
            _array(ctypes.c_uint32, box, rank),
            16 << swizzle,
        )
        if destination % tensor_map.ALIGNMENT:
            raise LaunchError(f"a tensor map must be aligned to {tensor_map.ALIGNMENT} bytes")
        if problem := described.problem():
            raise LaunchError(problem)
        if self.call.gpu.sm >= 100 and self._driver <= _LAST_WITH_TMA_BUG and not described.dense:
            described = replace(described, assumes_128_kib=True)
        ctypes.memmove(destination, described.encode(), tensor_map.SIZE)


def _array(element: Any, address: int, count: int) -> tuple[int, ...]:
    return tuple((element * count).from_address(address)) if count > 0 else ()


def _number(version: CudaVersion) -> int:
    return 1000 * version.major + 10 * version.minor


def _answer(address: int, value: int) -> None:
    ctypes.c_int.from_address(address).value = value
