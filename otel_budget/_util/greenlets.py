"""Reads context variables from inside a bare greenlet, which starts with an empty context."""

from __future__ import annotations

import sys
from contextvars import Context, ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_UNSET: Any = object()


def inherited(variable: ContextVar[T | None]) -> T | None:
    """The variable's value here or, in a bare greenlet that has not set it, in the greenlet that made this one.

    The greenlets of gevent and eventlet have the event loop as their parent, so they get their values when spawned.
    """
    value: T | None = variable.get(_UNSET)
    if value is not _UNSET:
        return value
    if (module := sys.modules.get("greenlet._greenlet")) is not None:
        current = module.getcurrent()
        while type(current) is module.greenlet and (current := current.parent) is not None:
            context: Context | None = current.gr_context
            if context is not None and variable in context:
                return context[variable]
    return None
