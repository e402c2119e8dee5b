"""List prices, from genai-prices. It is slow to import, so that waits for first use."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any

from otel_budget._prices import regions
from otel_budget._prices.rates import Rates

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, Provider

Variant = tuple[tuple[str, str], ...]  # such as (("service_tier", "flex"),)

_MISSING_HOSTS = {
    r"https://api\.together\.ai": "together",
    r"https://\w+\.api\.openai\.com": "openai",
    regions.BEDROCK_HOST: "aws",
    regions.AZURE_GOVERNMENT_HOST: "azure",
}
_ROUTE_PREFIX = re.compile(r"^(?:arn:[^/]*/)?(?:@?[\w.-]+/)*")  # `models/`, a gateway's `openai/`, or an ARN's head
_BEDROCK_ID = re.compile(r"([a-z-]+\.)?[a-z]+\.[a-z]")  # such as us.amazon.nova-pro-v1:0
_FREE_MODEL = re.compile(r"free|moderation|gemma")  # other entries with no rates are unknown, not free
_MODERATION = re.compile(r"(omni|text)-moderation")  # the catalog takes any name with that word for these
# Words that make a model of another price, though a catalog entry may match on the start of the name alone.
_KINDS = re.compile(
    r"(?<=-)(image|tts|(?<!native-)audio|live|transcribe|realtime|deep-research|lite|mini|nano|pro)(?![a-z])"
)

# What the catalog lacks for some models: by the seller and the start of its id for the model. The first match wins.
_MISSING_RATES: dict[str, dict[str, float]] = {
    r"\w+ gpt-4o-audio": {"input_audio_mtok": 40, "output_audio_mtok": 80},
    r"\w+ gpt-4o-mini-audio": {"input_audio_mtok": 10, "output_audio_mtok": 20},
    r"\w+ (ft:gpt-4o-mini|gpt-4o-mini.*\.ft-)": {"cache_read_mtok": 0.15},
    r"\w+ ft:gpt-4o": {"cache_read_mtok": 1.875},
    r"(openai|azure) ": {"web_searches_kcount": 10, "storage_searches_kcount": 2.5},
    r"(anthropic|google|aws) .*claude": {"web_searches_kcount": 10},
    r"aws .*openai\.gpt-\d": {"web_searches_kcount": 12},
    r"google gemini-[12]\.": {"web_searches_kcount": 35},
    r"google gemini": {"web_searches_kcount": 14},
}
# A cloud sets its own price for other vendors' models, where the catalog gives the vendor's. By the cloud and the start
# of the model's name: USD for a million tokens of input, output and cached input. The first match wins.
_CLOUD_RATES = {
    r"azure deepseek-r1": ("1.35", "5.4", "1.35"),
    r"azure deepseek-v3\.2": ("0.58", "1.68", "0.58"),
    r"azure deepseek-v4-pro": ("1.74", "3.48", "0.145"),
    r"azure deepseek-v4-flash-0731": ("0.44", "1.32", "0.014"),
    r"azure deepseek-v4-flash": ("0.19", "0.51", "0.028"),
    r"azure gpt-oss-120b": ("0.15", "0.6", "0.15"),
    r"azure grok-3-mini": ("0.25", "1.27", "0.25"),
    r"azure kimi-k3\.1-pro": ("2.3", "11.5", "0.23"),
    r"vertex gemma-4-26b": ("0.15", "0.6", "0.015"),
}
_SEARCHES_EVERY_TIME = re.compile(r"-search-(preview|api)")
_PREVIEW_SEARCHES = Decimal(25)  # on OpenAI's models that do not reason
_BING_SEARCHES = Decimal(14)  # which is what OpenAI's models use on Azure
_PICTURE_MODELS = {  # not in the catalog: the vendor, and USD for a thousand pictures
    r"dall-e-[23]": ("openai", 40),
    r"imagen-[34]\.0-fast-generate-[\w-]+": ("google", 20),
    r"imagen-[34]\.0-generate-[\w-]+": ("google", 40),
    r"imagen-3\.0-capability-[\w-]+": ("google", 40),
    r"imagen-4\.0-(ultra-generate|upscale)-[\w-]+": ("google", 60),
}
_IMAGEN_3_ON_THE_GEMINI_API = 30
# After this day the Gemini API serves and bills 2.5 as newer models, which the catalog follows. Vertex AI does not.
_LAST_DAY_OF_GEMINI_2_5 = datetime(2026, 11, 30, tzinfo=UTC)
_DECISIONS = "openai-decisions"  # the catalog lists that API as a provider of its own
# Times the standard rates, for a model whose rates on that tier the catalog lacks.
_TIERS = {("aws", "priority"): "1.75", ("google", "priority"): "1.8", ("aws", "flex"): "0.5", ("google", "flex"): "0.5"}
# Bedrock lists no flex price for these, so a reply that names that tier earns no discount.
_NO_FLEX = re.compile(
    r"amazon\.(nova-(micro|lite)|titan)|anthropic\.|deepseek\.r1|meta\.llama|writer\.palmyra-x"
    r"|mistral\.(mistral-7b|mixtral|pixtral|mistral-\w+-2402)"
)


def snapshot() -> DataSnapshot:
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


@cache
def _updater() -> Any:
    from genai_prices import UpdatePrices

    return UpdatePrices()


def keep_fresh(wanted: bool) -> None:
    """Start or stop the hourly download of new prices."""
    if wanted:
        _updater().start()
    elif _updater.cache_info().currsize:
        _updater().stop()


def list_rates(url: str, model: str, variant: Variant = (), *, any_host: bool = False) -> Rates | None:
    """What the host at `url`, or with that catalog id, charges. An unknown host charges the vendor's price."""
    for pattern, (vendor, usd) in _PICTURE_MODELS.items():
        if re.fullmatch(pattern, model):
            if model.startswith("imagen-3.0-generate") and "generativelanguage" in url:
                usd = _IMAGEN_3_ON_THE_GEMINI_API
            return Rates({"pictures_kcount": Decimal(usd)}, "catalog", model, vendor)
    if not any_host and (url == "ollama" or ":11434/" in url + "/"):  # a local model is free
        return None if model.endswith("cloud") else Rates({}, "catalog", model, "ollama")
    if ("api", "decisions") in variant and url != _DECISIONS and (rates := list_rates(_DECISIONS, model, variant)):
        return rates
    providers = snapshot().providers
    for name in dict.fromkeys((model, _ROUTE_PREFIX.sub("", model))):
        for provider in _sellers(providers, url, name, any_host):
            for spelling in dict.fromkeys((name, _bedrock_name(name) if provider.id == "aws" else name)):
                if info := _find_model(provider, spelling, providers):
                    return _rates(provider, info, model, variant, url)
    return None


def _bedrock_name(name: str) -> str:
    """Return the catalog's name for a model on Bedrock.

    A reply names Claude without the vendor in front, and the catalog has few of GovCloud's profiles.
    """
    return f"anthropic.{name}" if name.startswith("claude") else name.replace("us-gov.", "")


def _find_model(seller: Provider, name: str, providers: list[Provider]) -> ModelInfo | None:
    """Find a model in the seller's own list, or else in those of the vendors that it resells."""
    vendors = (p for vendor in seller.fallback_model_providers or () for p in providers if p.id == vendor)
    found = (provider.find_model(name) for provider in (seller, *vendors))
    return next((info for info in found if info is not None and not _only_resembles(name, info)), None)


def _only_resembles(name: str, info: ModelInfo) -> bool:
    if info.id == "moderation":
        return not _MODERATION.match(name)
    base = re.split(r":|\.ft-", name.removeprefix("ft:"))[0]  # the rest of a fine-tune's name is its owner's choice
    return info.is_match(f"{name}-x") and any(kind not in info.id for kind in _KINDS.findall(base))


def _sellers(providers: list[Provider], url: str, model: str, any_host: bool) -> Iterator[Provider]:
    known = next((name for pattern, name in _MISSING_HOSTS.items() if re.match(pattern, url)), url)
    hosts = [p for p in providers if p.id == known or re.match(p.api_pattern, url)] if url else []
    yield from hosts
    if any_host or not hosts:
        yield from (p for p in providers if p.id == "aws" and _BEDROCK_ID.match(model))
        yield from (p for p in providers if p.model_match is not None and p.model_match.is_match(model))
        # The vendor patterns leave out OpenAI's embedding models and fine-tunes.
        yield from (p for p in providers if p.id == "openai")
    if any_host:
        yield from providers


def _rates(provider: Provider, info: ModelInfo, name: str, variant: Variant, url: str) -> Rates | None:
    when = datetime.now(UTC)
    if "aiplatform" in url and info.id.startswith("gemini-2.5"):
        when = min(when, _LAST_DAY_OF_GEMINI_2_5)
    listed = info.get_prices(when, dict(variant))
    prices: dict[str, Any] = {key: price for key, price in vars(listed).items() if price is not None}
    cloud = "vertex" if "aiplatform" in url else provider.id
    sold_as = f"{cloud} {_ROUTE_PREFIX.sub('', name)}"
    if own := next((rates for names, rates in _CLOUD_RATES.items() if re.match(names, sold_as)), None):
        prices = dict(zip(("input_mtok", "output_mtok", "cache_read_mtok"), map(Decimal, own), strict=True))
    if not prices and (cloud == "vertex" or not _FREE_MODEL.search(info.id)):  # Gemma is free on the Gemini API only
        return None
    missing = next((rates for ids, rates in _MISSING_RATES.items() if re.match(ids, f"{provider.id} {info.id}")), {})
    prices = {key: Decimal(str(usd)) for key, usd in missing.items()} | prices
    if provider.id == "azure" and not info.id.startswith("claude"):
        prices["web_searches_kcount"] = _BING_SEARCHES
    if provider.id == "openai":
        always = _SEARCHES_EVERY_TIME.search(name)
        if info.id.startswith("gpt-4") and (always or ("search", "preview") in variant):
            prices["web_searches_kcount"] = _PREVIEW_SEARCHES
        if always:  # and its reply does not count the search
            prices["requests_kcount"] = prices.pop("web_searches_kcount")
    if ("ocr", "annotated") in variant and "input_annotated_document_kpages" in prices:
        prices["input_document_kpages"] = prices["input_annotated_document_kpages"]
    if provider.id == "openai" and "cache_write_mtok" in prices:  # the catalog leaves out its 12-hour cache
        prices.setdefault("cache_write_1h_mtok", _doubled(prices["input_mtok"]))
    scale = regions.scale_for(url, name, provider.id, info.id)
    if scale == 1 and ("inference_geo", "us") in variant:
        scale = regions.KEPT_IN_A_REGION
    scale *= _tier_scale(provider, info, variant)
    return Rates(prices, "catalog", info.id, provider.id, info.context_window, scale)


def _doubled(price: Any) -> Any:
    if not hasattr(price, "tiers"):
        return 2 * price
    return replace(price, base=2 * price.base, tiers=[replace(tier, price=2 * tier.price) for tier in price.tiers])


def _tier_scale(provider: Provider, info: ModelInfo, variant: Variant) -> Decimal:
    tier = dict(variant).get("service_tier", "")
    if tier == "flex" and _NO_FLEX.search(info.id):
        return Decimal(1)
    listed = any(other.when.get("service_tier") == tier for other in info.price_variants or ())
    return Decimal(1 if listed else _TIERS.get((provider.id, tier), 1))
