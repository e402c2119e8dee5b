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


class SpanFields(_Message):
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


class _Scope(_Message):
    name: str | None = None


class _ScopeSpans(_Message):
    scope: _Scope | None = None
    spans: list[SpanFields] | None = None


class _Resource(_Message):
    attributes: list[_KeyValue] | None = None


class _ResourceSpans(_Message):
    resource: msgspec.Raw = msgspec.Raw(b"null")
    scope_spans: list[_ScopeSpans] | None = None


class _TracesData(_Message):
    resource_spans: list[_ResourceSpans] | None = None


class Span(msgspec.Struct, gc=False):
    """A span from a file. An integer attribute is usually text, which is how OTLP JSON writes it."""

    fields: SpanFields
    attributes: Attributes
    scope: str | None
    resource: msgspec.Raw  # for `resource_attributes`


_decode_line = msgspec.json.Decoder(_TracesData, strict=False).decode


def decode_spans(line: bytes) -> list[Span]:
    """Return the spans on a line. Raises `ValueError` or `msgspec.DecodeError` if it is not OTLP JSON."""
    spans = []
    for by_resource in _decode_line(line).resource_spans or ():
        for by_scope in by_resource.scope_spans or ():
            scope = by_scope.scope.name if by_scope.scope else None
            for fields in by_scope.spans or ():
                spans.append(Span(fields, _attributes(fields.attributes), scope, by_resource.resource))
    if not spans:
        _check_spelling(msgspec.json.decode(line), "resourceSpans", "scopeSpans", "spans")
    return spans


@functools.lru_cache(maxsize=256)
def resource_attributes(resource_json: bytes) -> Attributes:
    """Return a resource's attributes. Every line of a process repeats them, so they are decoded once."""
    resource = msgspec.json.decode(resource_json, type=_Resource | None)
    return _attributes(resource.attributes) if resource else {}


def _check_spelling(message: dict[str, Any], key: str, *inner_keys: str) -> None:
    """An empty list may be left out, but spans under another name must not be taken for no spans."""
    if key not in message and not message.keys() & _OTHER_SIGNALS:
        is_outermost = key == "resourceSpans"
        if any(is_outermost or isinstance(value, list) for value in message.values()):
            raise ValueError(f'not OTLP JSON: no "{key}"')
    for child in message.get(key) or () if inner_keys else ():
        _check_spelling(child, *inner_keys)


def _attributes(pairs: list[_KeyValue] | None) -> Attributes:
    attributes = {}
    for pair in pairs or ():
        if (value := pair.value) is not None:
            # The usual types are read without a call, since this runs for each attribute of each span.
            attributes[pair.key] = value.string_value or value.int_value or value.double_value or _unwrap(value)
    return attributes


def _unwrap(value: _AnyValue) -> Any:
    if value.array_value is not None:
        return [item.string_value or _unwrap(item) for item in value.array_value.values or ()]
    if value.kvlist_value is not None:
        return _attributes(value.kvlist_value.values)
    return next((field for field in msgspec.structs.astuple(value) if field is not None), None)
