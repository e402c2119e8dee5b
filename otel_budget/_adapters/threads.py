"""Carries budgets into threads and thread pools. The app's own spans keep the parents that they would have had."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import wrapt

from otel_budget._budgets.refusals import describe
from otel_budget._calls.scope import LINK, Link, LooseLink, here, scope_under, surroundings, watching
from otel_budget._calls.state import state
from otel_budget._util.faults import guard, log_once
from otel_budget._util.patch import patch

_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")


def carry_into_threads() -> None:
    patch(threading.Thread, "start", _start_thread)
    patch(ThreadPoolExecutor, "submit", _submit)
    patch(Future, "add_done_callback", _add_callback)
    patch(BaseProcess, "start", _warn_of_process)
    wrapt.register_post_import_hook(_patch_pool, "multiprocessing.pool")
    wrapt.register_post_import_hook(_patch_process_pool, "concurrent.futures.process")


def _patch_pool(module: Any) -> None:
    for name in _POOL_METHODS:
        patch(module.Pool, name, _submit_to_pool)


def _patch_process_pool(module: Any) -> None:
    patch(module.ProcessPoolExecutor, "submit", _warn_of_process)


def _link(kind: type[Link]) -> Link | None:
    with guard("carrying a budget into a thread"):
        if watching():
            scope, span = surroundings()
            if scope is not None or span.get_span_context().is_valid:
                # A job that opens a span starts a new trace, and must still count against this one.
                bound = kind is Link and scope is None and state.settings.limits.binds
                return kind(scope_under(scope, span) if bound else scope, span)
    return None


def _run_linked(link: Link | None, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = LINK.set(link)
    try:
        return job(*args, **kwargs)
    finally:
        LINK.reset(token)


def _start_thread(wrapped: Any, thread: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    link = None if thread.ident is not None or thread.name.startswith("otel-budget") else _link(LooseLink)
    if link is not None:
        own, run = vars(thread).get("run"), thread.run

        def run_linked() -> None:
            if own is None:  # break the cycle between the thread and this closure
                del thread.run
            else:
                thread.run = own
            _run_linked(link, run)

        thread.run = run_linked
    return wrapped(*args, **kwargs)


def _submit(wrapped: Any, _pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A job with no link is wrapped too: its worker thread may have been started inside some other run.
    return wrapped(partial(_run_linked, _link(Link), args[0]), *args[1:], **kwargs) if args else wrapped(**kwargs)


def _add_callback(wrapped: Any, _future: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _submit(wrapped, None, args or tuple(kwargs.values()), {})


def _submit_to_pool(wrapped: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from multiprocessing.pool import ThreadPool

    if not isinstance(pool, ThreadPool):
        return _warn_of_process(wrapped, pool, args, kwargs)
    if "func" in kwargs:
        args = (kwargs.pop("func"), *args)
    return _submit(wrapped, pool, args, kwargs)


def _warn_of_process(wrapped: Any, _owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for budget in (*here()[0].budgets, state.process) if watching() else ():
        if budget.limits.binds:
            message = "The limits of %s do not reach other processes. If they call models, cap them with a Quota."
            log_once("process", message, describe(budget))
    return wrapped(*args, **kwargs)
