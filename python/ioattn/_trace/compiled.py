"""Runs a user's function inside torch.compile.

The compiler knows every operator on a tensor, but only some on other objects. The function
therefore gets tensors that stand in for the symbols, and a mode applies each operation to the
symbols instead. Nothing reads the stand-ins, so the compiler drops them from its graph.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ioattn._torch import call_with_side_effects, constant_result
from ioattn._trace.operations import OPERATORS, OTHER_OPERATORS, call, leaves_of
from ioattn._trace.symbols import Symbol, Trace

#: A strict export passes Python's own operators to a mode, and cannot read their names.
_NAMES = {
    getattr(operator, f"__{name}__"): f"__{name}__"
    for name in (*OPERATORS, *(f"i{name}" for name in OPERATORS), *OTHER_OPERATORS, "getitem")
}
#: These are the names under which `+=` and its like arrive, and those of their plain forms.
_IN_PLACE = {
    **{f"__i{name}__": name for name in OPERATORS},
    **{f"{name}_": name for name in ("add", "sub", "mul", "div", "remainder", "pow")},
}


def run_compiled(function: Callable[..., Any], trace: Trace, inputs: list[Symbol]) -> Any:
    # Entering a mode counts as a side effect, although leaving it undoes that.
    return call_with_side_effects(_run_on_stand_ins, function, trace, inputs)


def _run_on_stand_ins(function: Callable[..., Any], trace: Trace, inputs: list[Symbol]) -> Any:
    mode = _StandIns(trace)
    arguments = [mode.stand_in(symbol) for symbol in inputs]
    with mode:
        returned = function(*arguments)
    return mode.resolved(returned)


@constant_result
def _name_of(function: Any) -> str:
    """From PyTorch 2.13 to 2.15, the compiler misreads the names of some functions."""
    return str(function.__name__)


class _StandIns(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.zero = trace.like[..., :0].sum()
        self.symbols: dict[Tensor, Symbol | None] = {}

    def stand_in(self, symbol: Symbol) -> Tensor:
        # If q requires a gradient then so does this, and no autograd.Function passes unnoticed.
        tensor = self.zero.to(symbol.dtype, copy=True)
        self.symbols[tensor] = symbol
        return tensor

    def resolved(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple([self.resolved(each) for each in value])
        if not self._stands_in(value):
            return value
        if self.symbols[value] is None:
            self.trace.refuse("uses a value after changing it in place", "Assign the result")
        return self.symbols[value]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not any(map(self._stands_in, leaves_of([args, list(kwargs.values())]))):
            return function(*args, **kwargs)
        name = _NAMES.get(function) or _name_of(function)
        if name == "__get__":  # It reads an attribute, such as the dtype.
            return function(*args)
        operands, keywords = self.resolved(args), {k: self.resolved(x) for k, x in kwargs.items()}
        if name in _IN_PLACE:
            name = _IN_PLACE[name]
            if isinstance(args[0], Tensor):
                self.symbols[args[0]] = None
        return self.stand_in(call(self.trace, function, name, operands, keywords))

    def _stands_in(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self.symbols
