"""Values as cells of a CSV file that is safe to open in a spreadsheet."""

from __future__ import annotations

from otel_budget._util.text import printable

_FORMULA_STARTS = "=", "+", "-", "@"


def csv_cell(value: object) -> object:
    """Format a value for CSV.

    Dollars are written to the nanodollar with no exponent, and text that would run as a formula stays text.
    """
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    if not isinstance(value, str | list):
        return value
    text = printable(value if isinstance(value, str) else " ".join(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
