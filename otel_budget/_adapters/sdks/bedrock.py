"""The hook for Bedrock through botocore and aiobotocore. Calls to other AWS services cost one set lookup."""

from __future__ import annotations

import asyncio
import copy
import importlib
import inspect
import io
import json
import sys
from typing import Any

from otel_budget._calls.call import ACTIVE, Call
from otel_budget._calls.scope import watching
from otel_budget._calls.streams.items import ItemTap
from otel_budget._calls.streams.reader import read_document
from otel_budget._formats import invoke_model
from otel_budget._formats.api import Api
from otel_budget._formats.converse import CONVERSE
from otel_budget._formats.endpoint import endpoint_at
from otel_budget._formats.fields import Json, as_object, parse_json
from otel_budget._formats.jobs import JOB
from otel_budget._prices import catalog
from otel_budget._util.faults import guard, report_fault
from otel_budget._util.patch import Args, for_both, patch
from otel_budget._util.sync import drive, driven

_STREAMS = {"ConverseStream": "stream", "InvokeModelWithResponseStream": "body"}  # and where the reply has it
_MODEL_CALLS = {"Converse", "InvokeModel", *_STREAMS}
_JOBS = {  # these run models, and report no usage
    *("StartAsyncInvoke", "InvokeModelWithBidirectionalStream", "CreateModelInvocationJob"),
    *("CreateModelCustomizationJob", "CreateEvaluationJob", "InvokeAgent", "InvokeInlineAgent", "InvokeFlow"),
    *("StartFlowExecution", "RetrieveAndGenerate", "RetrieveAndGenerateStream", "AgenticRetrieveStream"),
    *("Rerank", "GenerateQuery", "OptimizePrompt"),
}
_OPERATIONS = frozenset(_MODEL_CALLS | _JOBS)


def install(module_name: str) -> None:
    package = module_name.partition(".")[0]
    is_async = package == "aiobotocore"
    client, endpoint = (importlib.import_module(f"{package}.{name}") for name in ("client", "endpoint"))
    patch(client.AioBaseClient if is_async else client.BaseClient, "_make_api_call", _API_CALL[is_async])
    patch(endpoint.AioEndpoint if is_async else endpoint.Endpoint, "_needs_retry", _RETRY[is_async])
    if not is_async:  # aiobotocore's clients inherit it
        patch(client.BaseClient, "__init__", _load_prices)


def _load_prices(wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> None:
    """That is slow, so it is better done with the client than in its first call."""
    wrapped(*args, **kwargs)
    with guard("loading prices"):
        if watching() and _is_bedrock(client):
            catalog.snapshot()


def _is_bedrock(client: Any) -> bool:
    return bool(client.meta.service_model.service_name.startswith("bedrock"))


class _Exchange(Call):
    def __init__(self, client: Any, operation: str, params: Json, is_async: bool) -> None:
        self.client, self.operation, self.params = client, operation, params
        self.sent_edits: Json = {}
        self.payload: Json | None = None  # InvokeModel's body
        api: Api
        model = str(params.get("modelId"))
        if operation in _JOBS:
            api, body, model = JOB, {}, f"bedrock:{operation}"
        elif operation.startswith("Converse"):
            api, body = CONVERSE, {name: value for name, value in params.items() if name != "modelId"}
        else:
            self.payload = _payload(params.get("body"))
            api = invoke_model.reader_for(model, self.payload)
            body = self.payload | {"serviceTier": params.get("serviceTier")}
        body |= {"model": model, "stream": operation in _STREAMS}
        super().__init__(api, endpoint_at(client.meta.endpoint_url, "aws.bedrock"), body, is_async)

    def edited(self, edits: Json) -> Json:
        self.sent_edits = edits
        if not edits:
            return self.params
        changes, params = dict(edits), dict(self.params)
        if "model" in changes:
            params["modelId"] = changes.pop("model")
        return params | (changes if self.payload is None else {"body": json.dumps(self.payload | changes).encode()})

    async def observe(self, result: Json) -> None:
        self.answered = True
        content = b""
        try:
            if self.operation == "InvokeModel":
                content = await _read_ahead(result["body"], self.is_async)
        finally:  # even if the body is lost, the headers have its counts
            self._read(result, content)

    def _read(self, result: Json, content: bytes) -> None:
        with guard("reading a reply"):
            if self.operation in _STREAMS:
                _tap_events(self, result[_STREAMS[self.operation]])
            elif self.operation == "InvokeModel":
                read_document(self, content)
            else:
                self.read(result)
            metadata = result.get("ResponseMetadata", {})
            self.reply.id = self.reply.id or metadata.get("RequestId")
            if self.payload is not None:
                invoke_model.read_headers(metadata.get("HTTPHeaders", {}), self.reply)


class _ChunkTap(ItemTap):
    def event_in(self, item: Json) -> Any:
        return item.get("chunk", {}).get("bytes")

    def item_for(self, event: Json, like: Json) -> Json:
        return {"chunk": {"bytes": json.dumps(event).encode()}}


def _payload(body: Any) -> Json:
    if hasattr(body, "read"):  # botocore asks that a file be seekable
        file, position = body, body.tell()
        body = file.read()
        file.seek(position)
    content = body.encode(errors="replace") if isinstance(body, str) else body
    return as_object(parse_json(bytes(content))) if isinstance(content, bytes | bytearray) else {}


async def _read_ahead(body: Any, is_async: bool) -> bytes:
    """Read a body and put it back, so that the call settles now and the caller still reads the SDK's object."""
    content: bytes = await body.read() if is_async else body.read()
    raw = getattr(body, "__wrapped__", None) or body._raw_stream
    setattr(body, "_self_amount_read" if hasattr(body, "_self_amount_read") else "_amount_read", 0)
    if not is_async:
        response = sys.modules["urllib3"].HTTPResponse
        length = {"content-length": str(len(content))}
        body._raw_stream = response(io.BytesIO(content), length, 200, preload_content=False)
        body.set_socket_timeout = lambda timeout: None
    elif hasattr(body, "_buffer"):  # over httpx
        body._buffer = content
    else:
        raw.content = asyncio.StreamReader()
        raw.content.feed_data(content)
        raw.content.feed_eof()
    return content


def _tap_events(call: _Exchange, stream: Any) -> None:
    """A twin reads and parses, once. It does not refer to the caller's stream, which is freed when dropped."""
    twin = copy.copy(stream)
    twin._event_generator = twin._create_raw_event_generator()
    tap = (ItemTap if call.payload is None else _ChunkTap)(call, stream)

    def close() -> None:
        tap.end()
        twin.close()

    stream._event_generator = tap.relay_async(twin) if call.is_async else tap.relay(twin)
    stream._parse_event = _parsed_async if inspect.iscoroutinefunction(twin._parse_event) else _parsed
    stream.close = close


def _parsed(event: Json) -> Json:
    return event


async def _parsed_async(event: Json) -> Json:
    return event


def _open(client: Any, operation: str, params: Json, is_async: bool) -> _Exchange | None:
    try:
        return _Exchange(client, operation, params, is_async) if watching() and _is_bedrock(client) else None
    except Exception as fault:
        report_fault("reading a request", fault)
        return None


def _api_call(is_async: bool, wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    operation = args[0] if args else kwargs.get("operation_name")
    if operation not in _OPERATIONS:
        return wrapped(*args, **kwargs)
    call = _open(client, operation, args[1] if len(args) > 1 else kwargs["api_params"], is_async)
    if call is None:
        return wrapped(*args, **kwargs)

    async def send(edits: Json) -> Any:
        result = wrapped(operation, call.edited(edits))
        result = await result if is_async else result
        await call.observe(result)
        return result

    return drive(call.run(driven(send, is_async)), is_async)


def _needs_retry(is_async: bool, wrapped: Any, endpoint: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    call = ACTIVE.get()
    if not isinstance(call, _Exchange) or call.client._endpoint is not endpoint:
        return wrapped(*args, **kwargs)

    async def steps() -> Any:
        """botocore tries again after a read timeout, by default, while the model goes on and is billed."""
        again = wrapped(*args, **kwargs)
        again = await again if is_async else again
        if again:
            given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
            if await call.before_retry(given.get("caught_exception")):
                _edit_again(call, given["request_dict"], given["operation_model"])
            call.sending()
        return again

    return drive(steps(), is_async)


def _edit_again(call: _Exchange, request: Json, operation: Any) -> None:
    if (edits := call.edits.current()) != call.sent_edits:
        fresh = call.client._serializer.serialize_to_request(call.edited(edits), operation)
        url = request["url"].replace(request["url_path"], fresh["url_path"])
        request.update(body=fresh["body"], url_path=fresh["url_path"], url=url)


_API_CALL = for_both(_api_call)
_RETRY = for_both(_needs_retry)
