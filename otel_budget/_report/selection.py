"""Decides what a span means for the bill, and turns it into an entry for the tally."""

from __future__ import annotations

import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import field

from otel_budget._report.entries import DROPPED, LOST, NANO, Call, Entry, Estimate, Event, Kind
from otel_budget._report.prompts import summarize_prompt
from otel_budget._telemetry import names
from otel_budget._telemetry.trace_files.decoding import Attributes, Span, resource_attributes

T = TypeVar("T")

# Each number must fit in a SQLite integer, once dollars and seconds have become nanodollars and nanoseconds.
_Count = Annotated[float, msgspec.Meta(ge=0, lt=2**63)]  # another tracer's estimate may have a fraction
_Amount = Annotated[float, msgspec.Meta(ge=0, lt=2**63 // NANO)]
_SignedAmount = Annotated[float, msgspec.Meta(gt=-(2**63 // NANO), lt=2**63 // NANO)]

_TRUE = True, "true", "True", "1"  # a trip through Zipkin turns every value into a string
_CLIENT, _FAILED = (3, "3", "SPAN_KIND_CLIENT"), (2, "2", "STATUS_CODE_ERROR")
# Plain integers, since looking up a member of an enum is slow.
_CALL, _CHARGE, _PAID_TOOL, _REFUSAL, _WARNING, _RUN, _TOOL, _REPEAT = map(int, Kind)


class _Usage(msgspec.Struct, gc=False):
    """The numbers that most calls' spans have."""

    input: _Count = field(name=names.INPUT_TOKENS, default=0.0)
    output: _Count = field(name=names.OUTPUT_TOKENS, default=0.0)
    cache_read: _Count = field(name=names.CACHE_READ_TOKENS, default=0.0)
    cache_write: _Count = field(name=names.CACHE_WRITE_TOKENS, default=0.0)
    reasoning: _Count = field(name=names.REASONING_TOKENS, default=0.0)
    cost: _Amount = field(name=names.COST, default=0.0)
    cache_savings: _SignedAmount = field(name="otel_budget.cost.cache_savings", default=0.0)


class _Incidents(msgspec.Struct, gc=False):
    """What a call's span says if its cost is uncertain, or if it waited, was lowered or was sent more than once."""

    estimated: Any = field(name="otel_budget.usage.estimated", default=None)
    unpriced: Any = field(name=names.UNPRICED, default=None)
    lowered: Any = field(name=names.LOWERED, default=None)
    wait: _Amount = field(name=names.WAIT, default=0.0)
    resends: _Count = field(name=names.RESENDS, default=0.0)
    resend_cost: _Amount = field(name=names.RESEND_COST, default=0.0)
    retries: _Count = field(name=names.RETRIES, default=0.0)
    retry_cost: _Amount = field(name=names.RETRY_COST, default=0.0)


_INCIDENTS = frozenset(field.encode_name for field in msgspec.structs.fields(_Incidents))


class _Estimate(msgspec.Struct, gc=False):
    """The numbers on the span of a call with an attempt that did not finish."""

    charged_tokens: _Count = field(name=names.ESTIMATE_OUTPUT_TOKENS, default=0.0)
    input_cost: _Amount = field(name=names.ESTIMATE_INPUT_COST, default=0.0)
    seen_tokens: _Count = field(name=names.ESTIMATE_SEEN_TOKENS, default=0.0)
    token_cost: _Amount = field(name=names.ESTIMATE_TOKEN_COST, default=0.0)
    max_tokens: _Count = field(name="gen_ai.request.max_tokens", default=0.0)
    choices: _Count = field(name="gen_ai.request.choice.count", default=1.0)


class _RunTotals(msgspec.Struct, gc=False):
    """The numbers on a run's span."""

    cost: _Amount = field(name=names.RUN_COST, default=0.0)
    turns: _Count = field(name="otel_budget.run.model_calls", default=0.0)
    max_cost: _Amount = field(name="otel_budget.limit.max_cost", default=0.0)


@dataclass(frozen=True)
class Selection:
    """Which spans a report covers, and which attribute it groups calls by."""

    since: int = 0
    until: int = 2**63
    trace: str | None = None  # the first hex digits of a run's id
    attribute: str | None = None

    def entry(self, span: Span) -> Entry | None:
        """Return the span's entry, or None if the report does not use it. Raises `ValueError` if it is damaged."""
        fields, attributes = span.fields, span.attributes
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
        head = kind, start, span_id, run, finish, untraced, _text(attributes.get(names.RUN_NAME))
        entry = self._call(Call(*head), span) if kind <= _PAID_TOOL else self._event(Event(*head), span)
        if names.ERROR_TYPE in attributes or (fields.status and fields.status.code in _FAILED):
            entry.error = _text(attributes.get(names.ERROR_TYPE)) or "error"
        if self.trace:
            entry.detail = _detail(attributes)
        return entry

    def _call(self, call: Call, span: Span) -> Call:
        attributes = span.attributes if span.scope == names.SCOPE else _with_our_names(span.attributes)
        usage, get = _numbers(attributes, _Usage), attributes.get
        call.cost, call.cache_savings = round(usage.cost * NANO), round(usage.cache_savings * NANO)
        call.input_tokens, call.output_tokens = round(usage.input), round(usage.output)
        call.cache_read_tokens, call.cache_write_tokens = round(usage.cache_read), round(usage.cache_write)
        call.reasoning_tokens = round(usage.reasoning)
        source = get(names.COST_SOURCE)
        if source == "estimate" or not _INCIDENTS.isdisjoint(attributes):
            _add_incidents(call, attributes)
        if call.kind == _PAID_TOOL:
            call.name = _text(get(names.TOOL_NAME) or span.fields.name)
        else:
            model, operation = get(names.RESPONSE_MODEL) or get(names.REQUEST_MODEL), get(names.OPERATION)
            call.name = _text(model or span.fields.name)
            # Other tracers' spans have no is_turn.
            if (model or operation) and operation != "embeddings" and names.IS_TURN not in attributes:
                call.turns = 1
            if not (source and names.COST in attributes):
                call.cost = 0  # without a source it is another library's figure, which no budget was charged
                call.unpriced |= int(bool(source or call.input_tokens or call.output_tokens))
        if "gen_ai.request.stream" in attributes:
            call.streamed = int(attributes["gen_ai.request.stream"] in _TRUE)
        if names.AGENT_NAME in attributes:
            call.agent = _text(attributes[names.AGENT_NAME])
        if names.PROMPT in attributes:
            summarize_prompt(call, _text(attributes[names.PROMPT]).encode())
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
            totals = _numbers(attributes, _RunTotals)
            event.run_cost, event.run_turns = round(totals.cost * NANO), round(totals.turns)
            event.max_cost = round(totals.max_cost * NANO)
            event.whole = int(self.since <= event.start and event.finish < self.until)
        elif event.kind == _TOOL:
            event.name = _text(attributes.get(names.TOOL_NAME))
        elif event.kind != _REPEAT:
            event.name = _text(attributes.get(names.REQUEST_MODEL) or attributes.get(names.TOOL_NAME))
            event.stopped_by = _text(attributes.get(names.STOPPED_BY)) or "unknown"
            event.budget = _text(attributes.get(names.BUDGET))
            event.message = _text(status and status.message)
        return event


def _add_incidents(call: Call, attributes: Attributes) -> None:
    found = _numbers(attributes, _Incidents)
    call.estimated = int(found.estimated in _TRUE or attributes.get(names.COST_SOURCE) == "estimate")
    call.unpriced, call.lowered = int(found.unpriced in _TRUE), int(found.lowered in _TRUE)
    call.wait, call.resends, call.retries = round(found.wait * NANO), round(found.resends), round(found.retries)
    call.resend_cost, call.retry_cost = round(found.resend_cost * NANO), round(found.retry_cost * NANO)
    if found.estimated in _TRUE and names.STOPPED_BY not in attributes:  # the usage never came
        reasons = _texts(attributes.get(names.FINISH_REASONS))
        call.unfinished = DROPPED if reasons == ["error"] else LOST * (names.ERROR_TYPE in attributes)
    if names.ESTIMATE_INPUT_COST in attributes:
        known, host = _numbers(attributes, _Estimate), _text(attributes.get("server.address"))
        input_cost, most_tokens = round(known.input_cost * NANO), known.max_tokens * known.choices
        estimate = Estimate(
            known.charged_tokens, input_cost, known.seen_tokens, known.token_cost * NANO, most_tokens, host
        )
        call.estimate = msgspec.json.encode(estimate).decode()


def _kind(span: Span) -> int | None:
    attributes, ours = span.attributes, span.scope == names.SCOPE
    if "otel_budget.refused" in attributes and attributes["otel_budget.refused"] in _TRUE:
        return _WARNING if attributes.get(names.DRY_RUN) in _TRUE else _REFUSAL
    is_tool = attributes.get(names.OPERATION) == "execute_tool"
    if ours and is_tool:
        return _PAID_TOOL if float(attributes.get(names.COST, 0)) else _TOOL
    client = span.fields.kind in _CLIENT
    if names.COST_SOURCE in attributes or attributes.get(names.UNPRICED) in _TRUE:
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
        "wrapped_up": attributes.get(names.WRAPPED_UP) in _TRUE,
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


def _text(value: Any) -> str:
    return value if type(value) is str else "" if value is None else json.dumps(value, ensure_ascii=False)


def _numbers(attributes: Attributes, fields: type[T]) -> T:
    try:
        return msgspec.convert(attributes, fields, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"an attribute is not a valid amount: {error}") from None
