"""Wraps other packages' methods, in a way that can be undone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import wrapt

Args = tuple[Any, ...]
Wrapper = Callable[[Any, Any, Args, dict[str, Any]], Any]

_patches: dict[tuple[Any, str], tuple[Any, Any]] = {}  # by owner and name: our wrapper, and what it replaced


def patch(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Wrap a method or a module's function, once. Raises `AttributeError` if it is not there."""
    if (owner, name) in _patches:
        return
    if name not in vars(owner):
        raise AttributeError(f"{getattr(owner, '__name__', owner)}.{name} is not where it used to be")
    original = vars(owner)[name]
    _replace(owner, name, wrapper)
    # Another tracer may have copied the method onto a subclass, which then never calls the base class's.
    for subclass in _subclasses(owner) if isinstance(owner, type) else ():
        copy = vars(subclass).get(name)
        copied = copy is not None and inspect.unwrap(copy) is inspect.unwrap(original)
        if copied and (subclass, name) not in _patches and not _contains(copy, wrapper):
            _replace(subclass, name, wrapper)


def for_both(wrapper: Callable[..., Any]) -> tuple[Wrapper, Wrapper]:
    """For a sync and for an async client, from a wrapper whose first argument says which. Index it by that."""
    return partial(wrapper, False), partial(wrapper, True)


def without_our_wrapper(method: Any) -> Any:
    wrapper = getattr(method, "_self_wrapper", None)
    return method.__wrapped__ if any(ours._self_wrapper is wrapper for ours, _ in _patches.values()) else method


def unpatch_all() -> None:
    """A wrapper that someone else has wrapped since stays where it is, and passes calls through."""
    for (owner, name), (ours, original) in list(_patches.items()):
        if vars(owner).get(name) is ours:
            setattr(owner, name, original)
            del _patches[owner, name]
        elif not _contains(vars(owner).get(name), ours._self_wrapper):
            del _patches[owner, name]


def _replace(owner: Any, name: str, wrapper: Wrapper) -> None:
    original = vars(owner)[name]
    ours = wrapt.FunctionWrapper(original, wrapper)
    setattr(owner, name, ours)
    _patches[owner, name] = ours, original


def _contains(function: Any, wrapper: Wrapper) -> bool:
    while function is not None:
        if getattr(function, "_self_wrapper", None) is wrapper:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)
