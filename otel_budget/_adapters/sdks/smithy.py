"""AWS's new SDK for Bedrock is counted on its default client, aiohttp. Its awscrt client sends from native code."""

from __future__ import annotations

import re
import sys
from typing import Any

from otel_budget._calls.uncounted import refuse_uncounted
from otel_budget._util.patch import Args, patch

_PAID_PATH = re.compile(r"/model/.+/(converse|invoke)[\w-]*$|/async-invoke$")


def install(module_name: str) -> None:
    patch(sys.modules[module_name].AWSCRTHTTPClient, "send", _send)


def _send(wrapped: Any, _client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    request = args[0] if args else kwargs["request"]
    if request.method == "POST" and _PAID_PATH.search(request.destination.path or ""):
        advice = "The SDK's aiohttp client is counted, and so is boto3."
        refuse_uncounted("a Bedrock call through awscrt", "aws-sdk-bedrock-runtime", advice)
    return wrapped(*args, **kwargs)
