"""The calendar windows that quotas turn over on."""

from __future__ import annotations

import math
from datetime import date, datetime, timedelta, tzinfo
from typing import Literal

_HOUR = 3600
_DAY = 86400
_EPOCH = date(1970, 1, 1)


def window_bounds(window: Literal["hour", "day", "week", "month"], zone: tzinfo, now: float) -> tuple[int, int]:
    """The window that holds `now`, as Unix seconds with start <= now < end. Weeks start on Monday."""
    second = math.floor(now)
    if window == "hour":
        edges = _whole_hours(zone, second)
    else:
        # The third edge is for clocks that go back over midnight, and so show yesterday again.
        today = datetime.fromtimestamp(second, zone).date()
        edges = [_start_of(day, zone) for day in _first_days(window, today)]
    return max(edge for edge in edges if edge <= second), min(edge for edge in edges if edge > second)


def _offset(zone: tzinfo, second: int) -> int:
    return int((datetime.fromtimestamp(second, zone).utcoffset() or timedelta()).total_seconds())


def _whole_hours(zone: tzinfo, second: int) -> list[int]:
    """The nearby instants at which the zone's clocks show a whole hour. A repeated hour gives two."""
    edges = []
    for shift in {_offset(zone, second + hours * _HOUR) % _HOUR for hours in (-2, 2)}:
        last = second - (second + shift) % _HOUR
        candidates = range(last - _HOUR, last + 3 * _HOUR, _HOUR)
        edges += [edge for edge in candidates if _offset(zone, edge) % _HOUR == shift]
    return edges


def _first_days(window: str, today: date) -> list[date]:
    """The first days of today's window and of the next two."""
    if window == "day":
        return [today + timedelta(days=n) for n in range(3)]
    if window == "week":
        return [today + timedelta(weeks=n, days=-today.weekday()) for n in range(3)]
    if window == "month":
        return [(today.replace(day=1) + timedelta(days=31 * n)).replace(day=1) for n in range(3)]
    raise ValueError(f"window must be 'hour', 'day', 'week' or 'month', not {window!r}")


def _start_of(day: date, zone: tzinfo) -> int:
    """The first instant of a local day, whose midnight may be skipped or happen twice."""
    midnight = (day - _EPOCH).days * _DAY
    candidates = {midnight - _offset(zone, midnight + shift) for shift in (-_DAY, _DAY)}
    return min(second for second in candidates if second + _offset(zone, second) >= midnight)
