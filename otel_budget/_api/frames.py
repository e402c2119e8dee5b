"""Tells from the call stack how a `with` block is being entered, which decides what its run can cover."""

from __future__ import annotations

import inspect
from types import FrameType

_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = "__enter__", "__aenter__", "enter_context", "enter_async_context"


def is_being_entered(generator: FrameType) -> bool:
    """Whether the generator is used as a context manager, like a FastAPI dependency. Its run then spans its `yield`."""
    return generator.f_back is not None and generator.f_back.f_code.co_name in _ENTERING


def generators_around(caller: FrameType | None) -> tuple[list[int], str]:
    """The ids of the generator frames that a `with` block stands in, directly or through the app's context managers.

    Also the name of the module whose code entered the block, if that is not a generator.
    """
    generators = []
    while caller is not None and (caller.f_code.co_flags & _GENERATORS or caller.f_code.co_name in _ENTERING):
        if caller.f_code.co_flags & _GENERATORS:
            generators.append(id(caller))
            if not is_being_entered(caller):
                return generators, ""
        caller = caller.f_back
    return generators, "" if caller is None else caller.f_globals.get("__name__") or ""
