"""Reads the attributes of many similar spans at once, which is several times faster than span by span."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from otel_budget._telemetry.trace_files.decoding import Span, unwrap


class SpanGroup:
    """Spans from one scope whose attributes have the same keys in the same order, as most spans of one program do.

    `values` and `texts` return a list with one item for each span.
    """

    def __init__(self, spans: list[Span], scope: str | None, positions: dict[str, int]) -> None:
        self.spans, self.scope = spans, scope
        self._positions = positions  # of each key among a span's attributes

    def __len__(self) -> int:
        return len(self.spans)

    def __contains__(self, key: str) -> bool:
        return key in self._positions

    @property
    def keys(self) -> Iterable[str]:
        return self._positions

    def values(self, key: str) -> list[Any]:
        """Return an attribute's values, which are None if the spans lack it. OTLP JSON writes an integer as text."""
        if (position := self._positions.get(key)) is None:
            return [None] * len(self)
        found: list[Any] = [span.attributes[position].value for span in self.spans]  # type: ignore[index]
        # The usual types are read without a call.
        return [value.string_value or value.int_value or value.double_value or unwrap(value) for value in found]

    def texts(self, key: str) -> list[str]:
        """Return an attribute's values as text, which is empty if the spans lack it."""
        return as_texts(self.values(key)) if key in self else [""] * len(self)

    def first(self, key: str) -> Any:
        """Return the first span's value of an attribute, or None."""
        if (position := self._positions.get(key)) is None:
            return None
        value: Any = self.spans[0].attributes[position].value  # type: ignore[index]
        return value.string_value or unwrap(value)

    def subset(self, spans: list[Span]) -> SpanGroup:
        """Return a group of some of these spans."""
        return SpanGroup(spans, self.scope, self._positions)

    def split(self, *labels: Sequence[Hashable]) -> Iterable[SpanGroup]:
        """Return groups whose spans agree in each of the lists of labels. Each list has one label for each span."""
        if not (varying := [column for column in labels if column.count(column[0]) < len(column)]):
            return [self]
        parts = defaultdict(list)
        for label, span in zip(zip(*varying, strict=True), self.spans, strict=True):
            parts[label].append(span)
        return map(self.subset, parts.values())


def group_spans(spans: Iterable[Span]) -> Iterator[SpanGroup]:
    """Sort spans into groups. A key with no value counts as missing."""
    groups = defaultdict(list)
    for span in spans:
        groups[span.scope, tuple([pair.key if pair.value else None for pair in span.attributes or ()])].append(span)
    for (scope, keys), members in groups.items():
        yield SpanGroup(members, scope, {key: position for position, key in enumerate(keys) if key is not None})


def as_texts(values: Iterable[Any]) -> list[str]:
    """Return each value as text: a string as it is, None as "", and anything else as JSON."""
    return [
        value if type(value) is str else "" if value is None else json.dumps(value, ensure_ascii=False)
        for value in values
    ]
