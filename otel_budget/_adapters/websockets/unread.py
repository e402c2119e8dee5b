"""WebSocket libraries whose messages we do not read. Under a limit they cannot connect to a live model API."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from otel_budget._adapters.websockets.recognition import refuse_live_api
from otel_budget._util.patch import Args, patch

# By module: the library's name, and the classes whose `connect` takes the URL.
_CLIENTS = {
    "websocket._core": ("websocket-client", ("WebSocket",)),
    "httpx2.websockets._api": ("httpx2", ("WebSocketClient", "AsyncWebSocketClient")),
}


def install(module_name: str) -> None:
    library, classes = _CLIENTS[module_name]
    for name in classes:
        patch(getattr(sys.modules[module_name], name), "connect", partial(_connect, library))


def _connect(library: str, wrapped: Any, _client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    refuse_live_api(str(args[0] if args else kwargs.get("url")), library)
    return wrapped(*args, **kwargs)
