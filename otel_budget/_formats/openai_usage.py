"""What OpenAI's APIs, and the hosts that copy them, have in common."""

from __future__ import annotations

from otel_budget._formats.api import Reply, Request
from otel_budget._formats.fields import Json, as_amount, as_count, as_object, as_objects, as_text
from otel_budget._formats.prompt import BUILT_IN_TOOL_TOKENS, SEARCHES, Prompt
from otel_budget._usage import Tokens
from otel_budget._util.money import to_nanos

CONTAINER_FEE = to_nanos(0.03)
_PICTURE_FEE = to_nanos(0.25)
_CLIENT_TOOLS = (None, "function", "custom", "namespace")
_CHAT_FIELDS = (
    *("prompt_tokens", "completion_tokens", "total_tokens"),
    *("prompt_tokens_details", "completion_tokens_details"),
)
_RESPONSES_FIELDS = "input_tokens", "output_tokens", "total_tokens", "input_tokens_details", "output_tokens_details"
_OTHER_CACHE_FIELDS = "prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens"  # DeepSeek, Mistral, Together
_COST_FIELDS = frozenset(("cost", "cost_in_usd_ticks", "estimated_cost"))
_MODALITIES = ("audio", "image", "video")


def read_head(document: Json, reply: Reply) -> None:
    reply.id = as_text(document.get("id")) or reply.id
    reply.model = as_text(document.get("model")) or reply.model
    tier = document.get("service_tier")
    if type(tier) is str:
        reply.variant = () if tier in ("default", "auto") else (("service_tier", tier),)


def read_usage(usage: Json, reply: Reply, generates: bool = True) -> None:
    """Reads both spellings: prompt and completion, or input and output."""
    fields = _CHAT_FIELDS if "prompt_tokens" in usage else _RESPONSES_FIELDS
    sent, received, total = (
        as_count(usage.get(fields[0])),
        as_count(usage.get(fields[1])),
        as_count(usage.get(fields[2])),
    )
    if not generates:
        sent, received = total if sent is None else sent, 0
    elif sent is not None and total is not None:
        received = max(received or 0, total - sent)  # Gemini and xAI leave reasoning out of the output count
    if sent is None or received is None:
        return
    tokens = reply.tokens = Tokens(sent, received)
    if len(usage) <= 3 and total is not None:
        return
    sent_details, received_details = map(as_object, map(usage.get, fields[3:]))
    cached = sent_details.get("cached_tokens") or next(filter(None, map(usage.get, _OTHER_CACHE_FIELDS)), 0)
    written = sent_details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens")
    if cached or written:
        tokens.cache_read, tokens.cache_write = as_count(cached) or 0, as_count(written) or 0
        long_lived = as_object(sent_details.get("cache_write_tokens_details")).get("ttl_12h_tokens")
        tokens.cache_write_1h = as_count(long_lived) or 0
    if any(sent_details.values()):
        _read_modalities(sent_details, "input", tokens, sent)
    if any(received_details.values()):
        tokens.reasoning = as_count(received_details.get("reasoning_tokens")) or 0
        _read_modalities(received_details, "output", tokens, received)
    tokens.clamp()
    if not _COST_FIELDS.isdisjoint(usage):
        reply.cost = _reported_cost(usage)


def _read_modalities(details: Json, side: str, tokens: Tokens, most: int) -> None:
    for modality in _MODALITIES:
        if amount := details.get(f"{modality}_tokens"):
            tokens.add_units(f"{side}_{modality}_tokens", min(as_count(amount) or 0, most))


def _reported_cost(usage: Json) -> int | None:
    cost = usage.get("cost")
    if type(cost) is dict:  # Perplexity
        cost = cost.get("total_cost")
    elif cost is None and (ticks := as_amount(usage.get("cost_in_usd_ticks"))) is not None:  # xAI
        cost = ticks / 1e10
    elif cost is None:  # DeepInfra
        cost = usage.get("estimated_cost")
    usd = as_amount(cost)
    if usd is not None and usage.get("is_byok"):  # OpenRouter's fee, with the vendor billing the rest
        usd += as_amount(as_object(usage.get("cost_details")).get("upstream_inference_cost")) or 0
    return None if usd is None else to_nanos(usd)


def read_options(request: Request, output_format: object) -> None:
    tier = request.body.get("service_tier")
    if tier is not None and tier in ("priority", "fast", "ultrafast"):
        request.variant = (("service_tier", tier),)
    if output_format is not None and (kind := as_object(output_format).get("type")):
        request.attributes["gen_ai.output.type"] = "text" if kind == "text" else "json"


def survey_tools(request: Request, prompt: Prompt) -> None:
    body = request.body
    if "prompt_cache_options" in body and as_object(body["prompt_cache_options"]).get("ttl") == "12h":
        prompt.long_cache = True
    if "reasoning" in body and as_object(body["reasoning"]).get("mode") == "pro":  # it runs the prompt several times
        prompt.add_unseen(BUILT_IN_TOOL_TOKENS)
    if "web_search_options" in body or "plugins" in body:
        prompt.add_web_tool()
    for tool in as_objects(body["tools"]) if "tools" in body else ():
        kind = tool.get("type")
        if kind in _CLIENT_TOOLS:
            continue
        if "web_" in str(kind):
            prompt.add_web_tool(as_count(body.get("max_tool_calls")) or SEARCHES)
            continue
        prompt.add_unseen(BUILT_IN_TOOL_TOKENS)
        if kind == "file_search":
            prompt.add_units("storage_searches", SEARCHES)
        elif kind == "image_generation":
            prompt.fees += _PICTURE_FEE
        else:
            prompt.fees += container_fee(tool)


def container_fee(tool: Json) -> int:
    """In nanodollars, or 0 for a tool that needs no container of the provider's."""
    container = as_object(tool.get("container") or tool.get("environment"))
    if tool.get("type") != "code_interpreter" and container.get("type") != "container_auto":
        return 0
    return CONTAINER_FEE * {"4g": 4, "16g": 16, "64g": 64}.get(str(container.get("memory_limit")), 1)
