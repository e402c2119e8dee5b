"""Finds the prompt cache's token counts in a usage object, under whatever names a host gives them."""

from __future__ import annotations

import re
from functools import lru_cache

from otel_budget._formats.fields import Json, as_count, as_object
from otel_budget._usage import Tokens

_WORD = re.compile(r"[A-Z]?[a-z]+|\d+_?[hm]")
_FILLER = frozenset(("token", "tokens", "count", "num", "total", "prompt", "input", "text", "content", "claude"))
_CACHE = frozenset(("cache", "cached", "precached"))
_READ = frozenset(("cached", "precached", "read", "hit"))
_WRITE = frozenset(("write", "written", "creation", "created"))
_LONG_LIVED = re.compile(r"(?<!\d)(1|12)_?h(?![a-z])")


def read_cache_counts(fields: Json, tokens: Tokens) -> None:
    """Add the cache's counts in `fields` to `tokens`. Of several names for one count, the largest value is taken."""
    for name, kind in _cache_fields(tuple(fields)):
        if not (value := fields[name]):
            continue
        count = as_count(value) or 0
        if kind == "read":
            tokens.cache_read = max(tokens.cache_read, count)
        elif kind == "write" and count:
            tokens.cache_write = max(tokens.cache_write, count)
        else:  # the writes by how long they last
            parts = {key: as_count(part) or 0 for key, part in (as_object(value) or {name: count}).items()}
            long_lived = sum(part for key, part in parts.items() if _LONG_LIVED.search(key))
            tokens.cache_write_1h = max(tokens.cache_write_1h, long_lived)
            tokens.cache_write = max(tokens.cache_write, sum(parts.values()))


@lru_cache(maxsize=256)
def _cache_fields(names: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    return tuple((name, kind) for name in names if (kind := _kind_of(str(name))))


def _kind_of(name: str) -> str | None:
    """Return which cache count a field is, or None if its name has another word, such as `miss`, `audio` or `cost`."""
    words = {word.lower() for word in _WORD.findall(name)} - _FILLER
    if not words & _CACHE:
        return None
    if words & _WRITE:
        rest = words - _CACHE - _WRITE - {"details"}
        return "write" if not rest else "long write" if all(map(_LONG_LIVED.fullmatch, rest)) else None
    return "read" if words & _READ and words <= _CACHE | _READ else None
