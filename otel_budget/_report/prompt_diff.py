"""Works out from their hashes how much two prompts have in common."""

from __future__ import annotations

import itertools
import operator
from collections import Counter

from otel_budget._telemetry.prompt_hashes import (
    PART_DIGITS,
    STEP_DIGITS,
    SYSTEM,
    TOOLS,
    PromptHashes,
    PromptPart,
    step_for,
)


def first_change(new: str, old: str) -> int | None:
    """Return the index of the first part whose hash differs, or None if one prompt only continues the other."""
    if new.startswith(old) or old.startswith(new):
        return None
    return _common_length(new, old) // PART_DIGITS


def unchanged_bytes(new: PromptHashes, old: PromptHashes, first: int) -> int:
    """Return how much of `new`, up to its last cache breakpoint, is in `old` too. `first` is the first changed part.

    Returns 0 if the system prompts are different texts, as after a handoff to another agent.
    """
    sizes = new.sizes[: max(new.breakpoints) + 1] if new.breakpoints else new.sizes
    unmatched, size = Counter(old.digests(first)), sum(sizes[:first])
    for index, digest in zip(range(first, len(sizes)), new.digests(first), strict=False):
        if unmatched.get(digest):
            unmatched[digest] -= 1
            size += sizes[index]
        elif index < len(old.sizes):
            part = new.part(index)
            kept = _kept_bytes(part, old.part(index))
            if part.place == SYSTEM and part.from_start and kept < part.size / 2:
                return 0
            size += kept
    return size


def same_bytes(new: PromptPart, old: PromptPart, *, from_end: bool) -> int:
    """Return about how many bytes two parts have in common at one end."""
    ours, theirs = (new.from_end, old.from_end) if from_end else (new.from_start, old.from_start)
    if not (ours and theirs):
        return 0
    step, their_step = step_for(new.size), step_for(old.size)
    if step < their_step:
        ours, step = _every(their_step // step, ours), their_step
    elif their_step < step:
        theirs = _every(step // their_step, theirs)
    steps = _common_length(ours, theirs) // STEP_DIGITS
    return min(steps * step + step // 2, new.size, old.size) if steps else 0


def _kept_bytes(new: PromptPart, old: PromptPart) -> int:
    """Return how much of a part that changed could have stayed the same."""
    if new.place == old.place == TOOLS and new.size == old.size:  # the same tools in another order
        return new.size
    return min(same_bytes(new, old, from_end=False) + same_bytes(new, old, from_end=True), new.size, old.size)


def _every(nth: int, hashes: str) -> str:
    """Return every nth of a part's partial hashes."""
    width = nth * STEP_DIGITS
    return "".join(hashes[end - STEP_DIGITS : end] for end in range(width, len(hashes) + 1, width))


def _common_length(one: str, other: str) -> int:
    """Return the number of characters with which both strings start."""
    if one == other:
        return len(one)
    differences = itertools.compress(itertools.count(), map(operator.ne, one, other))
    return next(differences, min(len(one), len(other)))
