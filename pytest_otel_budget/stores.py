"""Tells otel_budget, here and in child processes, that tests are running, so that it leaves real quota stores alone."""

from __future__ import annotations

import glob
import json
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import pytest

_VARIABLE = "_OTEL_BUDGET_TEST_STORES"  # otel_budget._budgets.stores.under_test reads this, and `rules`
_OUTSIDE_TESTS = os.environ.get("PYTEST_CURRENT_TEST")  # None, unless a test started this pytest

rules: str | None = None
test_files: set[str] = set()
_known_real = {os.environ.get("OTEL_BUDGET_STORE")}  # and those that the app names as it is imported


@contextmanager
def real_stores_replaced(own: Sequence[str], basetemp: str | os.PathLike[str] | None) -> Iterator[None]:
    """The folder is made only if some test uses a quota."""
    global rules
    folder = os.path.join(tempfile.gettempdir(), f"otel-budget-tests-{os.urandom(8).hex()}")
    before = rules
    rules = json.dumps({"folder": folder, "own": list(own), "basetemp": basetemp and os.path.abspath(basetemp)})
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(_VARIABLE, rules)
            yield
    finally:
        rules = before
        shutil.rmtree(folder, ignore_errors=True)


def keep_if_a_test_names(url: str) -> None:
    """A store that test code names is the tests' own from now on, in child processes too."""
    global rules
    if rules is None:
        return
    passed, mentioned = _values_in_test_code()
    if _is_among(url, passed) or (_is_among(url, mentioned) and not _is_among(url, _known_real)):
        known = json.loads(rules)
        known["own"] = sorted({*known["own"], glob.escape(url)})
        os.environ[_VARIABLE] = rules = json.dumps(known)
    elif os.environ.get("PYTEST_CURRENT_TEST") == _OUTSIDE_TESTS:
        _known_real.add(url)


def _values_in_test_code() -> tuple[list[object], list[object]]:
    """The store that test code passes to instrument(), and the literals and variables of its running functions."""
    passed: list[object] = []
    mentioned: list[object] = []
    store = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code, file = frame.f_code, str(frame.f_globals.get("__file__"))
        if file in test_files or os.path.basename(file) == "conftest.py":
            passed.append(store)
            if code.co_name != "<module>":  # which may have imported the app's settings
                mentioned += (*code.co_consts, *map(frame.f_globals.get, code.co_names))
                mentioned += (value for name, value in frame.f_locals.items() if name.isidentifier())  # not pytest's
        is_instrument = frame.f_globals.get("__name__") == "otel_budget._api.instrument"
        store = frame.f_locals.get("settings", {}).get("store") if is_instrument else None
    return passed, mentioned


def _is_among(url: str, values: Iterable[object]) -> bool:
    from otel_budget._config.store_url import check_store_url

    for value in values:
        with suppress(ValueError):
            if isinstance(value, str) and check_store_url(value) == url:
                return True
    return False
