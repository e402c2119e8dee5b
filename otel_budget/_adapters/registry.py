"""Hooks each provider SDK when it is imported, so that we import none ourselves."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from functools import partial

import wrapt

from otel_budget._calls.state import state
from otel_budget._errors import ErrorAgent
from otel_budget._prices import catalog
from otel_budget._util.faults import log


@dataclass(frozen=True)
class Sdk:
    name: str  # as in `skip_sdks`
    module: str  # whose import triggers the hook
    hook: str  # the module here whose `install(module)` does it


SDKS = (
    Sdk("openai", "openai", "stainless"),
    Sdk("anthropic", "anthropic", "stainless"),
    Sdk("groq", "groq", "stainless"),
    Sdk("cerebras", "cerebras.cloud.sdk", "stainless"),
    Sdk("together", "together", "stainless"),
    Sdk("google-genai", "google.genai", "google"),
    Sdk("google-genai", "google.genai._gaos.basesdk", "google_interactions"),  # loaded late, and slowly
    Sdk("google-genai", "google.genai._interactions._base_client", "google_interactions"),
    Sdk("botocore", "botocore.client", "bedrock"),
    Sdk("aiobotocore", "aiobotocore.client", "bedrock"),
    Sdk("mistralai", "mistralai.client.basesdk", "mistral"),
    Sdk("mistralai", "mistralai.azure.client.basesdk", "mistral"),
    Sdk("mistralai", "mistralai.gcp.client.basesdk", "mistral"),
    Sdk("mistralai", "mistralai.basesdk", "mistral"),
    Sdk("cohere", "cohere", "cohere"),
    Sdk("ollama", "ollama", "ollama"),
    Sdk("litellm", "litellm", "litellm"),
)

outcomes: dict[str, str | None] = {}  # for each SDK seen: None if it is hooked, or else why not
_wanted = False
_awaited: set[Sdk] = set()
_tried: set[Sdk] = set()


def hook_sdks() -> None:
    global _wanted
    _wanted = True
    for sdk in SDKS:
        if sys.modules.get(sdk.module) is not None:
            _hook(sdk)
        elif sdk not in _awaited:
            _awaited.add(sdk)
            wrapt.register_post_import_hook(partial(_on_import, sdk), sdk.module)


def stop_hooking() -> None:
    global _wanted
    _wanted = False
    outcomes.clear()
    _tried.clear()


def require_hooks() -> None:
    """Under a limit, an SDK that we cannot see into is an error: its calls would pass uncounted."""
    for name, trouble in outcomes.items():
        if trouble is not None and name not in state.settings.skip_sdks:
            raise ErrorAgent(
                f"The limits cannot bind: {name} could not be hooked ({trouble})."
                f" Upgrade otel-budget, pin {name}, or accept that with instrument(skip_sdks=[{name!r}])."
            )


def _on_import(sdk: Sdk, _module: object) -> None:
    _awaited.discard(sdk)
    if _wanted:
        _hook(sdk)
        if state.has_limits():
            require_hooks()


def _hook(sdk: Sdk) -> None:
    if (sdk.name in state.settings.skip_sdks and not state.guards) or sdk in _tried:
        return
    _tried.add(sdk)
    try:
        importlib.import_module(sdk.module)  # waits, should another thread be half-way through importing it
        importlib.import_module(f"{__package__}.sdks.{sdk.hook}").install(sdk.module)
    except Exception as error:
        outcomes[sdk.name] = f"{type(error).__name__}: {error}"
        log.error("Calls through %s are not traced or limited: it could not be hooked (%s).", sdk.name, error)
    else:
        outcomes.setdefault(sdk.name, None)
        if sdk.hook != "bedrock":  # most apps that import botocore call no model, so that hook waits for a client
            catalog.snapshot()  # slow, so better now than in the first call, which may be on an event loop
