"""Serves one WSGI request inside its own budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from otel_budget._adapters.servers.bodies import Body
from otel_budget._adapters.servers.request import Serving, Work, start_request

Environ = dict[str, Any]


class _WsgiBody(Body):
    """The request lasts until `close()`, in which frameworks run what is to happen after the response."""

    _work: Serving

    def close(self) -> None:
        self._all_sent()
        super().close()

    def _all_sent(self) -> None:
        self._work.request.answered = True


def serve_wsgi(
    app: Callable[..., Any], environ: Environ, start_response: Any, open_run: Callable[[], Work] | None = None
) -> Iterable[bytes]:
    path = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
    serving = start_request(path, environ.get("CONTENT_LENGTH"), environ.get("HTTP_HOST"))
    serving.open_run(open_run)
    with serving:
        body: Iterable[bytes] = app(environ, start_response)
    # Servers take a list's length, and send a file with sendfile(). Neither runs any more of the app's code.
    if type(body) in (list, tuple) or _is_file(body, environ.get("wsgi.file_wrapper")):
        serving.finish()
        return body
    return _WsgiBody(serving, body)


def _is_file(body: Any, file_wrapper: Any) -> bool:
    """uWSGI's `file_wrapper` is a function that returns the file itself."""
    return isinstance(body, file_wrapper) if isinstance(file_wrapper, type) else hasattr(body, "fileno")
