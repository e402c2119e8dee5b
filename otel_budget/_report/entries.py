"""Decides what a span means for the bill."""

from __future__ import annotations

import enum
import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from otel_budget._telemetry import names
from otel_budget._telemetry.trace_files.otlp import Json, unwrap
from otel_budget._telemetry.trace_files.reader import Span

NANO = 10**9  # to a dollar, and to a second


class Kind(enum.IntEnum):
    CALL = 0
    CHARGE = 1  # made with record()
    REFUSAL = 2
    WARNING = 3  # what a dry run would have refused
    RUN = 4
    TOOL = 5
    REPEAT = 6  # another library's account of usage that is counted elsewhere


class Entry(NamedTuple):
    """One row of the tally. Money is in nanodollars, and time in Unix nanoseconds."""

    trace: bytes
    span: bytes
    start: int
    finish: int
    run: bytes  # the trace, or the process for a call outside any trace
    kind: int
    run_name: str | None
    name: str | None = None  # of the model, the tool or the run
    stopped_by: str | None = None
    budget: str | None = None
    message: str | None = None
    run_cost: int | None = None  # the total that a run's own span states
    attribute: str | None = None  # the value of the one that calls are grouped by
    cost: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cache_savings: int = 0
    estimated: int = 0
    unpriced: int = 0
    error: str | None = None
    detail: str | None = None  # JSON, kept only when one run is shown


@dataclass(frozen=True)
class Selection:
    """Which spans a report covers."""

    since: int = 0
    until: int = 2**63
    trace: str | None = None  # the first hex digits of a run's id
    attribute: str | None = None

    def entry(self, span: Span) -> Entry | None:
        """None for a span that is not selected or has no bearing. Raises `ValueError` for a damaged one."""
        fields, attributes = span.fields, span.attributes
        trace, span_id = _id(fields, "traceId", 16), _id(fields, "spanId", 8)
        kind = _kind(span)
        if kind is None or (kind is Kind.TOOL and not self.trace):
            return None
        start, finish = _time(fields, "startTimeUnixNano"), _time(fields, "endTimeUnixNano")
        if start >= self.until or (finish if kind is Kind.RUN else start) < self.since:
            return None
        in_trace = kind is Kind.RUN or (fields.get("parentSpanId") or "").strip("0")
        run = trace if in_trace else _process(span.resource)
        if self.trace and not (run.hex().startswith(self.trace) or trace.hex().startswith(self.trace)):
            return None
        run_name = _text(attributes, names.RUN_NAME)
        head = (trace, span_id, start, finish, run, int(kind), run_name)
        if kind in (Kind.CALL, Kind.CHARGE):
            return self._call(head, span)
        if kind is Kind.RUN:
            whole = self.since <= start and finish < self.until
            return Entry(
                *head,
                name=run_name or str(fields.get("name") or ""),
                stopped_by=_text(attributes, names.STOPPED_BY),
                run_cost=_number(attributes, names.RUN_COST, NANO) if whole else None,
            )
        if kind is Kind.TOOL:
            return Entry(*head, name=_text(attributes, "gen_ai.tool.name"), error=_error(span))
        if kind is Kind.REPEAT:
            return Entry(*head)
        return Entry(
            *head,
            name=_text(attributes, names.REQUEST_MODEL),
            stopped_by=_text(attributes, names.STOPPED_BY) or "unknown",
            budget=_text(attributes, names.BUDGET),
            message=str((fields.get("status") or {}).get("message") or "") or None,
        )

    def _call(self, head: tuple[bytes, bytes, int, int, bytes, int, str | None], span: Span) -> Entry:
        attributes = span.attributes
        source = _text(attributes, names.COST_SOURCE)
        unpriced = _flag(attributes, names.UNPRICED)
        # Without a source, a cost is another library's figure, which no budget was charged.
        cost = _number(attributes, names.COST, NANO) if source else None
        input_tokens = _count(attributes, "input")
        output_tokens = _count(attributes, "output")
        model = _text(attributes, names.RESPONSE_MODEL) or _text(attributes, names.REQUEST_MODEL)
        by = self.attribute
        return Entry(
            *head,
            name=model or str(span.fields.get("name") or ""),
            attribute=by and _text(attributes if by in attributes else span.resource, by),
            cost=cost,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=_count(attributes, "cache_read"),
            cache_write_tokens=_count(attributes, "cache_write"),
            reasoning_tokens=_count(attributes, "reasoning"),
            cache_savings=_number(attributes, "otel_budget.cost.cache_savings", NANO, signed=True) or 0,
            estimated=int(source == "estimate" or _flag(attributes, "otel_budget.usage.estimated")),
            unpriced=int(unpriced or (cost is None and bool(source or input_tokens or output_tokens))),
            error=_error(span),
            detail=_detail(attributes, model) if self.trace else None,
        )


def _kind(span: Span) -> Kind | None:
    attributes = span.attributes
    if _flag(attributes, "otel_budget.refused"):
        return Kind.WARNING if _flag(attributes, names.DRY_RUN) else Kind.REFUSAL
    ours = span.scope == names.SCOPE
    client = span.fields.get("kind") in (3, "3", "SPAN_KIND_CLIENT")
    if names.COST_SOURCE in attributes or _flag(attributes, names.UNPRICED):
        return Kind.CHARGE if ours and not client else Kind.CALL
    if ours and client and names.OPERATION in attributes:
        return Kind.CALL  # it failed, so it has no cost
    if names.RUN_COST in attributes:
        return Kind.RUN
    if _text(attributes, names.OPERATION) == "execute_tool":
        return Kind.TOOL
    return Kind.REPEAT if any(key.startswith("gen_ai.usage.") for key in attributes) else None


def _process(resource: dict[str, Json]) -> bytes:
    """An id like a trace's for a process. A Collector may add to a resource, so only these keys count."""
    keys = ("service.instance.id", "process.pid") if "service.instance.id" in resource else sorted(resource)
    return _digest(tuple(_text(resource, key) for key in keys))


@functools.lru_cache(maxsize=256)
def _digest(identity: tuple[str | None, ...]) -> bytes:
    return hashlib.blake2b(json.dumps(identity).encode(), digest_size=16).digest()


def _detail(attributes: dict[str, Json], model: str | None) -> str:
    operation = _text(attributes, names.OPERATION)
    tools = unwrap(attributes.get("otel_budget.tools")) or []
    no_turn = names.IS_TURN in attributes or operation == "embeddings"  # other tracers' spans have only the latter
    reasons = unwrap(attributes.get("gen_ai.response.finish_reasons")) or []
    return json.dumps(
        {
            "operation": operation,
            "is_turn": bool(model or operation) and not no_turn,
            "tools": _texts(tools),
            "finish_reasons": _texts(reasons),
            "waited": (_number(attributes, "otel_budget.wait", NANO) or 0) / NANO,
        }
    )


def _texts(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]


def _error(span: Span) -> str | None:
    failed = (span.fields.get("status") or {}).get("code") in (2, "2", "STATUS_CODE_ERROR")
    return _text(span.attributes, names.ERROR_TYPE) or ("error" if failed else None)


def _id(fields: Json, key: str, size: int) -> bytes:
    try:
        if len(value := bytes.fromhex(fields[key])) == size:
            return value
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{key} is not {size * 2} hex digits")


def _time(fields: Json, key: str) -> int:
    try:
        if 0 <= (value := int(fields[key])) < 2**63:
            return value
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{key} is not a time in nanoseconds")


def _text(attributes: dict[str, Json], key: str) -> str | None:
    if key not in attributes:
        return None
    value = unwrap(attributes[key])
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _flag(attributes: dict[str, Json], key: str) -> bool:
    # A trip through Zipkin turns every value into a string, here and in _number.
    return key in attributes and str(unwrap(attributes[key])).lower() in ("true", "1")


def _count(attributes: dict[str, Json], kind: str) -> int:
    for key in names.TOKEN_COUNTS[kind]:
        if key in attributes:
            return _number(attributes, key) or 0
    return 0


def _number(attributes: dict[str, Json], key: str, scale: int = 1, *, signed: bool = False) -> int | None:
    if key not in attributes:
        return None
    try:
        value = round(float(unwrap(attributes[key])) * scale)
        if (signed or value >= 0) and abs(value) < 2**63:
            return value
    except (KeyError, OverflowError, TypeError, ValueError):
        pass
    raise ValueError(f"{key} is not a valid amount: {json.dumps(attributes[key])}")
