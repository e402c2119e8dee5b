"""Real SDK clients over an in-memory transport, a telemetry pipeline that discards, and a CPU stopwatch."""

import abc
import json
import statistics
import sys
import time

import httpx2
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

_SLICES = 16


class CountingExporter(SpanExporter):
    count = 0

    def export(self, spans):
        self.count += len(spans)
        return SpanExportResult.SUCCESS


class Pipeline:
    def __init__(self, **tracer_options):
        self.exporter, self.reader = CountingExporter(), InMemoryMetricReader()
        tracer_provider = TracerProvider(shutdown_on_exit=False, **tracer_options)
        tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.providers = {"tracer_provider": tracer_provider, "meter_provider": meter_provider}


class Chunks(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, chunks):
        self._chunks = chunks

    def __iter__(self):
        return iter(self._chunks)

    async def __aiter__(self):
        for chunk in self._chunks:
            yield chunk


def _answer_from_memory():
    """The default transports do so if they have an `answer`. A mock transport would skip a tracer's hook on them."""
    send, send_async = httpx2.HTTPTransport.handle_request, httpx2.AsyncHTTPTransport.handle_async_request

    def handle(transport, request):
        return transport.answer() if hasattr(transport, "answer") else send(transport, request)

    async def handle_async(transport, request):
        return transport.answer() if hasattr(transport, "answer") else await send_async(transport, request)

    httpx2.HTTPTransport.handle_request, httpx2.AsyncHTTPTransport.handle_async_request = handle, handle_async


_answer_from_memory()


def http_client(reply, is_async=False):
    """`reply` is a JSON document, or a stream's events as bytes, which arrive one at a time as they do from a model."""
    streams = isinstance(reply, list)
    chunks = reply if streams else [json.dumps(reply).encode()]
    headers = {"content-type": "text/event-stream" if streams else "application/json"}
    transport = (httpx2.AsyncHTTPTransport if is_async else httpx2.HTTPTransport)(verify=False)
    transport.answer = lambda: httpx2.Response(200, headers=headers, stream=Chunks(chunks))
    return (httpx2.AsyncClient if is_async else httpx2.Client)(transport=transport, trust_env=False)


def stub_openai():
    """Skip the SDK's building, sending and parsing, so that a tracer's code stays in the CPU's caches.

    A request still passes through `_build_request`, httpx's `send` and its transport, each of which does next to
    nothing. Its reply arrives as bytes in an httpx response, but is turned into the SDK's objects only once.
    Call this before turning a tracer on.
    """
    from openai import _base_client, omit
    from openai.resources.chat.completions import completions
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    requests, parsed = {}, {}

    def build(_client, options):
        messages = options.json_data["messages"]
        if (key := (id(messages), len(options.json_data))) not in requests:
            requests[key] = httpx2.Request("POST", "https://api.openai.com/v1/chat/completions", json=options.json_data)
        return requests[key]

    def received(response, request):
        response.request, chunks = request, response.stream._chunks
        if len(chunks) == 1:
            response._content, response.is_closed = chunks[0], True
        return response

    def send_http(http, request, **_):
        return received(http._transport.handle_request(request), request)

    async def send_http_async(http, request, **_):
        return received(await http._transport.handle_async_request(request), request)

    def process(client, *, cast_to, response, stream_cls, **_):
        if client not in parsed:
            chunks = client._client._transport.answer().stream._chunks
            kind = ChatCompletion if len(chunks) == 1 else ChatCompletionChunk
            parsed[client] = [kind.model_validate_json(c.removeprefix(b"data: ")) for c in chunks if b"[DONE]" not in c]
        if response.is_closed:
            return parsed[client][0]
        stream = stream_cls(cast_to=cast_to, response=response, client=client)
        stream._iterator = (chunk for _, chunk in zip(response.iter_bytes(), parsed[client], strict=False))
        return stream

    def send(client, cast_to, options, *, stream=False, stream_cls=None):
        response = client._client.send(client._build_request(options), stream=stream)
        return client._process_response(cast_to=cast_to, response=response, stream_cls=stream_cls)

    async def process_async(*args, **kwargs):
        return process(*args, **kwargs)

    async def send_async(client, cast_to, options, *, stream=False, stream_cls=None):
        response = await client._client.send(client._build_request(options), stream=stream)
        return await client._process_response(cast_to=cast_to, response=response, stream_cls=stream_cls)

    async def as_given_async(body, _kind):
        return as_given(body, _kind)

    def as_given(body, _kind):
        return {field: value for field, value in body.items() if value is not omit}  # as the real transform does

    _base_client.SyncAPIClient.request, _base_client.SyncAPIClient._process_response = send, process
    _base_client.AsyncAPIClient.request, _base_client.AsyncAPIClient._process_response = send_async, process_async
    _base_client.BaseClient._build_request = build
    httpx2.Client.send, httpx2.AsyncClient.send = send_http, send_http_async
    completions.maybe_transform, completions.async_maybe_transform = as_given, as_given_async


def events(documents, done=False):
    def event(document):
        name = f"event: {document['type']}\n" if "type" in document else ""
        return f"{name}data: {json.dumps(document, separators=(',', ':'))}\n\n".encode()

    return [*map(event, documents), *[b"data: [DONE]\n\n"] * done]


def chat_reply():
    """With all the fields that OpenAI sends, here and in a stream."""
    message = {"role": "assistant", "content": "The capital of France is Paris.", "refusal": None, "annotations": []}
    return {
        **_chat_head("chat.completion"),
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}],
        "usage": _chat_usage(8),
    }


def chat_stream(chunks):
    def chunk(choices, usage=None):
        return {**_chat_head("chat.completion.chunk"), "choices": choices, "usage": usage, "obfuscation": "Zq3k"}

    deltas = [{"role": "assistant", "content": ""}, *({"content": f" word{n}"} for n in range(chunks)), {}]
    choices = [
        {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None if delta else "stop"} for delta in deltas
    ]
    return events([*(chunk([choice]) for choice in choices), chunk([], _chat_usage(chunks))], done=True)


def _chat_head(kind):
    return {
        "id": "chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG",
        "object": kind,
        "created": 1798761600,
        "model": "gpt-4o-2024-08-06",
        "service_tier": "default",
        "system_fingerprint": "fp_0123456789",
    }


def _chat_usage(output):
    kinds = "reasoning", "audio", "accepted_prediction", "rejected_prediction"
    return {
        "prompt_tokens": 20,
        "completion_tokens": output,
        "total_tokens": 20 + output,
        "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
        "completion_tokens_details": {f"{kind}_tokens": 0 for kind in kinds},
    }


def cpu_microseconds(work, times):
    """`work(n)` makes n calls. Counts all threads' CPU, and no waiting."""
    began = time.process_time()
    work(times)
    return (time.process_time() - began) / times * 1e6


class Switch:
    """Turns a tracer's patches on and off in an instant, so that batches with and without it can alternate."""

    def __init__(self, packages, turn_on):
        modules = [module for name, module in list(sys.modules.items()) if name.startswith((*packages, "httpx"))]
        classes = {value for module in modules for value in vars(module).values() if type(value) is type}
        classes |= {value for module in modules for value in vars(module).values() if type(value) is abc.ABCMeta}
        before = {kind: dict(vars(kind)) for kind in classes}
        turn_on()
        self._patches = [
            (kind, name, before[kind].get(name), value)
            for kind in classes
            for name, value in vars(kind).items()
            if value is not before[kind].get(name) and callable(value)
        ]

    def set(self, on):
        for kind, name, original, patched in self._patches:
            if on or original is not None:
                setattr(kind, name, patched if on else original)
            elif name in vars(kind):
                delattr(kind, name)

    def compare(self, work, times, pairs):
        """Pairs of the CPU for one call, without the tracer and with it. Each pair is from `times` calls of each.

        The two take turns in slices, since a shared machine changes speed within a tenth of a second.
        """
        slices = min(times, _SLICES)

        def timed(on):
            self.set(on)
            work(1)
            return cpu_microseconds(work, times // slices)

        def pair():
            bare, traced = zip(*((timed(False), timed(True)) for _ in range(slices)), strict=True)
            return statistics.fmean(bare), statistics.fmean(traced)

        return [pair() for _ in range(pairs)]


def added(pairs):
    return statistics.median(traced - bare for bare, traced in pairs)


def table(header, rows):
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
