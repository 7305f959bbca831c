"""Errors that both flash_attn's callers and ioattn's can catch."""

import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class BadValue(RuntimeError, ValueError):
    pass


class BadType(RuntimeError, TypeError):
    pass


def reworded(
    **names: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Makes a function's errors RuntimeErrors too, and puts `names` in place of ioattn's.

    It is for inner functions. Callers read the public ones with inspect.getfullargspec, which does
    not see through a wrapper, and torch.compile keeps one small cache for all that share one.
    """
    names = {"scale": "softmax_scale", **names}

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            try:
                return function(*arguments, **keywords)
            except (BadType, BadValue):
                raise
            except (TypeError, ValueError) as error:
                message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
                kind = BadType if isinstance(error, TypeError) else BadValue
                raise kind(message.replace("rotary.", "rotary_")) from error

        return call

    return decorate
