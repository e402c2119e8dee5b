"""Finds input that was paid for in full although an earlier call had sent it, and says why."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable

from otel_budget._report.entries import NANO
from otel_budget._report.findings import Cause, Findings, Prompt
from otel_budget._telemetry.prompt_hashes import PART_DIGITS, STEP_DIGITS, SYSTEM, TOOLS, Part, step_for
from otel_budget._util.recent import Recent

LEAST_TOKENS = 1_024  # that any provider caches, and the smallest miss that counts
_SHORT_LIFE, _HOUR, _DAY = 300, 3_600, 86_400  # seconds
_REMEMBERED_PREFIXES, _REMEMBERED_RUNS = 20_000, 2_000
_OPENING_PARTS = 3  # other conversations share these, so each use of them is noted


class _Sent:
    """A prompt that later ones may share a prefix with."""

    __slots__ = ("cached", "prompt")

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        # The tokens that would be in the cache once the advice is followed. Each is written, at a premium, only once.
        self.cached: float = prompt.call.cache_read_tokens + prompt.call.cache_write_tokens


class CacheReplay:
    """Compares each of one model's prompts with the earlier ones, from any run, as the provider's cache does."""

    def __init__(self, model: str, findings: Findings) -> None:
        self._model, self._findings = model, findings
        self._needs_breakpoints, self._least_prefix = cache_rules(model)
        self._longest_life = _HOUR if self._needs_breakpoints else _DAY
        # For each prefix of whole parts: the latest call that sent it, and when the first one ended.
        self._prefixes: Recent[int, tuple[_Sent, int]] = Recent(_REMEMBERED_PREFIXES)
        # For each agent, and each agent in a run: a recent call that has ended, and one that may not have.
        self._latest: Recent[tuple[str, ...], tuple[_Sent | None, _Sent]] = Recent(_REMEMBERED_RUNS)
        self._long_premiums: Counter[str] = Counter()  # what a longer life would add to the writes, by run name
        self._has_hits = False

    def replay(self, prompts: Iterable[Prompt]) -> None:
        """Add what these calls wasted to the findings. They must be in the order in which they started."""
        for prompt in prompts:
            self._add(prompt)
        for run_name, premium in self._long_premiums.items():
            if expired := self._findings.get(Cause("expired", run_name, self._model)):
                expired.saving -= premium
        if not self._has_hits and not self._needs_breakpoints:
            for cause in [c for c in self._findings if c.reason == "unknown" and c.subject == self._model]:
                self._findings[cause._replace(reason="never_cached")] = self._findings.pop(cause)

    def _add(self, prompt: Prompt) -> None:
        call, sent = prompt.call, _Sent(prompt)
        self._has_hits = self._has_hits or call.cache_read_tokens > 0
        self._long_premiums[call.run_name] += round(call.cache_write_tokens * (prompt.long_write - prompt.write))
        earlier, depth = self._longest_prefix(sent)
        agent = prompt.hashes.key, call.run_name, call.agent
        in_this_run, in_any_run = self._previous((*agent, call.run), sent), self._previous(agent, sent)
        previous = in_this_run or in_any_run
        if prompt.read < prompt.input and call.input_tokens - call.cache_read_tokens >= LEAST_TOKENS:
            same = self._explain_same_prefix(sent, source, depth) if (source := earlier or previous) else 0
            if previous is not None:
                self._explain_change(sent, previous, max(same, call.cache_read_tokens))

    def _longest_prefix(self, sent: _Sent) -> tuple[_Sent | None, int]:
        """Note a call's prefixes. Return the latest call with the longest that was there to read, and its parts."""
        call, hashes = sent.prompt.call, sent.prompt.hashes

        def note(depth: int) -> _Sent | None:
            prefix = hash((hashes.key, hashes.hashes[: depth * PART_DIGITS]))
            latest, ready_at = self._prefixes.get(prefix, (None, call.finish))
            self._prefixes.put(prefix, (sent, min(ready_at, call.finish)))
            return latest if ready_at <= call.start else None  # calls that run together cannot use each other's cache

        for depth in range(len(hashes.sizes), 0, -1):
            if (earlier := note(depth)) is not None:
                for shorter in range(1, min(depth, _OPENING_PARTS + 1)):
                    note(shorter)
                return earlier, depth
        return None, 0

    def _previous(self, sender: tuple[str, ...], sent: _Sent) -> _Sent | None:
        """Note a call, and return a recent one of the same sender's that had ended when it started."""
        ended, pending = self._latest.get(sender, (None, sent))
        if pending is not sent and pending.prompt.call.finish <= sent.prompt.call.start:
            ended, pending = pending, sent
        self._latest.put(sender, (ended, pending))
        return ended

    def _explain_same_prefix(self, sent: _Sent, earlier: _Sent, depth: int) -> float:
        """Count what missed although it was the same, and return the tokens that were the same."""
        prompt, before = sent.prompt, earlier.prompt
        sizes, read = prompt.hashes.sizes, prompt.call.cache_read_tokens
        size = sum(sizes[:depth])
        # A cache with breakpoints keeps whole parts, so an edit in a part that is marked loses all of that part.
        is_marked = max(prompt.hashes.breakpoints, default=-1) >= depth
        if depth < min(len(sizes), len(before.hashes.sizes)) and not is_marked:
            size += _same_bytes(prompt.hashes.part(depth), before.hashes.part(depth), from_end=False)
        same = _tokens(size, prompt, before)
        if same < self._least_prefix:
            return same
        stored = same
        if self._needs_breakpoints:
            marked = max((index + 1 for index in before.hashes.breakpoints if index < depth), default=0)
            stored = _tokens(sum(sizes[:marked]), prompt, before)
        pause = _pause(before, prompt)
        if pause <= self._life(before):
            self._count("unknown", sent, earlier, read, stored)
            self._count("no_breakpoint", sent, earlier, max(read, stored), same)
        elif pause <= self._longest_life:
            if self._count("expired", sent, earlier, read, stored, pause):  # these would be read, and not written
                avoided = min(stored - read, prompt.call.cache_write_tokens)
                self._long_premiums[prompt.call.run_name] -= round(avoided * (prompt.long_write - prompt.write))
            if not stored:
                self._count("no_long_breakpoint", sent, earlier, read, same, pause)
        return same

    def _explain_change(self, sent: _Sent, previous: _Sent, start: float) -> None:
        """Count what the agent's previous call had sent too, but behind something that changed."""
        prompt, before = sent.prompt, previous.prompt
        shorter, longer = sorted((prompt.hashes.hashes, before.hashes.hashes), key=len)
        if longer.startswith(shorter) or _pause(before, prompt) > self._life(before):
            return
        parts, old_parts = ([*map(one.hashes.part, range(len(one.hashes.sizes)))] for one in (prompt, before))
        first = next(index for index, part in enumerate(parts) if part.hash != old_parts[index].hash)
        if prompt.hashes.breakpoints:
            parts = parts[: max(prompt.hashes.breakpoints) + 1]
        unused = Counter(part.hash for part in old_parts[first:])
        size = sum(part.size for part in parts[:first])
        for part, old in itertools.zip_longest(parts[first:], old_parts[first : len(parts)]):
            if unused[part.hash] > 0:
                unused[part.hash] -= 1
                size += part.size
            elif old is not None:
                kept = _kept_bytes(part, old)
                if part.place == SYSTEM and part.from_start and kept < part.size / 2:
                    return  # other instructions, as after a handoff
                size += kept
        if (shared := _tokens(size, prompt, before)) >= self._least_prefix:
            place = min(prompt.hashes.places[first], old_parts[first].place)
            reason = {TOOLS: "tools_changed", SYSTEM: "system_changed"}.get(place, "message_changed")
            self._count(reason, sent, previous, start, shared, place)

    def _count(self, reason: str, sent: _Sent, earlier: _Sent, start: float, end: float, detail: float = 0) -> bool:
        """Count the tokens from `start` to `end` as missed, if they are enough to be sure of."""
        prompt = sent.prompt
        if end - start < max(LEAST_TOKENS, end / 10):
            return False
        write = prompt.long_write if reason == "no_long_breakpoint" else prompt.write
        premium = max(end - max(earlier.cached, start), 0) * max(write - prompt.input, 0)
        earlier.cached, sent.cached = max(earlier.cached, end), max(sent.cached, end)
        saving = prompt.cost_between(start, end) - (end - start) * prompt.read - premium
        self._findings.add(reason, self._model, prompt.call, saving, end - start, detail)
        return True

    def _life(self, prompt: Prompt) -> int:
        return self._longest_life if prompt.hashes.long_cache else _SHORT_LIFE


def cache_rules(model: str) -> tuple[bool, int]:
    """Return whether the model caches only up to a breakpoint in the request, and the fewest tokens that it caches."""
    least = 4_096 if re.search(r"haiku|opus-4[-.][5-9]\b|gemini", model) else LEAST_TOKENS
    return bool(re.search(r"claude|\bnova-", model)), least


def _pause(before: Prompt, after: Prompt) -> float:
    return (after.call.start - before.call.start) / NANO


def _tokens(size: int, prompt: Prompt, before: Prompt) -> float:
    """Return the tokens in bytes that two prompts share. The one that they are more of tells that best."""
    tokens = size * min(prompt, before, key=lambda either: either.size).tokens_per_byte
    return min(tokens, prompt.call.input_tokens, before.call.input_tokens)


def _kept_bytes(new: Part, old: Part) -> int:
    """Return how much of a part that changed could have stayed the same."""
    if new.place == old.place == TOOLS and new.size == old.size:  # the same tools in another order
        return new.size
    return min(_same_bytes(new, old, from_end=False) + _same_bytes(new, old, from_end=True), new.size, old.size)


def _same_bytes(new: Part, old: Part, *, from_end: bool) -> int:
    """Return about how many bytes two parts have in common at one end."""
    step = max(step_for(new.size), step_for(old.size))

    def at_each_step(part: Part) -> Iterable[str]:
        hashes, width = part.from_end if from_end else part.from_start, STEP_DIGITS * step // step_for(part.size)
        return (hashes[end - STEP_DIGITS : end] for end in range(width, len(hashes) + 1, width))

    pairs = zip(at_each_step(new), at_each_step(old), strict=False)
    steps = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return min(steps * step + step // 2, new.size, old.size) if steps else 0
