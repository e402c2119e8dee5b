"""The proxy's own errors, in the format of the API that was called and with the status that its clients act on."""

from __future__ import annotations

import re
from typing import Any

import orjson
from aiohttp import web

from otel_budget._errors import ErrorAgent, ErrorBusy, ErrorStore

_ANTHROPIC_PATH = re.compile(r"(?<!threads)/(v1/)?messages(/batches|/count_tokens)?$")
_GOOGLE_PATH = re.compile(r":\w+$|/v1(beta|alpha)\d*/")
_OLLAMA_PATH = re.compile(r"/api/(chat|generate|embed|embeddings)$")
# By status: the error's type at Anthropic, its type at OpenAI, and its status at Google.
_KINDS = {
    402: ("billing_error", "insufficient_quota", "FAILED_PRECONDITION"),
    403: ("permission_error", "invalid_request_error", "PERMISSION_DENIED"),
    404: ("not_found_error", "invalid_request_error", "NOT_FOUND"),
    413: ("request_too_large", "invalid_request_error", "INVALID_ARGUMENT"),
}
_CLIENTS_FAULT = "invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT"
_SERVERS_FAULT = "api_error", "server_error", "UNAVAILABLE"
_READ_AS_A_STATUS = re.compile(r"4(?=29)|5(?=0[0234]|24)")
_WORD_JOINER = "\u2060"


class ProxyError(Exception):
    """An answer that the proxy gives in place of the upstream's. Clients retry it if its status is 500 or more."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        self.status, self.message, self.code = status, f"otel-budget: {message}", code

    @classmethod
    def for_stop(cls, stop: ErrorAgent) -> ProxyError:
        """Return the reply for a limit's error. One that is worth a retry gets 503, since Codex takes 429 as final."""
        return cls(503 if isinstance(stop, ErrorBusy | ErrorStore) else 402, str(stop), stop.reason)

    def response(self, request: web.BaseRequest) -> web.Response:
        is_final = self.status < 500
        headers = {"x-should-retry": "false"} if is_final else {}
        if self.code is not None:
            headers["x-otel-budget-stopped-by"] = self.code
        status = 400 if self.status == 402 and _is_codex(request) else self.status  # it tries a 402 six times
        body = orjson.dumps(self._document(request))
        return web.Response(status=status, body=body, headers=headers, content_type="application/json")

    def last_event(self, request: web.BaseRequest, content_type: str) -> bytes | None:
        """What ends a stream that has already begun, or None if its format has no way to say so."""
        document = self._document(request)
        is_google_sdk = "google-genai-sdk" in request.headers.get("x-goog-api-client", "")  # it looks for bare JSON
        if is_google_sdk or _OLLAMA_PATH.search(request.path):
            return orjson.dumps(document) + b"\n"
        if content_type != "text/event-stream" or request.path.endswith("/v2/chat"):  # Cohere skips unknown events
            return None
        if "/responses" in request.path and _is_codex(request):
            # This is the one code for which Codex both stops and shows the message.
            error = {"code": "invalid_prompt" if self.status < 500 else "server_error", "message": self.message}
            document = {"type": "response.failed", "response": {"status": "failed", "error": error}}
        elif "/responses" in request.path:
            document |= {"type": "error", "code": self.code, "message": self.message, "param": None}
            document["sequence_number"] = 0
        name = b"event: %s\n" % document["type"].encode() if "type" in document else b""
        return b"%sdata: %s\n\n" % (name, orjson.dumps(document))

    def _document(self, request: web.BaseRequest) -> dict[str, Any]:
        anthropic, openai, google = _KINDS.get(self.status, _CLIENTS_FAULT if self.status < 500 else _SERVERS_FAULT)
        path, message = request.path, self.message
        if self.status < 500 and "opencode" in request.headers.get("user-agent", ""):
            message = _READ_AS_A_STATUS.sub(rf"\g<0>{_WORD_JOINER}", message)  # it retries any error that says "500"
        if "anthropic-version" in request.headers or _ANTHROPIC_PATH.search(path):
            return {"type": "error", "error": {"type": anthropic, "message": message}}
        if _GOOGLE_PATH.search(path) and "/openai/" not in path.partition("/v1")[2]:
            return {"error": {"code": self.status, "message": message, "status": google}}
        if _OLLAMA_PATH.search(path):
            return {"error": message}
        return {"error": {"message": message, "type": openai, "param": None, "code": self.code}}


def _is_codex(request: web.BaseRequest) -> bool:
    return "codex" in (request.headers.get("originator", "") + request.headers.get("user-agent", "")).lower()
