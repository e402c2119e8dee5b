"""The fees of Bedrock's guardrails, which are billed beside the model's tokens."""

from __future__ import annotations

import math

from otel_budget._formats.api import Reply, Request
from otel_budget._formats.fields import Json, as_count, as_object, as_objects, as_text

GUARDRAIL = "bedrock:guardrail"  # its name as an unpriced charge, when no trace tells what it used

# Nanodollars for one unit, which is a picture or up to 1,000 characters. The other policies are free.
_TEXT_FEES = {
    "topicPolicyUnits": 150_000,
    "contentPolicyUnits": 150_000,
    "sensitiveInformationPolicyUnits": 100_000,
    "contextualGroundingPolicyUnits": 100_000,
    "automatedReasoningPolicyUnits": 170_000,
}
_PICTURE_FEE = 750_000
_FEES = _TEXT_FEES | {"contentPolicyImageUnits": _PICTURE_FEE}
_CHARACTERS_IN_A_UNIT = 1_000
_CHARACTERS_IN_A_TOKEN = 5
_USUAL_MAXIMUM = 4_096


def read_guardrail_trace(trace: object, reply: Reply) -> None:
    """Adds the fees for each assessment in `trace`, however deep: Converse and InvokeModel nest them differently."""
    if type(trace) is dict and (usage := as_object(as_object(trace.get("invocationMetrics")).get("usage"))):
        reply.fees = (reply.fees or 0) + sum(fee * (as_count(usage.get(name)) or 0) for name, fee in _FEES.items())
    elif isinstance(trace, dict | list):
        for part in trace.values() if isinstance(trace, dict) else trace:
            read_guardrail_trace(part, reply)


def worst_guardrail_fee(request: Request) -> int:
    """In nanodollars, for a Converse request. It does not say which policies the guardrail has, so all are assumed."""
    blocks = as_objects(request.body.get("system"))
    for message in as_objects(request.body.get("messages")):
        blocks += as_objects(message.get("content"))
    blocks = [as_object(block.get("guardContent")) or block for block in blocks]
    sides = sum(map(_characters, blocks)), (request.max_output or _USUAL_MAXIMUM) * _CHARACTERS_IN_A_TOKEN
    units = sum(math.ceil(characters / _CHARACTERS_IN_A_UNIT) for characters in sides)
    return units * sum(_TEXT_FEES.values()) + _PICTURE_FEE * sum("image" in block for block in blocks)


def _characters(block: Json) -> int:
    text = block.get("text")
    return len(as_text(text) or as_text(as_object(text).get("text")) or "")
