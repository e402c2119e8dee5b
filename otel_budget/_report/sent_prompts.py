"""Remembers the prompts that were sent to a model, to find the earlier calls that each new one can be compared with."""

from __future__ import annotations

import msgspec

from otel_budget._telemetry.prompt_hashes import PART_DIGITS
from otel_budget._util.recent import Recent

_REMEMBERED_PREFIXES, _REMEMBERED_SENDERS = 20_000, 2_000
_OPENING_DIGITS = 3 * PART_DIGITS  # other conversations share the first three parts, so each use of them is noted


class SentCall(msgspec.Struct, eq=False, gc=False):
    """The fields of a `Call` that the cache advice needs. Reading only these is several times faster."""

    start: int
    finish: int
    run: str
    run_name: str
    agent: str
    hash_key: str
    hashes: str
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    miss_cost: float
    prompt_at: int
    prompt_length: int
    would_be_cached: float = 0  # not a column: the tokens that the call would leave in the cache after the advice


class Prefixes:
    """The prefixes of recent prompts, each made of whole parts. Add calls in the order in which they started."""

    def __init__(self) -> None:
        # For each prefix: the latest call that sent it, and when the first one ended. The older half is forgotten
        # all at once, which is much faster than keeping the entries in order of use.
        self._newer: dict[int, tuple[SentCall, int]] = {}
        self._older: dict[int, tuple[SentCall, int]] = {}

    def add(self, call: SentCall) -> tuple[SentCall | None, int]:
        """Note a call's prefixes, and find the longest that the provider could have had in its cache.

        Returns the latest call that sent that prefix, and the number of parts in it.
        """
        if len(self._newer) > _REMEMBERED_PREFIXES:
            self._newer, self._older = {}, self._newer
        newer, hashes, unseen = self._newer, call.hashes, (call, call.finish)
        earlier, parts, digits = None, 0, len(hashes)
        while digits:
            prefix = hash(hashes[:digits])
            latest, ready_at = newer.get(prefix) or self._older.get(prefix, unseen)
            newer[prefix] = (call, ready_at) if ready_at < call.finish else unseen
            # Calls that run at the same time cannot use each other's cache.
            if earlier is None and ready_at <= call.start and latest is not call:
                earlier, parts = latest, digits // PART_DIGITS
            digits -= PART_DIGITS
            if earlier is not None and digits > _OPENING_DIGITS:
                digits = _OPENING_DIGITS
        return earlier, parts


class _Sender(msgspec.Struct, gc=False):
    """Two recent calls of one agent: one that has ended, and a later one that may not have."""

    pending: SentCall
    ended: SentCall | None = None


class PreviousCalls:
    """The recent calls of each agent. Add calls in the order in which they started."""

    def __init__(self) -> None:
        self._senders: Recent[tuple[str, ...], _Sender] = Recent(_REMEMBERED_SENDERS)

    def add(self, call: SentCall) -> SentCall | None:
        """Note a call. Return a recent call of its agent that had ended when it started, from its run if possible."""
        previous = None
        for name in (call.hash_key, call.run_name, call.agent, call.run), (call.hash_key, call.run_name, call.agent):
            if (sender := self._senders.get(name)) is None:
                self._senders.put(name, _Sender(call))
                continue
            self._senders.move_to_end(name)
            if sender.pending.finish <= call.start:
                sender.ended, sender.pending = sender.pending, call
            previous = previous or sender.ended
        return previous
