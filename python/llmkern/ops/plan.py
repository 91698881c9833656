"""Plans: what a call does, worked out once for all calls with the same layouts and options.

A planner is a function that takes a `Planner` and a call's arguments. It checks them, and says
which tensors to allocate, which PyTorch functions to run and which kernels to launch. In place of
each tensor it gets an `Operand`, which has the layout but no memory, so what it decides holds for
every call that looks alike. A model calls its ops alike in every layer, and most calls only fill
their addresses into a plan that is already made.

There are two kinds of planner. An `op` is what torch sees. A `function` is what users call, and
only checks, allocates and calls ops. So where torch needs to see a call, as its compiler does, the
function can run on the tensors themselves, and the op makes its own plan when torch calls it.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from inspect import Signature, signature
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from llmkern._C import kernels
from llmkern.ops.overlap import Guard, Permit
from llmkern.runtime import simulation
from llmkern.runtime.errors import LaunchError
from llmkern.runtime.operands import Operand, describe
from llmkern.runtime.packet import Packet
from llmkern.runtime.registry import needs_dispatcher, register_op

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_MOST_PLANS = 1024  # Lengths change as a model generates, so old plans are dropped.


class Planner:
    """What a `function` may do. This class does each thing at once, and `Plan` notes it down."""

    def new(self, like: Any, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Any:
        """A contiguous, uninitialised tensor, by default with the shape and dtype of `like`."""
        if shape is None:
            return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
        return like.new_empty(shape, dtype=dtype)

    def run(self, step: Callable[..., object], *arguments: Any) -> None:
        """Call a PyTorch function that writes to some of its arguments."""
        step(*arguments)

    def read(self, tensor: Any) -> Any:
        """The value of a tensor of one element, which waits for its GPU."""
        return tensor.item()


class _ReadsTensor(Exception):
    """No plan can serve a call that depends on a tensor's value."""


class Plan(Planner):
    """Operands' indices count through the call's own tensors, and then through the new ones."""

    def __init__(self, given: int) -> None:
        self.given = given
        self.allocations: list[Operand] = []
        self.guards: list[Guard] = []  # One for each of the call's tensors that is written to.
        self.permits: list[Permit] = []
        self.steps: list[tuple[Callable[..., None], Any]] = []
        self.result: Any = None  # Nothing, an operand, or a tuple of them.

    def new(self, like: Any, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Any:
        shape = like.shape if shape is None else shape
        index = self.given + len(self.allocations)
        new = Operand(index, dtype or like.dtype, shape, _contiguous_strides(shape), like.device)
        self.allocations.append(new)
        return new

    def run(self, step: Callable[..., object], *arguments: Any) -> None:
        self.steps.append((_run, (step, arguments)))

    def read(self, tensor: Any) -> Any:
        raise _ReadsTensor

    def launch(self, family: str, op: str, packet: Packet, subject: str = "") -> None:
        """Run an op of a kernel family. If it fails, `subject` tells the error what it was for."""
        self.steps.append((_launch, (family, op, packet, subject or op)))

    def copy(self, operand: Any, dtype: Any = None) -> Any:
        copy = self.new(operand, None, dtype)
        self.run(Tensor.copy_, copy, operand)
        return copy

    def contiguous(self, operand: Any) -> Any:
        """`operand`, or a contiguous copy. None stays None."""
        if operand is None or operand.strides == _contiguous_strides(operand.shape):
            return operand
        dims = zip(operand.shape, operand.strides, _contiguous_strides(operand.shape), strict=True)
        return self.copy(operand) if any(n > 1 and a != b for n, a, b in dims) else operand

    def permit(self, *pairs: tuple[Any, Any]) -> None:
        """Let the first two be one view though it is written to, if each further two are too."""
        self.permits.append(pairs)

    def execute(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        for new in self.allocations:
            tensor = torch.empty_strided(new.shape, new.strides, dtype=new.dtype, device=new.device)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        for guard in self.guards:
            guard.check(addresses, self.permits)
        for guard in self.guards:
            increment_version(tensors[guard.written.index])
        for step, details in self.steps:
            step(tensors, addresses, details)

        result = self.result
        if type(result) is tuple:
            return tuple([tensors[operand.index] for operand in result])
        return result and tensors[result.index]


def view(operand: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """The same memory in another layout, for a kernel."""
    return Operand(operand.index, operand.dtype, shape, strides, operand.device, operand.aligned)


@lru_cache(maxsize=_MOST_PLANS)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return tuple(reversed(strides))


def _run(tensors: list[Tensor], addresses: list[int], details: Any) -> None:
    step, arguments = details
    step(*[tensors[each.index] if type(each) is Operand else each for each in arguments])


def _launch(tensors: list[Tensor], addresses: list[int], details: Any) -> None:
    family, op, packet, subject = details
    try:
        kernels.send(family, op, packet.fill(addresses), tensors)
    except LaunchError as error:
        device = tensors[0].device
        gpu = torch.cuda.get_device_name(device) if tensors[0].is_cuda else "simulated"
        message = f"{subject} failed on {device} ({gpu}).\n  {error.message}"
        raise LaunchError(message, fix=error.fix) from None


@lru_cache(maxsize=_MOST_PLANS)
def make_plan(
    planner: Callable[..., Any], simulator: object, given: int, keywords: tuple[str, ...], *all: Any
) -> Plan | None:
    """The plan for `all` the arguments, of which `given` are operands and the last `keywords`."""
    plan, split = Plan(given), len(all) - len(keywords)
    try:
        plan.result = planner(plan, *all[:split], **dict(zip(keywords, all[split:], strict=True)))
    except _ReadsTensor:
        return None
    return plan


_AT_ONCE = Planner()


def function(
    planner: Callable[Concatenate[Planner, _Parameters], _Result],
) -> Callable[_Parameters, _Result]:
    """Makes a public function of a planner that returns its tensors, one or several in a tuple."""

    @wraps(planner)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not needs_dispatcher(arguments := (*args, *kwargs.values())):
            described, tensors, addresses = describe(arguments)
            plan = make_plan(planner, simulation.active, len(tensors), tuple(kwargs), *described)
            if plan is not None:
                return plan.execute(tensors, addresses)
        return planner(_AT_ONCE, *args, **kwargs)

    call.__dict__["__signature__"] = _without_plan(planner)
    return call


def op(
    *, mutates: tuple[str, ...], parameters: type | None = None
) -> Callable[[Callable[Concatenate[Plan, _Parameters], None]], Callable[..., None]]:
    """Makes an op of a planner that returns nothing. Other planners call it with their own plan.

    A planner of `*arguments` takes its `parameters` from the fields of a NamedTuple.
    """

    def register(planner: Callable[..., None]) -> Callable[..., None]:
        schema = signature(parameters) if parameters else _without_plan(planner)
        names = tuple(schema.parameters)
        positions = [names.index(name) for name in mutates]

        def call(plan: Any, *arguments: Any) -> None:
            if plan is _AT_ONCE:
                dispatch(*arguments)
                return
            for position in positions:
                if (written := arguments[position]) is not None and written.index < plan.given:
                    plan.guards.append(Guard(written, names, arguments))
            planner(plan, *arguments)

        @wraps(planner)
        def implementation(*arguments: Any) -> None:
            described, tensors, addresses = describe(arguments)
            plan = make_plan(call, simulation.active, len(tensors), (), *described)
            cast(Plan, plan).execute(tensors, addresses)

        implementation.__dict__["__signature__"] = schema.replace(return_annotation=None)
        dispatch = register_op(mutates=mutates)(implementation)
        return call

    return register


def _without_plan(planner: Callable[..., Any]) -> Signature:
    whole = signature(planner)
    return whole.replace(parameters=list(whole.parameters.values())[1:])
