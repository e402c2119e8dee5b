"""Finds our error inside a framework's."""

from __future__ import annotations

import copy

from otel_budget._errors import ErrorAgent

_DEEPEST = 16


def wrapped_stop(error: BaseException, earlier: BaseException | None) -> ErrorAgent | None:
    """A copy of the limit error that caused `error`, to be raised from it without making a cycle.

    An error raised `from None`, and a web framework's response, were chosen by the app and stay as they are.
    `earlier` was already being handled when the run began, so it is no news.
    """
    chosen = any(kind.__name__ in ("HTTPException", "APIException") for kind in type(error).__mro__)
    if chosen or isinstance(error, ErrorAgent) or not isinstance(error, Exception):
        return None
    cause = stop_behind(error)
    if cause is None or cause is stop_behind(earlier):
        return None
    stop = copy.copy(cause)
    stop.response = cause.response
    return stop


def stop_behind(error: BaseException | None, depth: int = _DEEPEST) -> ErrorAgent | None:
    """Return the limit's error that caused this one, if any.

    A group counts only if limits caused all of it, so that no other failure is hidden.
    """
    if error is None or isinstance(error, ErrorAgent):
        return error
    if depth == 0:
        return None
    if isinstance(error, BaseExceptionGroup):
        stops = [stop_behind(member, depth - 1) for member in error.exceptions]
        return None if None in stops else stops[0]
    if error.__suppress_context__:
        return stop_behind(error.__cause__, depth - 1)
    # A KeyError or an OSError inside a handler is a failure of its own, and must not be hidden.
    wraps = type(error).__module__ != "builtins" or type(error) in (Exception, RuntimeError, ValueError)
    return stop_behind(error.__context__, depth - 1) if wraps else None
