"""Records model calls in the histograms that the GenAI conventions define."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from opentelemetry.context import Context

from otel_budget._formats.api import Api
from otel_budget._formats.endpoint import Endpoint
from otel_budget._telemetry import names
from otel_budget._telemetry.metrics import OTHER, Metrics, record_all
from otel_budget._usage import LineItem

# What decides the labels: the API, the endpoint, the requested and served models, the error, and if it is priced.
Kind = tuple[Api, Endpoint, str, str | None, str | None, bool]
# The duration, the time to the first output, the charges, and a context with the call's span.
Ending = tuple[float, float | None, Sequence[LineItem], Context | None]


def record_calls(metrics: Metrics, kind: Kind, endings: list[Ending]) -> None:
    """Record the durations and token counts of calls that have the same labels."""
    labels = _labels(metrics, *kind)
    endings.sort(key=itemgetter(0), reverse=True)  # the slowest call is the exemplar
    record_all(metrics.duration, [ending[0] for ending in endings], labels, endings[0][3])
    if waits := [ending[1] for ending in endings if ending[1] is not None]:
        record_all(metrics.time_to_first_chunk, waits, labels)
    if counts := [charge.tokens for ending in endings for charge in ending[2] if not charge.estimated]:
        record_all(metrics.token_usage, [tokens.input for tokens in counts], labels | {"gen_ai.token.type": "input"})
        outputs = [tokens.output for tokens in counts]
        if kind[0].turns or any(outputs):
            record_all(metrics.token_usage, outputs, labels | {"gen_ai.token.type": "output"})


def _labels(
    metrics: Metrics, api: Api, endpoint: Endpoint, model: str, served: str | None, error_type: str | None, priced: bool
) -> dict[str, Any]:
    labels = {names.OPERATION: api.operation, **endpoint.attributes}
    labels[names.REQUEST_MODEL] = metrics.cap_cardinality("model", model) if priced else OTHER
    if served:
        labels[names.RESPONSE_MODEL] = metrics.cap_cardinality(names.RESPONSE_MODEL, served) if priced else OTHER
    if not endpoint.known and metrics.cap_cardinality("server", endpoint.url) == OTHER:
        labels["server.address"], labels["server.port"] = OTHER, 0
    if error_type:
        labels[names.ERROR_TYPE] = metrics.cap_cardinality(names.ERROR_TYPE, error_type)
    return labels
