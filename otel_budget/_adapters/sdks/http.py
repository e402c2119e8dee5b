"""Reads a call's reply from an httpx response, whichever SDK and httpx version it comes from."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from otel_budget._calls.call import Call
from otel_budget._calls.streams import frames
from otel_budget._calls.streams.reader import DocumentTap, Tap, read_document
from otel_budget._calls.streams.sse import EventTap
from otel_budget._errors import ErrorAgent
from otel_budget._util.faults import guard
from otel_budget._util.money import to_nanos

TapKind = Callable[[Call, Any], Tap]


def observe(call: Call, response: Any, stream_tap: TapKind = EventTap) -> None:
    """Never raises. The response must have a success status."""
    with guard("reading a reply"):
        call.answered = True
        if call.asked.stream:
            framed = response.headers.get("content-type", "").startswith(frames.CONTENT_TYPE)
            tap_response((frames.FrameTap if framed else stream_tap)(call, response), response)
        elif not response.is_closed:
            tap_response(DocumentTap(call, response), response)
        else:
            read_document(call, response.content)
            if not call.admission.sizing.endpoint.known:
                _read_gateway_cost(call, response)


def observe_fetch(fetch: Call, response: Any) -> ErrorAgent | None:
    """For a request that only shows earlier work. Returns the error to raise in place of a reply that we cut short."""
    observe(fetch, response)
    if fetch.streaming:  # its tap ends it, and raises
        return None
    fetch.finish()
    if fetch.stop is not None:
        fetch.stop.response = fetch.document
    return fetch.stop


def _read_gateway_cost(call: Call, response: Any) -> None:
    for name, value in response.headers.raw:
        if name.lower() == b"x-litellm-response-cost":
            with suppress(ValueError):
                if 0 < float(value) < 1e6:  # it reports 0 for models that it has no price for
                    call.reply.cost = to_nanos(float(value))


def tap_response(tap: Tap, response: Any) -> None:
    """Overrides methods on the instance. They refer to it weakly, so that a dropped response is freed at once."""
    reference = weakref.ref(response)
    fields = vars(response)
    names = ("aiter_bytes", "aiter_raw", "aclose") if tap.call.is_async else ("iter_bytes", "iter_raw", "close")
    earlier = {name: fields[name] for name in names if name in fields}

    def original(name: str) -> Any:
        target = reference()
        if target is None:  # the cycle collector has it, and a generator is closing it
            return getattr(stream, name)
        return earlier.get(name) or partial(getattr(type(target), name), target)

    def read(name: str, chunk_size: int | None = None) -> Any:
        encoded = "content-encoding" in original_headers
        if tap.relaying or (name == names[1] and encoded):  # iter_bytes calls iter_raw, whose bytes may be compressed
            return original(name)(chunk_size)
        response: Any = reference()
        # With nothing to decode, our layer takes the place of httpx's, and a chunk costs little more than before.
        chunks = original(name if encoded or earlier or response.is_closed else names[1])(chunk_size)
        if chunk_size is not None:  # skimmed chunks keep their size, but others may have been joined
            tap.feed = partial(_at_most, chunk_size, tap.feed)  # type: ignore[method-assign]
        return tap.relay_async(chunks) if tap.call.is_async else tap.relay(chunks)

    def close() -> Any:
        closing = original(names[2])
        tap.closed()
        return closing()

    def restore() -> None:
        if (target := reference()) is not None:
            present = vars(target)
            for name, method in ours.items():
                if present.get(name) is method:
                    del present[name]
                    if name in earlier:
                        present[name] = earlier[name]

    original_headers = response.headers
    stream = getattr(response.stream, "_stream", response.stream)  # httpx's outer one refers to the response
    ours = {names[0]: partial(read, names[0]), names[1]: partial(read, names[1]), names[2]: close}
    fields.update(ours)
    tap.on_end = restore


def _at_most(size: int, feed: Callable[[bytes], Iterable[bytes]], item: bytes) -> Iterator[bytes]:
    for piece in feed(item):
        for start in range(0, len(piece), size):
            yield piece[start : start + size]
