"""Tells our `budget` marker from a suite's own of the same name."""

from __future__ import annotations

import re

import pytest


def our_markers(item: pytest.Item) -> list[pytest.Mark]:
    """Return a test's `budget` markers, closest first.

    If the suite registers that name too, they are ours only when one of them sets a limit.
    """
    markers = list(item.iter_markers("budget"))
    if markers and sum(bool(re.match(r"budget\s*([:(]|$)", line)) for line in item.config.getini("markers")) > 1:
        return markers if any(name.startswith("max_") for marker in markers for name in marker.kwargs) else []
    return markers
