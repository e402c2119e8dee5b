"""The service tiers that change a price at Google and on Bedrock."""

from __future__ import annotations

from otel_budget._prices.catalog import Variant


def tier_variant(tier: object) -> Variant:
    """Return the price variant for a service tier, or for a traffic type of Vertex AI such as `ON_DEMAND_FLEX`."""
    name = str(tier).lower().rpartition("_")[2]
    return (("service_tier", name),) if name in ("flex", "priority") else ()
