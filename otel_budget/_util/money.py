"""Money is kept in whole nanodollars, so that sums are exact."""

from decimal import Decimal

NANOS = 10**9


def to_nanos(usd: float | Decimal) -> int:
    return round(Decimal(str(usd)) * NANOS)


def to_usd(nanos: int) -> float:
    return nanos / NANOS


def format_usd(usd: float, places: int = 6) -> str:
    """Dollars and cents, with up to `places` decimals where they matter."""
    whole, _, fraction = f"{usd:,.{places}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"
