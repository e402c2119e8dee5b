"""Where a host stops an answer when the request states no maximum, if that may be below the model's own.

Hosts change these, so no hold rests on one. An answer that stops at one is not reported as cut by us, so a figure
belongs here only if the host documents it: Together's and NVIDIA's are low too, but differ by model.
"""

from __future__ import annotations

from otel_budget._formats.api import Request
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import as_object


def default_maximum(endpoint: Endpoint, request: Request) -> int | None:
    """Return the host's own maximum output for a request that states none, or None if it is not known."""
    if request.max_output is not None:
        return None
    if endpoint.provider == "aws.bedrock" and "anthropic.claude" in request.model:
        return 4_096
    if "messages" not in request.body:  # the hosts' Responses APIs have other defaults
        return None
    if endpoint.provider == "deepseek":
        return _on_deepseek(request)
    if endpoint.provider == "fireworks":
        return 2_048
    return 256 if request.model.startswith("@cf/meta/llama") else None  # on Cloudflare's Workers AI


def _on_deepseek(request: Request) -> int:
    thinking, effort = as_object(request.body.get("thinking")).get("type"), request.body.get("reasoning_effort")
    if thinking == "disabled" or effort == "none" or (request.model == "deepseek-chat" and thinking is None):
        return 8_192
    return 131_072 if effort in ("max", "ultra") else 65_536
