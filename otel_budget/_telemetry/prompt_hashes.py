"""What a span says of its prompt, for the report's advice: sizes and keyed hashes, and no text but tools' names."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

TOOLS, SYSTEM = -1, 0  # places in a prompt; messages count from 1
PART_DIGITS = 10  # of a part's hash
STEP_DIGITS = 4  # of each hash in `Part.from_start` and `Part.from_end`
_MOST_STEPS = 32


class Part(NamedTuple):
    """The tool definitions, or one block of the system prompt or of a message. Sizes are in bytes.

    A long part near the prompt's start also has hashes of its first and last `step_for(size)` bytes, of twice as many,
    and so on. They tell a small edit, such as a new date, from a different text.
    """

    place: int
    hash: str
    size: int
    from_start: str
    from_end: str


class TokenPrices(NamedTuple):
    """What one token of the call cost, in picodollars."""

    input: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    output: int


@dataclass(slots=True)
class PromptHashes:
    """The value of a call's `otel_budget.prompt` attribute, which holds it as JSON.

    Parts are stored by field, which is several times faster to read. In a very long conversation, the last part stands
    for all the rest and its hash is zeros.
    """

    key: str  # names the key, since only hashes made with the same one can be compared
    hashes: str
    sizes: list[int]
    places: list[int]
    ends: dict[int, tuple[str, str]] = field(default_factory=dict)  # `from_start` and `from_end`, by index
    breakpoints: list[int] = field(default_factory=list)  # the indexes of the parts that ask to be cached
    long_cache: bool = False  # the request asks for the cache to be kept for an hour or more
    old_results: dict[str, int] = field(default_factory=dict)  # bytes that the model has answered before, by tool
    new_results: int = 0  # bytes of the results that it has not
    repeats: dict[str, int] = field(default_factory=dict)  # bytes of calls that repeat one and its result, by tool
    repeated_tool: str = ""  # set if the last turn did nothing but repeat
    cut: bool = False  # the answer stopped at the maximum output
    prices: TokenPrices | None = None

    def part(self, index: int) -> Part:
        """Return one part of the prompt."""
        digest = self.hashes[index * PART_DIGITS : (index + 1) * PART_DIGITS]
        return Part(self.places[index], digest, self.sizes[index], *self.ends.get(index, ("", "")))


def step_for(size: int) -> int:
    """Return the distance between a part's partial hashes. It is a power of two, so that two parts' steps line up."""
    return max(256, 1 << (size // _MOST_STEPS).bit_length())
