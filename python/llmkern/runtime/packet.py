"""An op's arguments as the words that `llmkern/op.h` describes."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol

from .errors import ArgumentError


class Tensor(Protocol):
    """As much of a torch tensor as crosses into a library."""

    @property
    def dtype(self) -> object: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def stride(self) -> tuple[int, ...]: ...
    def data_ptr(self) -> int: ...


Argument = Tensor | int | float | None

_ABSENT, _INTEGER, _REAL, _TENSOR = range(4)
_DTYPES = (  # In the order of llmkern::Dtype.
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
)


class _TensorHeaders(dict[object, int]):
    def __missing__(self, dtype: object) -> int:
        name = str(dtype).removeprefix("torch.")
        if name not in _DTYPES:
            raise ArgumentError(
                f"A kernel cannot take a tensor of {dtype}.",
                fix=f"Convert it to one of {', '.join(_DTYPES)}.",
            )
        self[dtype] = _TENSOR | _DTYPES.index(name) << 8
        return self[dtype]


_TENSOR_HEADERS = _TensorHeaders()


class _Kinds(dict[type, int]):
    """Looking a type up here takes less time than `isinstance` takes to say no."""

    def __missing__(self, of: type) -> int:
        self[of] = _INTEGER if issubclass(of, int) else _REAL if issubclass(of, float) else _TENSOR
        return self[of]


_KINDS = _Kinds()


@cache
def _packer(words: int, reals: tuple[int, ...]) -> Callable[..., bytes]:
    return struct.Struct("".join("d" if word in reals else "q" for word in range(words))).pack


def _pack(arguments: Sequence[Any]) -> bytes:
    words: list[int | float] = [len(arguments)]
    reals: tuple[int, ...] = ()  # Which of the words are.
    for argument in arguments:
        if argument is None:
            words.append(_ABSENT)
        elif (kind := _KINDS[type(argument)]) == _TENSOR:
            strides = argument.stride()
            words.append(_TENSOR_HEADERS[argument.dtype] | len(strides) << 16)
            words.append(argument.data_ptr())
            words += argument.shape
            words += strides
        else:
            words.append(kind)
            if kind == _REAL:
                reals += (len(words),)
            words.append(argument)
    return _packer(len(words), reals)(*words)


def pack(op: str, arguments: Sequence[Argument]) -> bytes:
    try:
        return _pack(arguments)
    except (AttributeError, struct.error) as error:
        raise ArgumentError(
            f"{op}: {next(_misfits(arguments))}",
            fix="Pass a tensor, None, a float, or an int of up to 64 bits.",
        ) from error


def _misfits(arguments: Sequence[Argument]) -> Iterator[str]:
    for position, argument in enumerate(arguments, 1):
        try:
            _pack([argument])
        except struct.error:
            yield f"argument {position} is {argument}"
        except AttributeError:
            yield f"argument {position} is a {type(argument).__name__}"


def address_words(body: bytes) -> list[int]:
    """Which words of packed arguments are tensors' addresses."""
    words, found, word = memoryview(body).cast("q"), [], 1
    while word < len(words):
        header = words[word]
        if header & 0xFF == _TENSOR:
            found.append(word + 1)
        word += 1 if header == _ABSENT else 2 + 2 * (header >> 16)
    return found
