"""Makes a call of a request that litellm is about to post, in whichever provider's format it is."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from otel_budget._adapters.sdks.exchange import vendor_endpoint
from otel_budget._budgets.budget import Activity, Hold
from otel_budget._calls import profiles
from otel_budget._calls.call import Call
from otel_budget._calls.deferred.jobs import Deferred, inner_id
from otel_budget._formats import invoke_model
from otel_budget._formats.api import Api
from otel_budget._formats.converse import CONVERSE
from otel_budget._formats.fields import Json, as_object, parse_json
from otel_budget._formats.gemini import GEMINI, GEMINI_EMBEDDINGS
from otel_budget._formats.messages import MESSAGES
from otel_budget._formats.responses import RESPONSES
from otel_budget._formats.routes import route
from otel_budget._formats.unknown import UNKNOWN_CHAT, UNKNOWN_EMBEDDINGS, Unknown
from otel_budget._formats.unpriced import Unpriced
from otel_budget._util.recent import Recent

_PAID_WORK = re.compile(
    r"a?(?:(?P<chat>(?:text_)?completion|responses|anthropic_messages|generate_content(?:_stream)?|create_interaction)"
    r"|(?P<embedding>embedding)"
    r"|(?P<other>image_(?:generation|edit)|transcription|speech|rerank|ocr|search|extraction|create_video"
    r"|video_(?:generation|remix|edit|extension)))"
)
_PROVIDERS = {  # where litellm's name is not the conventions'
    "aiohttp_openai": "openai",
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "cohere_chat": "cohere",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "ollama_chat": "ollama",
    "together_ai": "together",
    "vertex_ai": "gcp.vertex_ai",
    "vertex_ai_beta": "gcp.vertex_ai",
    "xai": "x_ai",
}
_MODEL_IN_URL = re.compile(
    r"/model/(?P<aws>.+)/(?P<aws_method>converse|invoke)(?P<aws_stream>-stream|-with-response-stream)?$"
    r"|/models/(?P<google>[^/]+):(?P<google_method>\w+)$"
)
_GOOGLE: dict[str, Api] = {
    **dict.fromkeys(("generateContent", "streamGenerateContent"), GEMINI),
    **dict.fromkeys(("embedContent", "batchEmbedContents"), GEMINI_EMBEDDINGS),
}
_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=([^,]+), SignedHeaders=([^,]+),")

_signers: Recent[str, Any] = Recent(100)  # botocore's, by key id, day, region and service


@dataclass(frozen=True, slots=True)
class Work:
    """What litellm says that a request is for."""

    provider: str = "openai"
    model: str = ""
    fallback: Api | None = None  # for a path that we do not know; None if the work is free


def work_for(call_type: str, provider: str | None, model: str | None) -> Work:
    provider, kind = provider or "openai", _PAID_WORK.fullmatch(call_type)
    fallback: Api | None = None
    if kind is not None:
        other = kind["other"] and Unpriced(f"{provider}:{kind['other']}", turns=0)
        fallback = other or (UNKNOWN_CHAT if kind["chat"] else UNKNOWN_EMBEDDINGS)
    return Work(_PROVIDERS.get(provider, provider), (model or "").removeprefix(f"{provider}/"), fallback)


def remember_signer(signer: Any, request: Any) -> None:
    """AWS's signature covers the body, so an edited request needs a new one."""
    if found := _SIGNATURE.match(request.headers.get("Authorization") or ""):
        _signers.put(found[1], signer)


class Post(Call):
    """`given` holds the arguments of `HTTPHandler.post`. It is not kept: it would keep a dropped stream alive."""

    reply_headers: Any = None
    _model_in_url: str | None = None

    def __init__(self, api: Api | None, work: Work, given: Json, sent: Json, is_async: bool) -> None:
        self._url, self._body = str(given["url"]), sent
        self._headers = {name.lower(): value for name, value in (given.get("headers") or {}).items()}
        self._signature = _SIGNATURE.match(str(self._headers.get("authorization")))
        self._signer: Any = self._signature and _signers.get(self._signature[1])
        is_form = bool(given.get("files")) or isinstance(given.get("data"), dict)
        editable = bool(self._body) and not is_form and (self._signature is None or self._signer is not None)
        base, body = self._url.partition("?")[0], {"model": work.model, **self._body}
        if api is None and (found := _MODEL_IN_URL.search(base)):
            self._model_in_url, base = found["aws"] or found["google"], base[: found.start()]
            model = unquote(self._model_in_url)
            api = _reader_by_method(found, model, self._body, work)
            body |= {"model": model, "stream": bool(found["aws_stream"]) or "stream" in (found["google_method"] or "")}
        api = api or work.fallback or UNKNOWN_CHAT
        super().__init__(api, vendor_endpoint(base, work.provider), body, is_async, editable=editable)

    def edited(self, given: Json, edits: Json) -> Json:
        if not edits:
            return given
        url, changes = self._url, dict(edits)
        if self._model_in_url is not None and "model" in changes:
            url = url.replace(f"/{self._model_in_url}", "/" + quote(changes.pop("model"), safe="@"))
        content = json.dumps(self._body | changes).encode()
        headers = {"content-type": "application/json", **self._headers}
        headers.pop("content-length", None)
        if self._signature is not None:
            signed = {name: headers[name] for name in self._signature[2].split(";") if name in headers}
            request = sys.modules["botocore.awsrequest"].AWSRequest("POST", url, signed, content)
            self._signer.add_auth(request)
            headers |= {name.lower(): value for name, value in request.headers.items()}
        unsent = {name: value for name, value in given.items() if name not in ("json", "content")}
        return unsent | {"url": url, "headers": headers, "data": content}

    def read(self, document: Any) -> None:
        super().read(document)
        if self._url.endswith("/invoke"):  # many of Bedrock's models report their usage nowhere else
            invoke_model.read_headers(self.reply_headers, self.reply)

    def follow(self, activity: Activity) -> None:
        super().follow(activity)
        if isinstance(self.api, Unknown):  # every byte of its stream may be the answer's
            self.seen = lambda: activity.position // 4

    def _settle(self, hold: Hold, billed: bool, tools: tuple[str, ...]) -> None:
        super()._settle(hold, billed, tools)
        if self.reply.id and (tokens := profiles.reply_tokens.get(self.reply.id)) is not None:
            profiles.reply_tokens.put(inner_id(self.reply.id), tokens)  # litellm unwraps a `previous_response_id`


class _Background(Post, Deferred):
    def finish(self, error: BaseException | None = None) -> None:
        self._body, self._headers = {}, {}  # the work may run for a day
        super().finish(error)


def open_post(work: Work, given: Json, is_async: bool) -> Post | None:
    """None for a request that no model sees, such as a logging callback's."""
    url = str(given["url"])
    api = route("post", url)
    if api is None and work.fallback is None and not _is_model_url(url):
        return None
    body = _body_in(given)
    return (_Background if api is RESPONSES and body.get("background") else Post)(api, work, given, body, is_async)


def _body_in(given: Json) -> Json:
    sent = next((given[name] for name in ("content", "data", "json") if given.get(name) is not None), None)
    sent = sent.encode(errors="surrogatepass") if isinstance(sent, str) else sent
    return as_object(parse_json(sent) if isinstance(sent, bytes) else sent)


def _is_model_url(url: str) -> bool:
    found = _MODEL_IN_URL.search(url.partition("?")[0])
    return found is not None and (bool(found["aws"]) or found["google_method"] in _GOOGLE)


def _reader_by_method(found: re.Match[str], model: str, body: Json, work: Work) -> Api | None:
    if found["aws"]:
        return CONVERSE if found["aws_method"] == "converse" else invoke_model.reader_for(model, body)
    if "anthropic_version" in body:
        return MESSAGES
    if found["google_method"] == "predict" and work.fallback is UNKNOWN_EMBEDDINGS:
        return GEMINI_EMBEDDINGS
    return _GOOGLE.get(found["google_method"])
