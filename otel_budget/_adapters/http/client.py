"""What each HTTP library's hook provides, so that everything else about a request is written once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from otel_budget._adapters.http.bodies import Form, Replay, peek_file
from otel_budget._adapters.http.sdk_call import SdkHint
from otel_budget._calls.streams.reader import StreamReader


class Edited(NamedTuple):
    """A request with our edits."""

    target: str  # the path and the query
    content: bytes
    headers: dict[str, str]  # to replace, with names in lower case


class HttpRequest:
    """One request that an HTTP library is about to send, and the way to that library's response.

    For a sync library the coroutines never suspend.
    """

    is_async = False
    method: str
    origin: str  # the scheme, host and port
    target: str  # the path and the query
    native: Any = None  # the library's own object for the request, if it has one
    sent: Any = None  # the same, as `send` last gave it to the library
    hint: SdkHint | None = None  # from a sender that knows its server to be a model host, as the proxy does
    can_be_rewritten = True  # False once the body has turned out to be a file or a one-shot stream
    is_lower_layer = False  # a hook of the same library has already seen the request, if there is a call in flight
    earlier_error: BaseException | None = None  # why the library is sending it again
    wants_stream = False  # the response's body must not be read before `watch` has had it
    needs_delivery = False  # something is left for `deliver` to do
    body_error: Exception | None = None  # why `read` got no body

    def header(self, name: str) -> str:
        """Return a request header's value, or an empty string. `name` is in lower case."""
        return self.headers().get(name, "")

    def headers(self) -> Mapping[str, str]:
        """Return the request's headers, with names in lower case."""
        raise NotImplementedError

    def buffered_content(self) -> bytes | None:
        """The body, if it can be had without reading anything."""
        raise NotImplementedError

    def buffered_form(self) -> Form | None:
        """Return a multipart body that the library has not yet turned into bytes, if there is one."""
        return None

    async def read_body(self) -> bytes | Form | None:
        """A body that `buffered_content` does not give. It can still be sent afterwards."""
        return None

    async def read_file_or_iterator(self, body: Any, use_replay: Callable[[Replay], None]) -> bytes | None:
        """Read a body that cannot be edited. If reading uses it up, `use_replay` gets the one to send in its place."""
        if body is None:
            return None
        self.can_be_rewritten = False
        if (content := peek_file(body)) is not None:
            return content
        replay = Replay(body)
        use_replay(replay)
        return await replay.read()

    async def send(self, edited: Edited | None) -> Any:
        """Let the library send the request, and return its response."""
        raise NotImplementedError

    def status(self, response: Any) -> int:
        status: int = response.status
        return status

    def response_headers(self, response: Any) -> Mapping[str, str]:
        """Return the response's headers, in a mapping that ignores case."""
        headers: Mapping[str, str] = response.headers
        return headers

    def content_if_read(self, response: Any) -> bytes | None:
        """The response's body, decompressed, if the library has already read it."""
        return None

    async def read(self, response: Any) -> tuple[Any, bytes]:
        """Read the body. Returns a response that the caller can still read, and the body, decompressed.

        If the body breaks off, this sets `body_error`, which the caller meets when it reads the response.
        """
        raise NotImplementedError

    async def watch(self, response: Any, reader: StreamReader) -> Any:
        """Return a response whose body goes through the reader as the caller reads it."""
        raise NotImplementedError

    async def deliver(self, response: Any) -> Any:
        """Do what the caller had asked the library to do last, such as to read the body or raise for the status."""
        return response
