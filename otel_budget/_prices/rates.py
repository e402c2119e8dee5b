"""One model's rates, and the arithmetic on them."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from otel_budget._usage import Tokens

# Rates are whole picodollars for one token or unit, which keeps six decimals of a price per million.
_PICOS = 10**12
_MILLION = 10**6

# Kinds of token with a rate of their own. They are already counted in the input or the output.
_INPUT_KINDS = ("audio", "image", "video")
_OUTPUT_KINDS = ("audio", "image", "video", "reasoning", "citation")
_FEES = {
    "web_searches": ("web_searches_kcount", 1000),
    "storage_searches": ("storage_searches_kcount", 1000),
    "social_searches": ("social_searches_kcount", 1000),
    "code_executions": ("code_executions_kcount", 1000),
    "rerank_searches": ("rerank_searches_kcount", 1000),
    "pictures": ("pictures_kcount", 1000),
    "audio_seconds": ("audio_hours", 3600),
    "input_characters": ("input_mchars", _MILLION),
    "input_document_pages": ("input_document_kpages", 1000),
}


def to_nanos_up(picos: int) -> int:
    return -(-picos // 1000)


class Tier:
    """The rates that apply to a whole call, once its input is larger than `start`."""

    def __init__(self, start: int, prices: Mapping[str, Decimal]) -> None:
        def rate(key: str, otherwise: int = 0, per: int = _MILLION) -> int:
            return round(prices[key] * _PICOS / per) if key in prices else otherwise

        self.start, self.prices = start, prices
        self.input = rate("input_mtok")
        self.output = rate("output_mtok")
        self.cache_read = rate("cache_read_mtok", self.input)
        self.cache_write = rate("cache_write_mtok", self.input)
        self.cache_write_1h = rate("cache_write_1h_mtok", self.cache_write)
        self.request = rate("requests_kcount", per=1000)
        extra = {unit: rate(key, per=per) for unit, (key, per) in _FEES.items()}
        for kind in _OUTPUT_KINDS:
            extra[f"output_{kind}_tokens"] = rate(f"output_{kind}_mtok", self.output) - self.output
        for kind in _INPUT_KINDS:
            fresh = extra[f"input_{kind}_tokens"] = rate(f"input_{kind}_mtok", self.input) - self.input
            plain = self.cache_read if "cache_read_mtok" in prices else self.input + fresh
            cached = rate(f"cache_{kind}_read_mtok", plain) - self.cache_read
            extra[f"cache_{kind}_read_tokens"] = cached - fresh
        self._reasoning_surcharge = extra.pop("output_reasoning_tokens")
        self.surcharges = {unit: picos for unit, picos in extra.items() if picos}
        # What a call is held at: any input token may be written to the cache, and any output token be reasoning.
        self.highest_input = max(self.input, self.cache_write)
        self.highest_output = self.output + max(self._reasoning_surcharge, 0)

    def cost(self, tokens: Tokens) -> int:
        """Return what these tokens cost, in nanodollars."""
        picos = self.request + tokens.input * self.input + tokens.output * self.output
        if self._reasoning_surcharge:
            picos += tokens.reasoning * self._reasoning_surcharge
        if tokens.cache_read or tokens.cache_write:
            picos -= self._cache_savings(tokens)
        if tokens.units:
            picos += self.surcharge(tokens.units)
        return to_nanos_up(picos) if picos > 0 else 0

    def surcharge(self, units: Mapping[str, float]) -> int:
        return round(sum(amount * self.surcharges.get(unit, 0) for unit, amount in units.items()))

    def cache_savings(self, tokens: Tokens) -> int:
        """Return what caching saved, in nanodollars. It is negative if writes cost more than reads saved."""
        return round(self._cache_savings(tokens) / 1000)

    def _cache_savings(self, tokens: Tokens) -> int:
        return (
            tokens.cache_read * (self.input - self.cache_read)
            - tokens.cache_write * (self.cache_write - self.input)
            - tokens.cache_write_1h * (self.cache_write_1h - self.cache_write)
        )


class Rates:
    """A model's prices. `prices` has genai-prices keys, and each value is a Decimal or its `TieredPrices`."""

    __slots__ = ("context_window", "model", "prices", "source", "tiers", "token_scale", "vendor")

    def __init__(
        self,
        prices: Mapping[str, Any],
        source: str,
        model: str,
        vendor: str = "",
        context_window: int | None = None,
        token_scale: Decimal = Decimal(1),
        input_fee: Decimal = Decimal(0),
    ) -> None:
        """`token_scale` multiplies the token rates. `input_fee` is USD for a million input tokens, cached or not."""
        self.prices, self.source, self.model, self.vendor = prices, source, model, vendor
        self.context_window, self.token_scale = context_window, token_scale
        starts = {tier.start for price in prices.values() for tier in getattr(price, "tiers", ())}
        scales = {key: token_scale if key.endswith("_mtok") else 1 for key in prices}
        fees = {key: input_fee if key.startswith(("input", "cache")) and key.endswith("_mtok") else 0 for key in prices}
        self.tiers = [
            Tier(start, {key: _price_above(price, start) * scales[key] + fees[key] for key, price in prices.items()})
            for start in sorted({-1, *starts}, reverse=True)
        ]

    def with_input_fee(self, fee: Decimal) -> Rates:
        return Rates(self.prices, self.source, self.model, self.vendor, self.context_window, self.token_scale, fee)

    def unpriced_searches(self, tokens: Tokens) -> list[str]:
        """The kinds of search in `tokens` that these rates have no fee for."""
        used = (unit for unit, amount in (tokens.units or {}).items() if amount and unit.endswith("_searches"))
        return [unit for unit in used if _FEES[unit][0] not in self.prices]

    def tier(self, input_tokens: int) -> Tier:
        for tier in self.tiers:
            if input_tokens > tier.start:
                break
        return tier

    def cost(self, tokens: Tokens) -> int:
        return self.tier(tokens.input).cost(tokens)


def _price_above(price: Any, start: int) -> Decimal:
    if not hasattr(price, "tiers"):
        return Decimal(price)
    return Decimal(next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base))
