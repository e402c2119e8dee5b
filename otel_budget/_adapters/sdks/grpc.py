"""Model SDKs that speak gRPC, which no HTTP hook sees. Under a limit their paid calls are refused."""

from __future__ import annotations

import importlib
import re
from functools import lru_cache
from typing import Any

from otel_budget._calls.uncounted import refuse_uncounted
from otel_budget._util.patch import Args, patch

# By the name in `skip_sdks`: the methods that cost money, and what to use instead.
_SDKS = {
    "xai-sdk": (
        r"/xai_api\.\w+/(GetCompletion|StartDeferred|CompactContext|Sample|Embed|Generate|Extend|AddBatchRequests)",
        "The openai package is counted, with base_url='https://api.x.ai/v1'.",
    ),
    "google-generativeai": (
        r"/google\.ai\.generativelanguage\.[\w.]+/(Stream|Bidi|Batch)?(Generate|Embed|Predict|CreateCachedContent)",
        "google-genai is counted, and so is transport='rest'.",
    ),
    "google-cloud-aiplatform": (
        r"/google\.cloud\.aiplatform\.[\w.]+/\w*(GenerateContent|EmbedContent|ChatCompletions|Predict(LongRunning)?)$",
        "google-genai is counted, and so is api_transport='rest'.",
    ),
}


def install(_module_name: str) -> None:
    """Hook gRPC's own callables, which covers clients that already exist."""
    for module in map(importlib.import_module, ("grpc._channel", "grpc.aio._channel")):
        kinds = [kind for name, kind in vars(module).copy().items() if re.search("(Unary|Stream)MultiCallable$", name)]
        if not kinds:
            raise AttributeError(f"the callables in {module.__name__} are not where they used to be")
        for kind in kinds:
            for name in vars(kind).keys() & {"__call__", "with_call", "future"}:
                patch(kind, name, _call)


@lru_cache(maxsize=1024)
def _sdk_of(method: bytes) -> str | None:
    return next((name for name, (pattern, _) in _SDKS.items() if re.match(pattern, method.decode())), None)


def _call(wrapped: Any, stub: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if (name := _sdk_of(stub._method)) is not None:
        method = stub._method.decode().rpartition("/")[2]
        endpoint = getattr(args[0] if args else kwargs.get("request"), "endpoint", "")
        if "Predict" not in method or "/endpoints/" not in endpoint:  # the user's own deployment is billed by the hour
            refuse_uncounted(f"{name}'s {method} over gRPC", name, _SDKS[name][1])
    return wrapped(*args, **kwargs)
