"""Estimates the tokens in a text without a tokenizer, erring on the high side."""

from __future__ import annotations

import string


def _classes() -> bytes:
    table = bytearray(b"." * 128 + b"U" * 128)
    for characters, mark in ((string.ascii_lowercase, "a"), (string.ascii_uppercase, "A"), (string.digits, "0")):
        for character in characters:
            table[ord(character)] = ord(mark)
    table[ord(" ")] = ord(" ")
    return bytes(table)


_CLASSES = _classes()
_PROSE = 0.27  # tokens for each byte
# What each of these adds to that. Tokenizers start a new token where letters meet digits or capitals,
# and have no words for long runs of letters, so hex, base64 and random text come out dense.
_EXTRA = {
    b"0": 0.2,
    b".": 0.35,
    b"A": 0.15,
    b"U": 0.25,
    b"a0": 0.8,
    b"0a": 0.8,
    b"A0": 0.8,
    b"0A": 0.8,
    b"aA": 0.8,
    b"a" * 16: 2.0,
}
# More than a small share of these letters marks made-up words, or with the last byte, emoji.
_RARE, _RARE_SHARE, _RARE_EXTRA = b"jqxz\xf0", 0.08, 3.5
_SAMPLE, _SAMPLES = 1024, 256


def utf8_size(text: str) -> int:
    """No tokenizer makes more tokens than this."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def estimate_tokens(text: str, *, single_digits: bool = False) -> int:
    """`single_digits` is for tokenizers that give each digit a token, as most but OpenAI's and Anthropic's do."""
    sample = text
    if len(text) > 2 * _SAMPLE * _SAMPLES:  # a huge prompt must not stall an event loop
        sample = "".join(text[start : start + _SAMPLE] for start in range(0, len(text), len(text) // _SAMPLES))
    data = sample.encode(errors="surrogatepass")
    classes = data.translate(_CLASSES)
    tokens = _PROSE * len(classes) + sum(weight * classes.count(pattern) for pattern, weight in _EXTRA.items())
    tokens += _RARE_EXTRA * max(len(data) - len(data.translate(None, _RARE)) - _RARE_SHARE * len(data), 0)
    if single_digits:
        tokens += 0.4 * classes.count(b"0")
    return int(min(tokens, len(classes)) * len(text) / len(sample)) + 1 if text else 0
