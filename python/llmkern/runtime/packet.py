"""An op's arguments as the words that `llmkern/op.h` describes."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from struct import error as TooLarge
from typing import Any

from .errors import ArgumentError
from .operands import Operand

_ABSENT, _INTEGER, _REAL, _TENSOR = range(4)
_DTYPES = (  # In the order of llmkern::Dtype.
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
)
_word, _integer, _real = Struct("q").pack, Struct("qq").pack, Struct("qd").pack
_NONE = _word(_ABSENT)


class Packet:
    """Operands, numbers and None, packed. Only the tensors' addresses are still to be filled in."""

    __slots__ = "_gaps", "_words"

    def __init__(self, *arguments: Any) -> None:
        body = bytearray(_word(len(arguments)))
        gaps = []  # A word, and the index of the tensor whose address it takes.
        try:
            for argument in arguments:
                if argument is None:
                    body += _NONE
                elif type(argument) is Operand:
                    gaps.append((len(body) // 8 + 1, argument.index))
                    body += argument.packed or _pack(argument)
                elif isinstance(argument, int):
                    body += _integer(_INTEGER, argument)
                elif isinstance(argument, float):
                    body += _real(_REAL, argument)
                else:
                    raise TypeError
        except (TooLarge, TypeError):
            position = [each is argument for each in arguments].index(True) + 1
            found = argument if isinstance(argument, int) else f"a {type(argument).__name__}"
            raise ArgumentError(
                f"The op's argument {position} is {found}.",
                fix="Pass a tensor, None, a float, or an int of up to 64 bits.",
            ) from None
        self._words, self._gaps = array("q", body), gaps

    def fill(self, addresses: Sequence[int]) -> bytes:
        words = self._words[:]
        for word, index in self._gaps:
            words[word] = addresses[index]
        return words.tobytes()


def _pack(operand: Operand) -> bytes:
    header, pack = _format(operand.dtype, len(operand.shape))
    operand.packed = pack(header, 0, *operand.shape, *operand.strides)
    return operand.packed


@cache
def _format(dtype: object, ndim: int) -> tuple[int, Callable[..., bytes]]:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ArgumentError(
            f"A kernel cannot take a tensor of {dtype}.",
            fix=f"Convert it to one of {', '.join(_DTYPES)}.",
        )
    return _TENSOR | _DTYPES.index(name) << 8 | ndim << 16, Struct(f"{2 + 2 * ndim}q").pack
