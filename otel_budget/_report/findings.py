"""What the passes over a report's calls find, added up by cause."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from otel_budget._report.entries import Call
from otel_budget._telemetry.prompt_hashes import PART_DIGITS, PromptHashes, TokenPrices

PICOS_IN_A_NANO = 1000
_MOST_FINDINGS = 10_000
_LARGEST = 2**53

_decode = msgspec.json.Decoder(PromptHashes).decode


class Cause(NamedTuple):
    """One thing to change, in the runs of one name."""

    reason: str
    run_name: str
    subject: str  # the model or the tool


@dataclass(slots=True)
class Finding:
    """What one cause wasted. Money is in nanodollars."""

    example: Call  # the call that wasted most
    saving: float
    calls: int = 0
    tokens: float = 0
    example_saving: float = 0
    detail: float = 0  # of the example: the number of the message that changed, or the seconds of a pause


class Findings(dict[Cause, Finding]):
    """The findings so far. Their number is bounded, since an app may give each run its own name."""

    def add(self, reason: str, subject: str, call: Call, saving: float, tokens: float = 0, detail: float = 0) -> None:
        """Count one call's waste."""
        self.merge(Cause(reason, call.run_name, subject), Finding(call, saving, 1, tokens, saving, detail))

    def merge(self, cause: Cause, more: Finding) -> None:
        """Count the waste of several calls."""
        if cause not in self and len(self) >= _MOST_FINDINGS:
            for small in sorted(self, key=lambda known: self[known].saving)[: _MOST_FINDINGS // 2]:
                del self[small]
        if (finding := self.setdefault(cause, more)) is not more:
            finding.saving += more.saving
            finding.calls += more.calls
            finding.tokens += more.tokens
            if more.example_saving > finding.example_saving:
                finding.example, finding.example_saving, finding.detail = more.example, more.example_saving, more.detail


class Prompt:
    """A call with what its span says of the prompt. Prices are in nanodollars for one token."""

    __slots__ = ("call", "hashes", "input", "long_write", "output", "read", "size", "tokens_per_byte", "write")

    def __init__(self, call: Call, hashes: PromptHashes, prices: TokenPrices, size: int) -> None:
        self.call, self.hashes, self.size = call, hashes, size
        call.prompt = ""  # many prompts are kept in memory
        self.tokens_per_byte = call.input_tokens / size
        self.input, self.read, self.write, self.long_write, self.output = (p / PICOS_IN_A_NANO for p in prices)
        if hashes.long_cache:
            self.write = self.long_write

    def cost_between(self, start: float, end: float) -> float:
        """Return what a stretch of the prompt's tokens cost. Cache reads come first, then writes, then the rest."""
        read = self.call.cache_read_tokens
        written = read + self.call.cache_write_tokens
        return (
            self.read * max(min(end, read) - start, 0)
            + self.write * max(min(end, written) - max(start, read), 0)
            + self.input * max(end - max(start, written), 0)
        )


def prompt_of(call: Call) -> Prompt | None:
    """Return None if the call has no prices or no hashes, or if they are damaged or cut short."""
    try:
        hashes = _decode(call.prompt)
    except msgspec.DecodeError:
        return None
    sizes = hashes.sizes
    numbers = [*sizes, *(hashes.prices or ()), *hashes.old_results.values(), *hashes.repeats.values()]
    numbers.append(hashes.new_results)
    if hashes.prices is None or not any(sizes) or min(numbers) < 0 or max(numbers) > _LARGEST:
        return None
    if len(hashes.places) != len(sizes) or len(hashes.hashes) != len(sizes) * PART_DIGITS:
        return None
    return Prompt(call, hashes, hashes.prices, sum(sizes))
