"""Where a host stops an answer when the request states no maximum, if that may be below the model's own."""

from __future__ import annotations

import re
from functools import lru_cache

# By provider and model. Hosts change these, and their docs and their behaviour can disagree, so no hold rests on one.
_DEFAULTS = {("aws.bedrock", r"anthropic\.claude"): 4_096}


@lru_cache(maxsize=256)
def default_maximum(provider: str, model: str) -> int | None:
    found = (tokens for (host, name), tokens in _DEFAULTS.items() if host == provider and re.search(name, model))
    return next(found, None)
