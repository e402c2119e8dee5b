"""Under pytest, a quota store that is not the tests' own is replaced by a temporary file."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from otel_budget._budgets.stores.location import default_path
from otel_budget._util.faults import log

_VARIABLE = "_OTEL_BUDGET_TEST_STORES"  # set by pytest_otel_budget.stores
_MADE_FOR_A_TEST = re.compile(r"pytest-of-.*|tmp\w{8}(\..*)?")  # by pytest's tmp_path, or by tempfile
_FIRST_EPHEMERAL_PORT = 32_768


def store_for_tests(url: str | None, service: str) -> str | None:
    """`url` is a checked one, or None for the default. Outside pytest it comes back as it is."""
    # The plugin's own copy is for a test that has cleared the environment.
    text = getattr(sys.modules.get("pytest_otel_budget.stores"), "rules", None) or os.environ.get(_VARIABLE)
    if not text:
        return url
    rules, named = json.loads(text), url or f"sqlite:///{default_path(service)}"
    if any(fnmatchcase(named, pattern) for pattern in rules["own"]) or _is_temporary(named, rules):
        return url
    (log.info if url is None else log.warning)(
        "Under pytest, quotas are kept in a temporary file. The ini option budget_own_stores changes that."
    )
    name = "default" if url is None else hashlib.sha256(os.fsencode(url)).hexdigest()[:16]
    return f"sqlite:///{Path(rules['folder'], name)}.sqlite3"


def _is_temporary(url: str, rules: dict[str, Any]) -> bool:
    if not url.startswith("sqlite:///"):
        address = urlsplit(url)
        return address.hostname in ("127.0.0.1", "localhost", "::1") and (address.port or 0) >= _FIRST_EPHEMERAL_PORT
    path, temp = Path(url.removeprefix("sqlite:///")).resolve(), Path(rules["folder"]).parent.resolve()
    if rules["basetemp"] and path.is_relative_to(Path(rules["basetemp"]).resolve()):
        return True
    return temp in path.parents and _MADE_FOR_A_TEST.fullmatch(path.relative_to(temp).parts[0]) is not None
