"""Decides what a span means for the bill, and turns it into a row for the tally."""

from __future__ import annotations

import enum
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import astuple

from otel_budget._telemetry import names
from otel_budget._telemetry.trace_files.decoding import Attributes, Span, resource_attributes

NANO = 10**9  # to a dollar, and to a second
DROPPED, LOST = 1, 2  # a stream that was left before its end, and a request that got no reply

# The fields of a `Call` or an `Event`, as the plain tuple that pickle and SQLite are fastest with.
Values = tuple[Any, ...]


class Kind(enum.IntEnum):
    """What a span stands for. Those up to `PAID_TOOL` are on the bill."""

    CALL = 0
    CHARGE = 1  # made with record()
    PAID_TOOL = 2
    REFUSAL = 3
    WARNING = 4  # what a dry run would have refused
    RUN = 5
    TOOL = 6
    REPEAT = 7  # another library's account of usage that is counted elsewhere


class Entry(msgspec.Struct, gc=False):
    """What the tally keeps of any span. Money is in nanodollars, and time in nanoseconds.

    A missing value is "" or 0, and a flag is 0 or 1, because sqlite3 takes ten times as long to store None or a bool.
    """

    kind: int
    start: int
    span: str
    run: str  # the trace's id, or the process's for a call outside any trace
    finish: int
    untraced: int
    run_name: str
    name: str = ""  # of the model, the tool or the run
    error: str = ""
    detail: str = ""  # JSON, kept only when one run is shown


class Call(Entry):
    """A model call, a paid tool or a charge made with `record()`."""

    attribute: str = ""  # the value of the one that calls are grouped by
    turns: int = 0
    cost: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cache_savings: int = 0
    estimated: int = 0
    unpriced: int = 0
    wait: int = 0
    lowered: int = 0
    resends: int = 0
    resend_cost: int = 0
    retry_cost: int = 0
    unfinished: int = 0  # DROPPED or LOST
    agent: str = ""
    prompt: str = ""  # the JSON of its `PromptHashes`


class Event(Entry):
    """A span that adds nothing to the bill: a run, a refusal, a free tool or a repeat."""

    stopped_by: str = ""
    budget: str = ""
    message: str = ""
    run_cost: int = 0  # this and the turns are the totals that a run's own span states
    run_turns: int = 0
    max_cost: int = 0
    whole: int = 0  # the run lies inside the selected period


def _count(value: Any) -> int:
    if 0 <= (count := round(float(value))) < 2**63:
        return count
    raise ValueError


def _nanos(value: Any) -> int:
    if 0 <= (nanos := round(float(value) * NANO)) < 2**63:
        return nanos
    raise ValueError


def _signed_nanos(value: Any) -> int:
    return -_nanos(-float(value)) if float(value) < 0 else _nanos(value)


def _text(value: Any) -> str:
    return value if type(value) is str else "" if value is None else json.dumps(value, ensure_ascii=False)


def _flag(value: Any) -> int:
    return int(value in (True, "true", "True", "1"))  # a trip through Zipkin turns every value into a string


# For each attribute that is copied from a span: its field in the entry, and how to read it.
_Fields = dict[str, tuple[str, Callable[[Any], int | str]]]
_CALL_FIELDS: _Fields = {
    names.COST: ("cost", _nanos),
    names.INPUT_TOKENS: ("input_tokens", _count),
    names.OUTPUT_TOKENS: ("output_tokens", _count),
    names.CACHE_READ_TOKENS: ("cache_read_tokens", _count),
    names.CACHE_WRITE_TOKENS: ("cache_write_tokens", _count),
    names.REASONING_TOKENS: ("reasoning_tokens", _count),
    "otel_budget.cost.cache_savings": ("cache_savings", _signed_nanos),
    "otel_budget.usage.estimated": ("estimated", _flag),
    names.UNPRICED: ("unpriced", _flag),
    names.WAIT: ("wait", _nanos),
    names.LOWERED: ("lowered", _flag),
    names.RESENDS: ("resends", _count),
    names.RESEND_COST: ("resend_cost", _nanos),
    names.RETRY_COST: ("retry_cost", _nanos),
    names.AGENT_NAME: ("agent", _text),
    names.PROMPT: ("prompt", _text),
}
_RUN_FIELDS: _Fields = {
    names.RUN_COST: ("run_cost", _nanos),
    "otel_budget.run.model_calls": ("run_turns", _count),
    "otel_budget.limit.max_cost": ("max_cost", _nanos),
}
_CLIENT, _FAILED = (3, "3", "SPAN_KIND_CLIENT"), (2, "2", "STATUS_CODE_ERROR")
# Plain integers, since looking up a member of an enum is slow.
_CALL, _CHARGE, _PAID_TOOL, _REFUSAL, _WARNING, _RUN, _TOOL, _REPEAT = map(int, Kind)


@dataclass(frozen=True)
class Selection:
    """Which spans a report covers, and which attribute it groups calls by."""

    since: int = 0
    until: int = 2**63
    trace: str | None = None  # the first hex digits of a run's id
    attribute: str | None = None

    def values(self, span: Span) -> Values | None:
        """Return the span's row, or None if it is not selected or has no bearing. A damaged span raises ValueError."""
        fields = span.fields
        trace, span_id = _id(fields.trace_id, "traceId", 32), _id(fields.span_id, "spanId", 16)
        kind = _kind(span)
        if kind is None or (kind == _TOOL and not self.trace):
            return None
        start, finish = fields.start_time_unix_nano, fields.end_time_unix_nano
        if not (0 <= start < 2**63 and 0 <= finish < 2**63):
            raise ValueError("startTimeUnixNano or endTimeUnixNano is not a time in nanoseconds")
        if start >= self.until or (finish if kind == _RUN else start) < self.since:
            return None
        untraced = 0 if kind == _RUN or (fields.parent_span_id or "").strip("0") else 1
        run = _process_id(bytes(span.resource)) if untraced else trace
        if self.trace and not (run.startswith(self.trace) or trace.startswith(self.trace)):
            return None
        head = kind, start, span_id, run, finish, untraced, _text(span.attributes.get(names.RUN_NAME))
        entry = self._call(Call(*head), span) if kind <= _PAID_TOOL else self._event(Event(*head), span)
        if names.ERROR_TYPE in span.attributes or (fields.status and fields.status.code in _FAILED):
            entry.error = _text(span.attributes.get(names.ERROR_TYPE)) or "error"
        if self.trace:
            entry.detail = _detail(span.attributes)
        return astuple(entry)

    def _call(self, call: Call, span: Span) -> Call:
        attributes = span.attributes if span.scope == names.SCOPE else _with_our_names(span.attributes)
        get = attributes.get
        _copy(attributes, _CALL_FIELDS, call)
        source = get(names.COST_SOURCE)
        if call.kind == _PAID_TOOL:
            call.name = _text(get(names.TOOL_NAME))
        else:
            call.name = _text(get(names.RESPONSE_MODEL) or get(names.REQUEST_MODEL))
            operation = get(names.OPERATION)
            # Other tracers' spans have no is_turn.
            if (call.name or operation) and operation != "embeddings" and names.IS_TURN not in attributes:
                call.turns = 1
            if not (source and names.COST in attributes):
                call.cost = 0  # without a source it is another library's figure, which no budget was charged
                call.unpriced |= int(bool(source or call.input_tokens or call.output_tokens))
        call.name = call.name or _text(span.fields.name)
        if call.estimated and names.STOPPED_BY not in attributes:  # so far, that says that the usage never came
            reasons = _texts(get(names.FINISH_REASONS))
            call.unfinished = DROPPED if reasons == ["error"] else LOST * (names.ERROR_TYPE in attributes)
        if source == "estimate":
            call.estimated = 1
        if by := self.attribute:
            call.attribute = _text(
                (attributes if by in attributes else resource_attributes(bytes(span.resource))).get(by)
            )
        return call

    def _event(self, event: Event, span: Span) -> Event:
        attributes, status = span.attributes, span.fields.status
        if event.kind == _RUN:
            event.name = event.run_name or _text(span.fields.name)
            event.stopped_by = _text(attributes.get(names.STOPPED_BY))
            _copy(attributes, _RUN_FIELDS, event)
            event.whole = int(self.since <= event.start and event.finish < self.until)
        elif event.kind == _TOOL:
            event.name = _text(attributes.get(names.TOOL_NAME))
        elif event.kind != _REPEAT:
            event.name = _text(attributes.get(names.REQUEST_MODEL) or attributes.get(names.TOOL_NAME))
            event.stopped_by = _text(attributes.get(names.STOPPED_BY)) or "unknown"
            event.budget = _text(attributes.get(names.BUDGET))
            event.message = _text(status and status.message)
        return event


def _kind(span: Span) -> int | None:
    attributes, ours = span.attributes, span.scope == names.SCOPE
    if "otel_budget.refused" in attributes and _flag(attributes["otel_budget.refused"]):
        return _WARNING if _flag(attributes.get(names.DRY_RUN)) else _REFUSAL
    is_tool = attributes.get(names.OPERATION) == "execute_tool"
    if ours and is_tool:
        return _PAID_TOOL if float(attributes.get(names.COST, 0)) else _TOOL
    client = span.fields.kind in _CLIENT
    if names.COST_SOURCE in attributes or _flag(attributes.get(names.UNPRICED)):
        return _CHARGE if ours and not client else _CALL
    if ours and client and names.OPERATION in attributes:
        return _CALL  # it failed, so it has no cost
    if names.RUN_COST in attributes:
        return _RUN
    if is_tool:
        return _TOOL
    return _REPEAT if any(key.startswith("gen_ai.usage.") for key in attributes) else None


def _with_our_names(attributes: Attributes) -> Attributes:
    """Return another tracer's attributes, with its token counts under the conventions' names too."""
    counts = {
        keys[0]: attributes[key] for keys in names.TOKEN_COUNTS.values() for key in keys[::-1] if key in attributes
    }
    return attributes | counts


@functools.lru_cache(maxsize=256)
def _process_id(resource_json: bytes) -> str:
    """Return an id like a trace's for a process. A Collector may add to a resource, so few keys count."""
    resource = resource_attributes(resource_json)
    keys = ("service.instance.id", "process.pid") if "service.instance.id" in resource else sorted(resource)
    identity = [_text(resource[key]) if key in resource else None for key in keys]
    return hashlib.blake2b(json.dumps(identity).encode(), digest_size=16).hexdigest()


def _detail(attributes: Attributes) -> str:
    detail = {
        "operation": _text(attributes.get(names.OPERATION)) or None,
        "tools": _texts(attributes.get("otel_budget.tools")),
        "finish_reasons": _texts(attributes.get(names.FINISH_REASONS)),
        "stopped_by": _text(attributes.get(names.STOPPED_BY)) or None,
        "agent": _text(attributes.get(names.AGENT_NAME)) or None,
        "wrapped_up": bool(_flag(attributes.get(names.WRAPPED_UP))),
        "has_cost": names.COST in attributes,
    }
    return json.dumps(detail)


def _id(value: Any, field: str, digits: int) -> str:
    try:
        if len(checked := bytes.fromhex(value).hex()) == digits:
            return checked
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{field} is not {digits} hex digits")


def _texts(value: Any) -> list[str]:
    return [_text(item) for item in (value if isinstance(value, list) else [value] if value else [])]


def _copy(attributes: Attributes, fields: _Fields, entry: Entry) -> None:
    try:
        for key in attributes:
            if key in fields:
                field, read = fields[key]
                setattr(entry, field, read(attributes[key]))
    except (OverflowError, TypeError, ValueError):
        raise ValueError(f"{key} is not a valid amount: {json.dumps(attributes[key])}") from None
