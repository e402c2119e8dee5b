"""Finds the rates for a call: the user's, or else the catalog's."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from decimal import Decimal

from otel_budget._config.prices import UserPrices
from otel_budget._config.values import SettingError
from otel_budget._prices import catalog
from otel_budget._prices.catalog import Variant
from otel_budget._prices.rates import Rates

_DATE_SUFFIX = re.compile(r"[-@](\d{4}-\d{2}-\d{2}|\d{8})$")
_CACHE_SECONDS = 60.0  # prices change at set times, which all fall on a full minute
_CACHE_SIZE = 4096
_FEE_KEYS = ("web_searches_kcount", "storage_searches_kcount")
_AZURE_ROUTER = re.compile(r"model[-_]router", re.IGNORECASE)
_AZURE_ROUTER_FEE = Decimal("0.14")  # USD for a million input tokens, on top of the model that it picks


class PriceList:
    """The user's prices and the catalog's, with recent look-ups remembered."""

    def __init__(self, user: UserPrices) -> None:
        self._user = user
        self._cache: dict[tuple[str, str, str | None, Variant], Rates | None] = {}
        self._cached_since = 0.0
        for model, target in user.items():
            if isinstance(target, str) and self.find("", model) is None:
                raise SettingError(f"prices[{model!r}] is an alias of {target!r}, which has no price")

    def find(self, url: str, model: str, variant: Variant = ()) -> Rates | None:
        return self.for_reply(url, model, None, variant)

    def for_reply(self, url: str, requested: str, served: str | None, variant: Variant = ()) -> Rates | None:
        """The user's price under either name, or else the list price of the model that answered."""
        if not 0.0 <= (now := time.time()) - self._cached_since < _CACHE_SECONDS:
            self._cached_since, self._cache = now - now % _CACHE_SECONDS, {}
        key = url, requested, served, variant
        try:
            return self._cache[key]
        except KeyError:
            pass
        if not served:
            rates = self._look_up(url, requested.lower(), variant)
        else:
            rates, asked = self.find(url, served, variant), self.find(url, requested, variant)
            # Bedrock's reply leaves out the region prefix, which changes the price.
            decides = asked is not None and (asked.source == "user" or asked.vendor == "aws")
            if rates is None or (decides and rates.source != "user"):
                rates = asked
            elif rates.source == "catalog" and _AZURE_ROUTER.search(requested):
                rates = rates.with_input_fee(_AZURE_ROUTER_FEE)
        if len(self._cache) > _CACHE_SIZE:
            self._cache = {}
        self._cache[key] = rates
        return rates

    def _look_up(self, url: str, model: str, variant: Variant) -> Rates | None:
        price = next((self._user[name] for name in _names(model) if name in self._user), None)
        while isinstance(price, str) and price in self._user:
            model, price = price, self._user[price]
        listed = catalog.list_rates(url, price if isinstance(price, str) else model, variant, any_host=bool(price))
        if isinstance(price, Mapping):
            fees = {key: listed.prices[key] for key in _FEE_KEYS if key in listed.prices} if listed else {}
            return Rates({**fees, **price}, "user", model)
        if price is not None and listed is not None:
            listed.source = "user"
        return listed


def _names(model: str) -> Iterator[str]:
    yield model
    yield _DATE_SUFFIX.sub("", model)
