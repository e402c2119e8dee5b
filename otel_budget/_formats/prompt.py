"""Takes stock of what a request sends: its text, and allowances for what is not text."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import orjson

from otel_budget._formats.density import estimate_tokens, utf8_size
from otel_budget._formats.fields import Json, as_object

IMAGE_TOKENS = 3_500
AUDIO_TOKENS = 2_000
VIDEO_TOKENS = 20_000
REMOTE_FILE_TOKENS = 20_000
STORED_CONTEXT_TOKENS = 5_000
WEB_TOOL_TOKENS = 30_000
BUILT_IN_TOOL_TOKENS = 5_000
SEARCHES = 3

_PAGE_TOKENS = 3_000
_BYTES_IN_A_PAGE = 10_000
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
_LOWEST_BYTE_RATE = 4_000
_AUDIO_BYTES_IN_A_TOKEN = _LOWEST_BYTE_RATE // 32  # at 32 tokens a second
# By model name: its tokens for one of OpenAI's, whether digits go singly, and the tokens put around a conversation.
_FAMILIES = {
    r"gpt(?!-oss)|^o\d|embed": (1.0, False, 0),
    r"claude-(3|\w+-4(?![-.][7-9]))": (1.15, False, 0),
    r"claude": (1.4, False, 0),
    r"grok": (1.15, True, 700),
    r"": (1.15, True, 100),
}
_LOW_DETAIL = 0.125  # of a picture
_MESSAGE_TOKENS = 8
# The parts that agents' conversations are mostly made of, spared the search for a special case.
_PLAIN_PARTS = frozenset(
    ("text", "input_text", "output_text", "message", "function", "function_call_output", "tool_result")
)


class Prompt:
    long_cache = False  # asks for the dearer one-hour cache
    open_ended = False  # the provider adds input of its own
    images = 0.0
    allowance = 0  # tokens for what cannot be counted
    fees = 0  # nanodollars
    units: dict[str, float] | None = None

    def __init__(self, weigh_part: Callable[[Json, Prompt], bool]) -> None:
        self.texts: list[str] = []
        self.documents: list[str | bytes] = []
        self.pictures: list[Json] = []
        self.framing = 0  # tokens around the text
        self._weigh_part = weigh_part

    @classmethod
    def merged(cls, prompts: Iterable[Prompt]) -> Prompt:
        """Their tokens together."""
        whole = cls(weigh_typed_part)
        for prompt in prompts:
            whole.texts += prompt.texts
            whole.documents += prompt.documents
            whole.framing += prompt.framing
            whole.allowance += prompt.allowance
            whole.images += prompt.images
        return whole

    def add(self, value: Any) -> None:
        """Never iterates anything but lists and mappings, so the caller's generators are safe."""
        if type(value) is dict:
            if self._weigh_part(value, self):
                return
            self.framing += 2 * len(value)
            value = value.values()
        elif isinstance(value, (list, tuple)):
            self.framing += len(value)  # a token id, or a separator
        elif isinstance(value, str):
            self.texts.append(value)
            return
        elif isinstance(value, Mapping) or hasattr(value, "model_dump"):
            self.add(_plain(value))
            return
        else:
            return
        for item in value:
            if type(item) is str:
                self.texts.append(item)
            elif item is not None and type(item) is not int:
                self.add(item)

    def add_messages(self, messages: Any) -> None:
        """Like `add`, but only good for `bound`."""
        try:  # most conversations are only roles and text
            texts = [message["content"] for message in messages if len(message) == 2] if type(messages) is list else ()
            if texts and len(texts) == len(messages):
                self.framing += utf8_size("".join(texts)) + _MESSAGE_TOKENS * len(texts)
                return
        except (TypeError, KeyError):
            pass
        self.add(messages)

    def add_json(self, value: Any) -> None:
        """For schemas and tool arguments, whose keys the model reads too."""
        try:
            text = orjson.dumps(value, _plain, orjson.OPT_NON_STR_KEYS).decode()
        except TypeError:  # a lone surrogate or an integer past 64 bits
            text = repr(value)
        self.texts.append(text)
        self.long_cache = self.long_cache or '"ttl":"1h"' in text

    def add_units(self, unit: str, amount: float) -> None:
        self.units = {**(self.units or {}), unit: (self.units or {}).get(unit, 0) + amount}

    def add_picture(self, part: Json) -> None:
        low = "low" in (part.get("detail"), as_object(part.get("image_url")).get("detail"))
        self.images += _LOW_DETAIL if low else 1
        self.pictures.append(part)

    def add_audio(self, size: int = 0) -> None:
        tokens = max(AUDIO_TOKENS, size // _AUDIO_BYTES_IN_A_TOKEN)
        self.allowance += tokens
        self.add_units("input_audio_tokens", tokens)

    def add_document(self, data: object) -> None:
        """`data` is the file as bytes or base64, or anything else for a file that the provider fetches."""
        if isinstance(data, str | bytes):
            self.documents.append(data)
        else:
            self.add_unseen(REMOTE_FILE_TOKENS)

    def add_unseen(self, tokens: int) -> None:
        self.allowance += tokens
        self.open_ended = True

    def add_web_tool(self, searches: int = SEARCHES) -> None:
        self.add_unseen(WEB_TOOL_TOKENS)
        self.add_units("web_searches", searches)

    def bound(self, model: str) -> int:
        """Cheap, and well above the true count."""
        tokens = self.framing + (utf8_size("".join(self.texts)) if self.texts else 0)
        if self.allowance or self.images or self.documents:
            tokens += 3 * self._allowances(model)
            tokens += sum(REMOTE_FILE_TOKENS + 4 * len(data) for data in self.documents)
        return tokens

    def estimate(self, model: str, with_template: bool) -> int:
        density, single_digits, template = next(
            traits for pattern, traits in _FAMILIES.items() if re.search(pattern, model)
        )
        text = (
            int(density * estimate_tokens(" ".join(self.texts), single_digits=single_digits)) + template * with_template
        )
        return text + self.framing + self._allowances(model) + _PAGE_TOKENS * sum(map(_pages, self.documents))

    def _allowances(self, model: str) -> int:
        image_tokens = IMAGE_TOKENS * (14 if "4o-mini" in model else 1)  # it counts more of them, at a lower price
        return self.allowance + int(self.images * image_tokens)

    def fingerprint(self) -> int:
        pictures = tuple(map(_leaves, self.pictures))  # another picture may count differently
        return hash((*self.texts, *self.documents, pictures, self.allowance, self.images, self.framing))


def weigh_typed_part(part: Json, prompt: Prompt) -> bool:
    """Deal with a part that is not plain text, as OpenAI and Anthropic spell them. Returns whether it was one."""
    kind = part.get("type")
    if type(kind) is not str or kind in _PLAIN_PARTS:
        return False
    if kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
        prompt.add_json(part)
    elif kind in ("image", "image_url", "input_image", "computer_screenshot", "image_generation_call"):
        prompt.add_picture(part)
    elif kind in ("input_audio", "audio_url"):
        data = as_object(part.get(kind)).get("data")
        prompt.add_audio(_compressed_size(data) if isinstance(data, str) else 0)
    elif kind in ("video_url", "input_video"):
        prompt.add_unseen(VIDEO_TOKENS)
    elif kind in ("file", "input_file", "document", "document_url"):
        source = as_object(part.get("source")) or as_object(part.get("file")) or part
        if source.get("type") in ("text", "content"):
            return False
        prompt.add_document(source.get("data") or source.get("file_data"))
    elif kind == "item_reference":
        prompt.add_unseen(STORED_CONTEXT_TOKENS // 5)
    elif kind == "ephemeral":
        prompt.long_cache = prompt.long_cache or part.get("ttl") == "1h"
    elif isinstance(sealed := part.get("encrypted_content") or part.get("signature"), str):
        prompt.allowance += len(sealed) // 3  # ciphertext is dense, but is billed as the text inside it
        prompt.add([value for value in part.values() if value is not sealed])
    else:
        return False
    if "cache_control" in part:
        prompt.add(part["cache_control"])
    return True


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_unset=True, warnings=False)
    return dict(value) if isinstance(value, Mapping) else None


def _compressed_size(data: str) -> int:
    """What the audio would take at the lowest bit rate. A WAV header says how much higher its own is."""
    try:
        header = base64.b64decode(data[:44])
    except ValueError:
        return len(data)
    rate = int.from_bytes(header[28:32], "little") if header[8:16] == b"WAVEfmt " else 0
    return len(data) * _LOWEST_BYTE_RATE // max(rate, _LOWEST_BYTE_RATE)


def _leaves(value: object) -> object:
    if type(value) is dict:
        return tuple(map(_leaves, value.values()))
    return value if isinstance(value, str | bytes) else None


def _pages(data: str | bytes) -> int:
    try:
        content = base64.b64decode(data.rpartition(",")[2]) if isinstance(data, str) else data
    except ValueError:
        return 1 + len(data) // _BYTES_IN_A_PAGE
    if not content.startswith(b"%PDF"):
        return 1 + len(content) // (2 * _PAGE_TOKENS)
    return len(_PDF_PAGE.findall(content)) or 1 + len(content) // _BYTES_IN_A_PAGE  # pages can be compressed
