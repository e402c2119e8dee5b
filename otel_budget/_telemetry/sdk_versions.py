"""What differs between the OpenTelemetry SDKs that we support. Delete this once the oldest is 1.46."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry.sdk.version import __version__

_BEFORE_1_46 = tuple(map(int, __version__.split(".")[:2])) < (1, 46)

# The logs modules lost their underscore in 1.46, where the old names warn.
LOGS, LOG_EXPORTER = ("_logs", "_log_exporter") if _BEFORE_1_46 else ("logs", "log_exporter")


@contextmanager
def writable(span: Any) -> Iterator[None]:
    """Let a span processor change a span in `_on_ending`, as the specification says that it may.

    SDKs before 1.46 freeze the span first. They have no public way round that, but their fields can no longer change.
    """
    if not _BEFORE_1_46:
        yield
        return
    end_time, frozen = span._end_time, span._attributes._immutable
    span._end_time, span._attributes._immutable = None, False
    try:
        yield
    finally:
        span._end_time, span._attributes._immutable = end_time, frozen


def add_if_room(span: Any, attributes: Mapping[str, Any]) -> None:
    """Set attributes, without losing any that the span has. In older SDKs a full span drops its oldest."""
    kept = dict(getattr(span, "attributes", None) or ()) if _BEFORE_1_46 else None
    span.set_attributes(attributes)
    if kept and getattr(span, "dropped_attributes", None):
        span.set_attributes(kept)
