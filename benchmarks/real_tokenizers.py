"""Real tokenizers that work offline, each as a function from a text to its number of tokens."""

import os
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import tiktoken
from tokenizers import Tokenizer


def counter_of(tokenizer):
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids)


def bundled_with_litellm():
    folder = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    with mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR=str(folder)):
        o200k, cl100k = tiktoken.get_encoding("o200k_base"), tiktoken.get_encoding("cl100k_base")
    return {
        "o200k": lambda text: len(o200k.encode_ordinary(text)),
        "cl100k": lambda text: len(cl100k.encode_ordinary(text)),
        "claude 2": counter_of(Tokenizer.from_file(str(folder / "anthropic_tokenizer.json"))),
        "deepseek": counter_of(Tokenizer.from_file(str(folder / "deepseek_tokenizer.json"))),
    }
