"""Context variables that are set for the length of a coroutine."""

from __future__ import annotations

from contextvars import ContextVar, Token
from typing import TypeVar

T = TypeVar("T")


def reset(variable: ContextVar[T], token: Token[T]) -> bool:
    """Reset a variable. Returns False if the coroutine was dropped, and is being collected in another context."""
    try:
        variable.reset(token)
    except ValueError:
        return False
    return True
