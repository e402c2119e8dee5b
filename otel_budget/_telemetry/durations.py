"""Records how long agents and tools take, in the histograms that the GenAI conventions define."""

from __future__ import annotations

from otel_budget._telemetry import names
from otel_budget._telemetry.metrics import Metrics, record_all

_Kind = tuple[str, str, str | None]  # the attribute that has the name, the name, and the error's type


def record_duration(metrics: Metrics, attribute: str, name: str, seconds: float, error: BaseException | None) -> None:
    """Queue one duration. `attribute` is `names.AGENT_NAME` or `names.TOOL_NAME`."""
    error_type = type(error).__qualname__ if isinstance(error, Exception) else None
    metrics.enqueue(_record, (attribute, name, error_type), seconds)


def _record(metrics: Metrics, kind: _Kind, durations: list[float]) -> None:
    attribute, name, error_type = kind
    labels = {attribute: metrics.cap_cardinality(attribute, name)}
    if error_type:
        labels[names.ERROR_TYPE] = metrics.cap_cardinality(names.ERROR_TYPE, error_type)
    record_all(metrics.agent_duration if attribute == names.AGENT_NAME else metrics.tool_duration, durations, labels)
