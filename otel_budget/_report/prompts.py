"""Reads a call's prompt hashes, and works out what parts of the prompt cost."""

from __future__ import annotations

from typing import Generic, TypeVar

import msgspec

from otel_budget._report.entries import Call, CallLike
from otel_budget._telemetry.prompt_hashes import PART_DIGITS, PromptHashes

C = TypeVar("C", bound=CallLike)

LEAST_TOKENS = 1_024  # the fewest that any provider caches, and the smallest cache miss that counts
_PICOS_IN_A_NANO = 1000

_decode = msgspec.json.Decoder(PromptHashes).decode


class Prompt(msgspec.Struct, Generic[C], gc=False):
    """A call with what its span says about the prompt. Prices are in nanodollars for one token."""

    call: C
    hashes: PromptHashes
    size: int
    tokens_per_byte: float
    input: float
    read: float
    write: float
    long_write: float
    output: float

    def cost_between(self, start: float, end: float) -> float:
        """Return what the prompt's tokens from `start` to `end` cost."""
        return self.cost_up_to(end) - self.cost_up_to(start)

    def cost_up_to(self, tokens: float) -> float:
        """Return what the prompt's first tokens cost. Cache reads come first, then cache writes, then the rest."""
        read, written = self.call.cache_read_tokens, self.call.cache_write_tokens
        if tokens <= read:
            return tokens * self.read
        if tokens <= read + written:
            return read * self.read + (tokens - read) * self.write
        return read * self.read + written * self.write + (tokens - read - written) * self.input

    def cost_in_history(self, size: int) -> float:
        """Return what `size` bytes cost, assuming that they come just before the newest tool results."""
        end = self.size - self.hashes.new_results
        if end <= size:
            return self.cost_up_to(max(end, 0) * self.tokens_per_byte)
        return self.cost_between((end - size) * self.tokens_per_byte, end * self.tokens_per_byte)


def read_prompt(call: C, text: bytes) -> Prompt[C] | None:
    """Decode a call's `otel_budget.prompt` attribute. Returns None if it is damaged, or has no prices."""
    try:
        hashes = _decode(text)
    except msgspec.DecodeError:
        return None
    prices, parts, size = hashes.prices, len(hashes.sizes), sum(hashes.sizes)
    if prices is None or not size or len(hashes.places) != parts or len(hashes.hashes) != parts * PART_DIGITS:
        return None
    return Prompt(
        call,
        hashes,
        size,
        call.input_tokens / size,
        prices.input / _PICOS_IN_A_NANO,
        prices.cache_read / _PICOS_IN_A_NANO,
        (prices.cache_write_1h if hashes.long_cache else prices.cache_write) / _PICOS_IN_A_NANO,
        prices.cache_write_1h / _PICOS_IN_A_NANO,
        prices.output / _PICOS_IN_A_NANO,
    )


def summarize_prompt(call: Call, text: bytes) -> None:
    """Fill in the call's fields that come from its prompt hashes.

    The advice uses them to find the few calls that are worth a closer look, and decodes only those prompts again.
    """
    if (prompt := read_prompt(call, text)) is None:
        return
    hashes, uncached = prompt.hashes, call.input_tokens - call.cache_read_tokens
    call.prompt, call.prompt_length, call.hash_key, call.hashes = text, len(text), hashes.key, hashes.hashes
    if uncached >= LEAST_TOKENS and prompt.read < prompt.input:
        call.miss_cost = prompt.cost_between(call.cache_read_tokens, call.input_tokens) - uncached * prompt.read
    if call.cache_write_tokens:
        call.long_cache_premium = round(call.cache_write_tokens * (prompt.long_write - prompt.write))
    if hashes.old_results:
        size = sum(hashes.old_results.values())
        call.old_results, call.old_results_size = msgspec.json.encode(hashes.old_results).decode(), float(size)
        call.old_results_cost, call.tokens_per_byte = prompt.cost_in_history(size), prompt.tokens_per_byte
    if hashes.repeats or hashes.repeated_tool or hashes.cut:
        call.repeats_or_cut = 1
