"""Makes a Python function an op that torch.compile, export and fake tensors can see."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch.compiler import is_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])


@cache  # A library's ops last only as long as it does.
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]


def is_intercepted() -> bool:
    """Whether a dispatch mode or torch.jit.trace wants to see each op."""
    return bool(_len_torch_dispatch_stack() or _get_tracing_state())


def register_op(
    *,
    mutates: tuple[str, ...] = (),
    fake: Callable[..., Any] = lambda *arguments: None,
    parameters: type | None = None,
) -> Callable[[_Function], _Function]:
    """Register a function as `torch.ops.<package>.<name>`, with its annotations as the schema.

    An op either writes to the arguments named in `mutates` and returns nothing, or returns new
    tensors and has a `fake` that allocates them alike. Its first parameter is a tensor, none has
    a default, and all are passed by position. A function of `*arguments` that returns nothing can
    take its `parameters` from the fields of a NamedTuple.

    The dispatcher takes microseconds to box the arguments, so a call that nothing traces goes
    straight to the function.
    """

    def register(function: _Function) -> _Function:
        namespace, name = function.__module__.partition(".")[0], function.__name__.lstrip("_")
        library = _library(namespace)
        if parameters is not None:
            function.__dict__["__signature__"] = signature(parameters).replace(
                return_annotation=None
            )
        schema = torch.library.infer_schema(function, mutates_args=mutates, op_name=name)
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{namespace}::{name}", fake, lib=library)
        dispatch = getattr(getattr(torch.ops, namespace), name).default

        def call(*arguments: Any) -> Any:
            if (
                is_compiling()
                or type(arguments[0]) is not Tensor
                or arguments[0].is_meta
                or is_intercepted()
            ):
                return dispatch(*arguments)
            return function(*arguments)

        return cast(_Function, call)

    return register
