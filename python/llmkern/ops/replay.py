"""Skips a function's checks when it gets the same shapes and options again, on other memory.

A model calls attention alike in every layer, and most of a call's time on the host goes into
checking and describing its arguments. So one call's packets are kept, and later calls only
write their addresses into them.

That is right for a function that decides by nothing but its arguments' shapes, strides, dtypes,
devices and alignment, and changes tensors only through kernels. A call that hands a kernel a copy,
or reads a tensor on the host, is recognised and never replayed.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from llmkern._C import kernels
from llmkern.runtime import packet, simulation
from llmkern.runtime.registry import is_intercepted
from llmkern.runtime.shim import Recording, recording

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MOST_SIGNATURES = 256  # Lengths change as a model generates, so old signatures are dropped.
_TENSORS = {Tensor, torch.nn.Parameter}
_CONSTANTS = {type(None), bool, int, float, str}


def fresh(tensor: Tensor) -> Tensor:
    """Declare a new, contiguous and uninitialised tensor, which a replay allocates anew."""
    if not is_compiling() and (recorded := recording.get()):
        recorded.allocations.append(tensor)
    return tensor


@dataclass(frozen=True)
class _Replay:
    """Its indices count through the call's tensors, and then through the allocations."""

    allocations: list[tuple[tuple[int, ...], torch.dtype]]
    launches: list[tuple[str, str, "array[int]", list[tuple[int, int]]]]  # With (word, index).
    results: list[int]

    def run(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        for shape, dtype in self.allocations:
            tensors.append(tensors[0].new_empty(shape, dtype=dtype))
            addresses.append(tensors[-1].data_ptr())
        for kernel, op, template, places in self.launches:
            words = template[:]
            for word, index in places:
                words[word] = addresses[index]
            kernels.send(kernel, op, words.tobytes(), tensors)
        if len(self.results) == 1:
            return tensors[self.results[0]]
        return tuple(tensors[index] for index in self.results)


def replayed(function: _Function) -> _Function:
    """For a function that returns a tensor, or several in a tuple."""
    # torch 2.6's compiler would fail on the signatures if they were in the closure themselves.
    replayer = _Replayer(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_intercepted():
            return function(*args, **kwargs)
        return replayer.call(args, kwargs)

    return cast(_Function, call)


class _Replayer:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._sightings: dict[tuple[object, ...], int] = {}
        self._replays: dict[tuple[object, ...], _Replay | None] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, addresses = [], []
        facts: list[object] = [simulation.active, torch.is_grad_enabled(), *kwargs]
        for value in (*args, *kwargs.values()):
            kind = type(value)
            if kind in _TENSORS:
                tensors.append(value)
                addresses.append(address := value.data_ptr())
                facts += value.dtype, value.shape, value.stride(), value.device
                facts += value.requires_grad, address % 16, addresses.index(address)
            elif kind in _CONSTANTS or (kind is tuple and _CONSTANTS.issuperset(map(type, value))):
                facts += kind, value
            else:
                return self._function(*args, **kwargs)

        signature = tuple(facts)
        if replay := self._replays.get(signature):
            return replay.run(tensors, addresses)

        if len(self._sightings) >= _MOST_SIGNATURES:
            self._sightings.clear()
            self._replays.clear()
        # Recording takes as long as a call, so it waits until a signature has come back.
        self._sightings[signature] = count = self._sightings.get(signature, 0) + 1
        if count != 2:
            return self._function(*args, **kwargs)

        token = recording.set(recorded := Recording())
        try:
            result = self._function(*args, **kwargs)
        finally:
            recording.reset(token)
        self._replays[signature] = _replay_of(recorded, tensors, result)
        return result


def _replay_of(recorded: Recording, inputs: Sequence[Tensor], result: Any) -> _Replay | None:
    """None unless every input reached a kernel, and all else that did was `fresh`."""
    known = [*inputs, *recorded.allocations]
    addresses = [tensor.data_ptr() for tensor in known]
    results = result if isinstance(result, tuple) else (result,)
    launches = [
        (kernel, op, array("q", body), packet.address_words(body))
        for kernel, op, body in recorded.launches
    ]
    used = {words[word] for _, _, words, places in launches for word in places}
    returned = [tensor.data_ptr() for tensor in results]
    if used != set(addresses) or 0 in used or not used.issuperset(returned):
        return None
    # A single value may have been read on the host, while another input took its address there.
    if any(each.numel() == 1 and addresses.count(each.data_ptr()) > 1 for each in inputs):
        return None

    indices = []
    for tensor, address in zip(results, returned, strict=True):
        index = addresses.index(address)
        if index >= len(inputs):
            known[index] = tensor  # It may be the allocation in another shape.
        elif addresses.count(address) > 1 or tensor is not inputs[index]:
            return None  # Which input is returned would be a guess.
        indices.append(index)
    return _Replay(
        [(tuple(tensor.shape), tensor.dtype) for tensor in known[len(inputs) :]],
        [
            (kernel, op, words, [(word, addresses.index(words[word])) for word in places])
            for kernel, op, words, places in launches
        ],
        indices,
    )
