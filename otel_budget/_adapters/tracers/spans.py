"""Reads the usage on other libraries' GenAI spans."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from otel_budget._formats.fields import as_amount, as_count, as_text
from otel_budget._telemetry import names
from otel_budget._usage import Tokens
from otel_budget._util.money import to_nanos

_USAGE_NAMES = names.TOKEN_COUNTS["input"] + names.TOKEN_COUNTS["output"]
_ANSWER_NAMES = (names.RESPONSE_ID, names.RESPONSE_MODEL, "llm.finish_reason", "output.value")
_CATALOG_IDS = {
    "aws.bedrock": "aws",
    "azure.ai.openai": "azure",
    "azure.ai.inference": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "gcp.gen_ai": "google",
    "mistral_ai": "mistral",
    "mistralai": "mistral",
    "xai": "x-ai",
    "x_ai": "x-ai",
    "openai": "",  # tracers also say this of every compatible host
    "anthropic": "",
}


class ForeignCall(Struct):
    """A model call as another tracer's span describes it."""

    provider: str
    host: str  # a URL, or a catalog id
    model: str
    served: str | None
    response_id: str | None
    tokens: Tokens | None
    cost: int | None
    turns: int
    answered: bool


def has_usage(attributes: Mapping[str, Any]) -> bool:
    return any(name in attributes for name in _USAGE_NAMES)


def read_foreign_span(attributes: Mapping[str, Any]) -> ForeignCall:
    def first(*keys: str) -> Any:
        return next((attributes[key] for key in keys if key in attributes), None)

    counts = {
        field: count for field, keys in names.TOKEN_COUNTS.items() if (count := as_count(first(*keys))) is not None
    }
    provider = (as_text(first(names.PROVIDER, "gen_ai.system", "llm.provider", "llm.system")) or "unknown").lower()
    address = as_text(attributes.get("server.address"))
    url = as_text(first("gen_ai.openai.api_base", "llm.openai.api_base"))
    served = as_text(first(names.RESPONSE_MODEL, "llm.model_name", "embedding.model_name"))
    cost = as_amount(attributes.get(names.COST))
    embeds = first(names.OPERATION, "openinference.span.kind") in ("embeddings", "EMBEDDING")
    return ForeignCall(
        provider,
        f"https://{address}/" if address else url or _CATALOG_IDS.get(provider, provider),
        as_text(first(names.REQUEST_MODEL, "llm.request.model_name")) or served or "",
        served,
        as_text(attributes.get(names.RESPONSE_ID)),
        _tokens(counts) if "input" in counts or "output" in counts else None,
        to_nanos(cost) if cost else None,
        0 if embeds else 1,
        first(*_ANSWER_NAMES) is not None,
    )


def _tokens(counts: dict[str, int]) -> Tokens:
    sent, received, read, written, reasoning, total = (counts.get(field, 0) for field in names.TOKEN_COUNTS)
    cached = read + written
    if cached > sent or (cached and total == sent + cached + received):  # it follows Anthropic, and leaves them out
        sent += cached
    return Tokens(sent, received, read, written, reasoning=reasoning).clamp()
