"""Where the openai, together and mistralai packages open live sessions, which no limit counts."""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType

import wrapt

from otel_budget._adapters.sdks.websockets import warn_when_opened

_MODULES = {  # each is imported on first use
    "openai.resources.realtime.realtime": "OpenAI Realtime",
    "openai.resources.realtime.translations.translations": "OpenAI Realtime",
    "openai.resources.realtime.calls": "OpenAI Realtime",
    "openai.resources.realtime.client_secrets": "OpenAI Realtime",
    "openai.resources.beta.realtime.realtime": "OpenAI Realtime",
    "openai.resources.live.live": "OpenAI Live",
    "openai.resources.live.sessions": "OpenAI Live",
    "openai.resources.live.forks": "OpenAI Live",
    "openai.resources.live.sideband": "OpenAI Live",
    "openai.resources.responses.responses": "OpenAI's responses.connect()",
    "openai.resources.beta.responses.responses": "OpenAI's responses.connect()",
    "together.lib.realtime._connection": "Together Realtime",
    "mistralai.extra.realtime.speech": "Mistral Realtime",
    "mistralai.extra.realtime.transcription": "Mistral Realtime",
}
_STARTERS = {  # where a session starts other than by `connect`: over WebRTC or SIP, or in a browser
    "openai.resources.realtime.calls": ("create", "accept"),
    "openai.resources.realtime.client_secrets": ("create",),
    "openai.resources.live.live": ("connect", "create"),
    "openai.resources.live.sessions": ("accept", "fork"),
}
_awaited: set[str] = set()


def warn_of_sessions(sdk: str) -> None:
    for name in _MODULES:
        if (module := sys.modules.get(name)) is not None and name.startswith(sdk):
            _warn_on_connect(name, module)
        elif name.startswith(sdk) and name not in _awaited:
            _awaited.add(name)
            wrapt.register_post_import_hook(partial(_warn_on_connect, name), name)


def _warn_on_connect(name: str, module: ModuleType) -> None:
    for kind in list(vars(module).values()):
        if type(kind) is type and kind.__module__ == name:
            for method in _STARTERS.get(name, ("connect",)):
                if method in vars(kind):
                    warn_when_opened(kind, method, _MODULES[name])
