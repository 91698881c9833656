from typing import ClassVar

import torch
from torch.utils._pytree import tree_map_only


class Wrapper(torch.Tensor):
    """Like DTensor, it has no memory of its own. It notes each op, and runs it on what it wraps."""

    seen: ClassVar = []

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func)
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return func(*args, **kwargs)
