"""Encodes spans as OTLP JSON: protobuf's JSON mapping, but with hex ids and integer enums."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, SpanContext

Json = dict[str, Any]

_REMOTENESS_KNOWN = 0x100
_REMOTE = 0x200
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def encode_line(spans: Sequence[ReadableSpan]) -> bytes:
    """Return one `TracesData` message and its line break."""
    resources: dict[int, Json] = {}  # by identity, because hashing a resource serializes it
    scopes: dict[object, list[Json]] = {}
    for span in spans:
        resource, scope = span.resource, span.instrumentation_scope
        if id(resource) not in resources:
            # Spans go first: the Collector tells files apart by their first 1,000 bytes, which a resource can fill.
            resources[id(resource)] = {"scopeSpans": [], "resource": {"attributes": _attributes(resource.attributes)}}
            resources[id(resource)] |= _present(schemaUrl=resource.schema_url)
        key = (id(resource), id(scope))
        if key not in scopes:
            scopes[key] = []
            group: Json = {"scope": {}, "spans": scopes[key]}
            if scope:
                group["scope"] = _present(
                    name=scope.name, version=scope.version, attributes=_attributes(scope.attributes)
                )
                group |= _present(schemaUrl=scope.schema_url)
            resources[id(resource)]["scopeSpans"].append(group)
        scopes[key].append(_span(span))
    message = {"resourceSpans": list(resources.values())}
    try:
        return orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:
        # Half a surrogate pair has no UTF-8 form, and must not cost the whole batch.
        return json.dumps(message, ensure_ascii=False, default=str).encode(errors="replace") + b"\n"


def _span(span: ReadableSpan) -> Json:
    assert span.context is not None
    return _context(span.context, remote=bool(span.parent and span.parent.is_remote)) | _present(
        parentSpanId=span.parent and f"{span.parent.span_id:016x}",
        name=str(span.name),
        kind=span.kind.value + 1,  # OTLP keeps 0 for "unspecified"
        startTimeUnixNano=str(int(span.start_time or 0)),
        endTimeUnixNano=str(int(span.end_time or 0)),
        attributes=_attributes(span.attributes),
        droppedAttributesCount=span.dropped_attributes,
        events=[_event(event) for event in span.events],
        droppedEventsCount=span.dropped_events,
        links=[_link(link) for link in span.links],
        droppedLinksCount=span.dropped_links,
        status=_present(code=span.status.status_code.value, message=span.status.description),
    )


def _context(context: SpanContext, *, remote: bool) -> Json:
    return _present(
        traceId=f"{context.trace_id:032x}",
        spanId=f"{context.span_id:016x}",
        traceState=context.trace_state and context.trace_state.to_header(),
        flags=context.trace_flags | _REMOTENESS_KNOWN | (_REMOTE if remote else 0),
    )


def _event(event: Event) -> Json:
    return _present(
        timeUnixNano=str(int(event.timestamp)),
        name=str(event.name),
        attributes=_attributes(event.attributes),
        droppedAttributesCount=event.dropped_attributes,
    )


def _link(link: Link) -> Json:
    return _context(link.context, remote=link.context.is_remote) | _present(
        attributes=_attributes(link.attributes), droppedAttributesCount=link.dropped_attributes
    )


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _attributes(attributes: Mapping[str, object] | None) -> list[Json]:
    return [{"key": str(key), "value": _value(attributes[key])} for key in attributes] if attributes else []


def _value(value: object) -> Json:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue" if -(2**63) <= value < 2**63 else "stringValue": str(int(value))}
    if isinstance(value, float):
        return {"doubleValue": float(value) if math.isfinite(value) else _NOT_FINITE[str(value)]}
    if isinstance(value, bytes):
        return {"bytesValue": base64.b64encode(value).decode()}
    if isinstance(value, Sequence):
        return {"arrayValue": {"values": [_value(item) for item in value]}}
    if isinstance(value, Mapping):
        return {"kvlistValue": {"values": _attributes(value)}}
    return {} if value is None else {"stringValue": str(value)}
