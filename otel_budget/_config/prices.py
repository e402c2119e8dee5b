"""The user's own prices."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from otel_budget._config import values

PriceOption = Mapping[str, float] | str | int
UserPrices = Mapping[str, Mapping[str, Decimal] | str]  # rates by genai-prices key, or another model's name

_PER_MILLION = ("input", "output", "cache_read", "cache_write", "cache_write_1h", "input_audio", "output_audio")
_PRICE_KEYS = {name: f"{name}_mtok" for name in _PER_MILLION} | {
    "web_searches_per_1k": "web_searches_kcount",
    "pictures_per_1k": "pictures_kcount",
    "requests_per_1k": "requests_kcount",
}
_LOOKS_PER_TOKEN = 0.001  # no model is this cheap per million, and none this expensive per token


def check_prices(name: str, value: Any) -> UserPrices:
    prices = {model: _price(f"{name}[{model!r}]", price) for model, price in values.lower_keys(name, value).items()}
    for model in prices:
        seen = {model}
        target = prices[model]
        while isinstance(target, str) and target in prices:
            if target in seen:
                raise values.SettingError(f"{name}[{model!r}] is an alias that leads back to itself")
            seen.add(target)
            target = prices[target]
    return prices


def _price(name: str, value: Any) -> Mapping[str, Decimal] | str:
    if isinstance(value, str):
        return values.text(name, value).lower()
    if not isinstance(value, Mapping):
        if isinstance(value, bool) or value != 0:
            raise values.wrong(name, '{"input": …, "output": …} in USD per million tokens, 0 or a model name', value)
        return dict.fromkeys(_PRICE_KEYS.values(), Decimal(0))
    if any(isinstance(rate, Mapping) for rate in value.values()):
        raise values.SettingError(f'{name} holds another table. In TOML, quote a name with dots: [prices."gpt-4.1"]')
    given = values.lower_keys(name, value)
    rates = values.check_all(dict.fromkeys(_PRICE_KEYS, _rate), given, f" in {name}")
    for side in ("input", "output"):
        if side not in rates:
            raise values.SettingError(f"{name} needs {side!r}, in USD per million tokens (0 if it is free)")
    return {_PRICE_KEYS[key]: rate for key, rate in rates.items()}


def _rate(name: str, value: Any) -> Decimal:
    if 0 < values.number(name, value) < _LOOKS_PER_TOKEN:
        raise values.wrong(name, "in USD per million tokens (this looks like a price per token)", value)
    return Decimal(str(value))
