"""A call's span and its standard metrics."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, set_span_in_context

from otel_budget._calls import traces
from otel_budget._calls.admission import Admission
from otel_budget._calls.scope import Scope
from otel_budget._calls.sizing import Sizing
from otel_budget._calls.state import state
from otel_budget._errors import ErrorAgent
from otel_budget._formats import content
from otel_budget._formats.api import Reply
from otel_budget._telemetry import names
from otel_budget._telemetry.attributes import usage_attributes
from otel_budget._usage import Charge


def start(admission: Admission, scope: Scope, parent: Span) -> tuple[Span, otel_context.Context | None]:
    """The span, and a context in which it is current. With spans off or suppressed, the limits hold all the same."""
    if parent is not INVALID_SPAN:
        traces.ensure_node(parent).mark_counted()
    context = otel_context.get_current()
    if not state.settings.call_spans or (context and _is_suppressed(context)):
        return INVALID_SPAN, None
    api, endpoint, request = admission.sizing.api, admission.sizing.endpoint, admission.sizing.request
    attributes: dict[str, Any] = {
        names.OPERATION: api.operation,
        names.REQUEST_MODEL: request.model,
        **endpoint.attributes,
        **request.attributes,
    }
    if request.stream:
        attributes["gen_ai.request.stream"] = True
    if request.choices != 1:
        attributes["gen_ai.request.choice.count"] = request.choices
    if maximum := admission.maximum or (request.lowerable and request.max_output):
        attributes["gen_ai.request.max_tokens"] = maximum
    if scope.name:
        attributes[names.RUN_NAME] = scope.name
    if admission.asked_model:
        attributes["otel_budget.fallback.from_model"] = admission.asked_model
    if admission.waited:
        attributes["otel_budget.wait"] = admission.waited
    if admission.hold is not None and admission.hold.tight is not None:
        attributes["otel_budget.lowered"] = True
    name = f"{api.operation} {request.model}".rstrip()
    if parent is not INVALID_SPAN:
        context = set_span_in_context(parent, context)
    span = state.providers.call_starter()(name, context, SpanKind.CLIENT, attributes)
    traces.mark_as_our_call(span)
    return span, set_span_in_context(span, context)


def captured_input(sizing: Sizing) -> dict[str, Any]:
    """Taken before sending, since callers go on to change their lists."""
    system, messages = sizing.api.conversation(sizing.request.body)
    captured = {"gen_ai.input.messages": content.input_messages(messages)}
    if system:
        captured["gen_ai.system_instructions"] = content.parts_of(system)
    plain: dict[str, Any] = json.loads(json.dumps(captured, default=str))
    return plain


def ending_attributes(
    reply: Reply, charges: Sequence[Charge], tools: Sequence[str], error_type: str | None, stop: ErrorAgent | None
) -> dict[str, Any]:
    attributes = usage_attributes(charges)
    if reply.id:
        attributes[names.RESPONSE_ID] = reply.id
    if reply.model:
        attributes[names.RESPONSE_MODEL] = reply.model
    if reply.finish_reasons:
        attributes["gen_ai.response.finish_reasons"] = reply.finish_reasons
    if tools:
        attributes["otel_budget.tools"] = tools
    if error_type:
        attributes[names.ERROR_TYPE] = error_type
    if stop is not None:
        attributes[names.STOPPED_BY] = stop.reason
    return attributes


def add_content(span: Span, sizing: Sizing, reply: Reply, captured: dict[str, Any], attributes: dict[str, Any]) -> None:
    if reply.parts:
        captured["gen_ai.output.messages"] = content.output_messages(reply)
    if state.settings.content_on_spans:
        span.set_attributes({name: json.dumps(value, ensure_ascii=False) for name, value in captured.items()})
    if state.settings.content_in_events:
        call = {names.OPERATION: sizing.api.operation, names.REQUEST_MODEL: sizing.request.model}
        event = call | sizing.endpoint.attributes | sizing.request.attributes | attributes | captured
        state.providers.emit_event("gen_ai.client.inference.operation.details", event, span)


def add_run_attributes(span: Span, attributes: Mapping[str, Any]) -> None:
    """The user's attributes never replace ours. Set them last: a full span drops the newest."""
    if attributes and span.is_recording():
        taken = getattr(span, "attributes", None) or ()
        span.set_attributes({key: value for key, value in attributes.items() if key not in taken})


def set_failed(span: Span, error: BaseException | None, captures: bool) -> None:
    """A provider's error text may quote the prompt, so it is content."""
    span.set_status(StatusCode.ERROR, str(error) if error and (captures or isinstance(error, ErrorAgent)) else None)


def _is_suppressed(context: otel_context.Context) -> bool:
    return bool(context.get(otel_context._SUPPRESS_INSTRUMENTATION_KEY) or context.get("suppress_instrumentation"))
