"""Keeps torch.compile out of the functions that communicate."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def eager(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch.compiler.disable, which as a decorator would add seconds to `import ioattn`."""

    @wraps(function)
    def wrapper(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        run = function
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
        return run(*arguments, **keywords)

    return wrapper
