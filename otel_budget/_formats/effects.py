"""Whether a request does more at the provider than make an answer, so that it must never be sent twice."""

from __future__ import annotations

from otel_budget._formats.fields import Json, as_object, as_objects

_STATEFUL_FIELDS = frozenset(
    ("conversation", "conversation_id", "thread", "background", "container", "mcp_servers", "agent", "agent_id")
)
_HOSTED_TOOL_FIELDS = frozenset(("web_search_options", "search_parameters", "connectors", "plugins"))
# These tools are run by the caller. Any other kind, known or not, may be run by the provider.
_CALLERS_TOOL_TYPES = ("function", "custom", "namespace", "bash", "text_editor", "computer", "memory", "local_shell")
_CALLERS_TOOL_FIELDS = frozenset(("name", "toolSpec", "cachePoint", "functionDeclarations", "function_declarations"))


def has_effects(body: Json) -> bool:
    """Whether the request changes what the provider stores, or has tools that the provider runs."""
    if any(body.get(field) for field in _STATEFUL_FIELDS) or not _HOSTED_TOOL_FIELDS.isdisjoint(body):
        return True
    tools = as_objects(body.get("tools") or as_object(body.get("toolConfig")).get("tools"))
    return not all(map(_is_run_by_the_caller, tools))


def _is_run_by_the_caller(tool: Json) -> bool:
    if kind := tool.get("type"):
        return str(kind).startswith(_CALLERS_TOOL_TYPES)
    return "name" in tool or tool.keys() <= _CALLERS_TOOL_FIELDS
