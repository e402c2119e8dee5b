"""A stand-in provider whose prompt caches work as OpenAI and Anthropic describe theirs, on a clock that tests move.

A token is up to five letters, up to three digits or one other character, so counts are not in proportion to bytes.
"""

import json
import random
import re
import time

from tests.provider import Canned, FakeProvider, Usage, chat_body, messages_body, responses_body, stated_caps

TOKEN = re.compile(r" ?[A-Za-z]{1,5}|\d{1,3}|\S")
# USD per million tokens: input, output, cache read, cache write, and cache write for an hour.
PRICES = {"gpt-4.1": (2, 8, 0.5, 0, 0), "claude-sonnet-4-5": (3, 15, 0.3, 3.75, 6)}
LEAST_CACHED, OPENAI_STEP, ANTHROPIC_LOOKBACK = 1024, 128, 20
SENTENCE = "refund order the a customer shipping warehouse is not when policy 30 days, unless international of"


def prose(seed, words):
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=words))


HANDBOOK = prose("handbook", 3000)


def blocks_of(request):
    """Each block's tokens and its cache_control, in the order of the cache."""
    blocks = list(request.get("tools", ()))
    system = {"content": request.get("system") or request.get("instructions")}
    for message in (system, *(request.get("messages") or request["input"])):
        content = message.get("content") or []
        blocks += [{"text": content}] if isinstance(content, str) else content
        blocks += message.get("tool_calls") or ([message] if "call_id" in message else [])
    for block in blocks:
        rest = {key: value for key, value in block.items() if key != "cache_control"}
        yield TOKEN.findall(block.get("text") or json.dumps(rest)), block.get("cache_control")


class CachingProvider(FakeProvider):
    def __init__(self):
        super().__init__(output_tokens=40)
        self.skipped_seconds = 0
        self.caches = True
        self._expiry = {}

    def time_ns(self):
        return time.time_ns() + self.skipped_seconds * 10**9

    def answer(self, path, request):
        if self.script or request.get("stream"):
            return super().answer(path, request)
        blocks = list(blocks_of(request))
        if request.get("cache_control"):
            blocks[-1] = blocks[-1][0], request["cache_control"]
        tokens = [token for block, _ in blocks for token in block]
        is_anthropic = path.endswith("/messages")
        read, written, for_long = self._at_breakpoints(blocks) if is_anthropic else self._automatic(tokens, request)
        if not self.caches:
            self._expiry.clear()
        output = min([self.output_tokens, *stated_caps(request)])
        counts = len(tokens) - read - written, output, read, written * (not for_long), written * for_long
        self.bill.usd += sum(n * usd for n, usd in zip(counts, PRICES[request["model"]], strict=True)) / 1e6
        cut = output < self.output_tokens
        if is_anthropic:
            body = messages_body(request, Usage(counts[0], output, read, written), cut)
            body["usage"]["cache_creation"] = {"ephemeral_1h_input_tokens": counts[-1]}
        elif path.endswith("/responses"):
            body = responses_body(request, Usage(len(tokens), output), cut)
            body["usage"]["input_tokens_details"] = {"cached_tokens": read}
        else:
            body = chat_body(request, Usage(len(tokens), output), cut)
            body["usage"]["prompt_tokens_details"] = {"cached_tokens": read}
        return Canned(body, delay=self.latency)

    def _is_cached(self, prefix):
        return self._expiry.get(prefix, -1) > self.skipped_seconds

    def _automatic(self, tokens, request):
        life = 86_400 if request.get("prompt_cache_retention") == "24h" else 300
        read, prefix = 0, None
        for end in range(OPENAI_STEP, len(tokens) + 1, OPENAI_STEP):
            prefix = hash((prefix, *tokens[end - OPENAI_STEP : end]))
            read = end if end >= LEAST_CACHED and self._is_cached(prefix) else read
            self._expiry[prefix] = self.skipped_seconds + life
        return read, 0, False

    def _at_breakpoints(self, blocks):
        prefixes, prefix, size = [], None, 0
        for tokens, _ in blocks:
            prefix, size = hash((prefix, *tokens)), size + len(tokens)
            prefixes.append((prefix, size))
        marked = [index for index, (_, control) in enumerate(blocks) if control and prefixes[index][1] >= LEAST_CACHED]
        if not marked:
            return 0, 0, False
        looked_at = [pair for index in marked for pair in prefixes[max(index - ANTHROPIC_LOOKBACK, 0) : index + 1]]
        read = max((size for prefix, size in looked_at if self._is_cached(prefix)), default=0)
        for_long = blocks[marked[-1]][1].get("ttl") == "1h"
        for index in marked:
            self._expiry[prefixes[index][0]] = self.skipped_seconds + (3600 if for_long else 300)
        return read, prefixes[marked[-1]][1] - read, for_long
