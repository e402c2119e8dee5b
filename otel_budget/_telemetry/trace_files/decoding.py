"""Decodes a line of OTLP JSON into spans.

Ids and attribute values are left as they were written, so that one bad value does not cost the other
spans on its line.
"""

from __future__ import annotations

import functools
from typing import Any

import msgspec

Attributes = dict[str, Any]

_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs", "resourceProfiles"}
_NO_RESOURCE = msgspec.Raw(b"null")


class _Message(msgspec.Struct, rename="camel", gc=False):
    """An OTLP message. Fields that a subclass does not name are skipped without being decoded."""


class _AnyValue(_Message, forbid_unknown_fields=True):
    string_value: Any = None
    int_value: Any = None
    double_value: Any = None
    bool_value: Any = None
    bytes_value: Any = None
    array_value: _Array | None = None
    kvlist_value: _Map | None = None


class _KeyValue(_Message):
    key: str = ""
    value: _AnyValue | None = None


class _Array(_Message):
    values: list[_AnyValue] | None = None


class _Map(_Message):
    values: list[_KeyValue] | None = None


class _Status(_Message):
    code: Any = None
    message: Any = None


class Span(_Message):
    """The fields of a span that a report can use."""

    trace_id: Any = None
    span_id: Any = None
    parent_span_id: Any = None
    name: Any = None
    kind: Any = None
    start_time_unix_nano: int = -1
    end_time_unix_nano: int = -1
    status: _Status | None = None
    attributes: list[_KeyValue] | None = None
    # These are not in a span's JSON, and are filled in from what surrounds it.
    scope: Any = None  # its name
    resource: msgspec.Raw = _NO_RESOURCE  # for `resource_attributes`
    line: Any = None  # its number in the batch


class _Scope(_Message):
    name: str | None = None


class _ScopeSpans(_Message):
    scope: _Scope | None = None
    spans: list[Span] | None = None


class _Resource(_Message):
    attributes: list[_KeyValue] | None = None


class _ResourceSpans(_Message):
    resource: msgspec.Raw = _NO_RESOURCE
    scope_spans: list[_ScopeSpans] | None = None


class _TracesData(_Message):
    resource_spans: list[_ResourceSpans] | None = None


_decode_line = msgspec.json.Decoder(_TracesData, strict=False).decode


def decode_spans(line: bytes, number: int) -> list[Span]:
    """Return the spans on a line. Raises `ValueError` or `msgspec.DecodeError` if it is not OTLP JSON."""
    spans = []
    for by_resource in _decode_line(line).resource_spans or ():
        for by_scope in by_resource.scope_spans or ():
            scope = by_scope.scope.name if by_scope.scope else None
            for span in by_scope.spans or ():
                span.scope, span.resource, span.line = scope, by_resource.resource, number
                spans.append(span)
    if not spans:
        _check_spelling(msgspec.json.decode(line), "resourceSpans", "scopeSpans", "spans")
    return spans


@functools.lru_cache(maxsize=256)
def resource_attributes(resource_json: bytes) -> Attributes:
    """Return a resource's attributes. Every line of a process repeats them, so they are decoded once."""
    resource = msgspec.json.decode(resource_json, type=_Resource | None)
    return _attributes(resource.attributes) if resource else {}


def _check_spelling(message: dict[str, Any], key: str, *inner_keys: str) -> None:
    """Raise `ValueError` if a message lacks the key but has a list under another name, which may hold spans."""
    if key not in message and not message.keys() & _OTHER_SIGNALS:
        is_outermost = key == "resourceSpans"
        if any(is_outermost or isinstance(value, list) for value in message.values()):
            raise ValueError(f'not OTLP JSON: no "{key}"')
    for child in message.get(key) or () if inner_keys else ():
        _check_spelling(child, *inner_keys)


def _attributes(pairs: list[_KeyValue] | None) -> Attributes:
    return {pair.key: unwrap(pair.value) for pair in pairs or () if pair.value is not None}


def unwrap(value: _AnyValue) -> Any:
    """Return an attribute's value as a plain Python value."""
    if value.array_value is not None:
        return [unwrap(item) for item in value.array_value.values or ()]
    if value.kvlist_value is not None:
        return _attributes(value.kvlist_value.values)
    if value.bool_value is not None:
        return value.bool_value
    return next((field for field in msgspec.structs.astuple(value) if field is not None), None)
