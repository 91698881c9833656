"""PTX's data types as NumPy sees them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Dtype: TypeAlias = np.dtype[Any]

# A type for moving this many bytes unchanged. NumPy moves complex numbers faster than raw bytes.
RAW_DTYPES: dict[int, Dtype] = {
    size: np.dtype(code)
    for size, code in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16", 32: "V32"}.items()
}
# As every float type, a run of these bytes is NaN.
POISON = 0xFF


@dataclass(frozen=True, eq=False)
class Type:
    name: str
    bits: int
    element: Dtype  # A packed type such as f16x2 holds two.

    @cached_property
    def is_float(self) -> bool:
        return self.name[0] in "fe" or self.name.startswith("bf")

    @cached_property
    def is_narrow(self) -> bool:
        """Whether it is a float that is computed as float32."""
        return self.is_float and self.element.itemsize < 4

    @property
    def is_packed(self) -> bool:
        return self.name.endswith("x2")

    @cached_property
    def limits(self) -> Any:
        return ml_dtypes.finfo(self.element)  # type: ignore[no-untyped-call]

    @cached_property
    def _values(self) -> Array:
        size = self.element.itemsize
        with np.errstate(invalid="ignore"):
            return np.arange(1 << 8 * size, dtype=f"u{size}").view(self.element).astype(np.float32)

    def widen(self, raw: Array) -> Array:
        """The elements in `raw` as float32, which is exact for those of one or two bytes."""
        return self._values.take(raw.view(RAW_DTYPES[self.element.itemsize]), mode="clip")

    def round(self, exact: Array, mode: str = "rn") -> Array:
        """Round to this float type: to nearest, to zero (`rz`), down (`rm`) or up (`rp`)."""
        nearest = exact.astype(self.element, copy=False)
        if mode == "rn":
            return nearest
        error = nearest.astype(np.longdouble if exact.dtype.kind in "iu" else np.float64) - exact
        wrong, towards = {
            "rz": (error * np.sign(exact) > 0, 0),
            "rm": (error > 0, -np.inf),
            "rp": (error < 0, np.inf),
        }[mode]
        return np.where(wrong, np.nextafter(nearest, np.array(towards, self.element)), nearest)


def _types() -> dict[str, Type]:
    types = [Type("pred", 1, np.dtype(bool)), Type("b128", 128, RAW_DTYPES[16])]
    for bits in (8, 16, 32, 64):
        for letter, code in (("b", "u"), ("u", "u"), ("s", "i")):
            types.append(Type(f"{letter}{bits}", bits, np.dtype(f"{code}{bits // 8}")))
    types += Type("f32", 32, np.dtype("f4")), Type("f64", 64, np.dtype("f8"))
    narrow = {
        "f16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
    }
    for name, scalar in narrow.items():
        element = np.dtype(scalar)
        bits = 8 * element.itemsize
        types += Type(name, bits, element), Type(f"{name}x2", 2 * bits, element)
    return {kind.name: kind for kind in types}


TYPES = _types()
PRED, B16, B32, B64, B128 = (TYPES[name] for name in ("pred", "b16", "b32", "b64", "b128"))
U32, S32, S64, F32 = (TYPES[name] for name in ("u32", "s32", "s64", "f32"))
INTEGERS = frozenset(name for name, kind in TYPES.items() if kind.element.kind in "iu")
FLOATS = frozenset(name for name, kind in TYPES.items() if kind.is_float)


def raw(bits: int) -> Type:
    """The untyped type of that width."""
    return PRED if bits == 1 else TYPES[f"b{bits}"]


def flush_subnormals(values: Array, kind: Type) -> Array:
    flushed: Array = values * (np.abs(values) >= float(kind.limits.smallest_normal))
    return flushed
