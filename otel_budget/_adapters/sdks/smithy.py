"""AWS's new SDK for Bedrock, which can send from native code. Under a limit its paid calls are refused."""

from __future__ import annotations

import sys
from typing import Any

from otel_budget._calls.uncounted import refuse_uncounted
from otel_budget._util.patch import Args, patch

_PAID = "converse", "invoke_model", "start_async_invoke"  # how the methods' names begin


def install(module_name: str) -> None:
    module = sys.modules[module_name]
    client = getattr(module, "AsyncBedrockRuntimeClient", None) or module.BedrockRuntimeClient  # its earlier name
    for name in [name for name in vars(client) if name.startswith(_PAID)]:
        patch(client, name, _call)


def _call(wrapped: Any, _client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    name = "aws-sdk-bedrock-runtime"
    refuse_uncounted(f"{name}'s {wrapped.__name__}", name, "boto3 and aiobotocore are counted.")
    return wrapped(*args, **kwargs)
