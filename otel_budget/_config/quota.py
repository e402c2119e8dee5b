"""The description of a quota."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, tzinfo
from typing import Any, Literal
from zoneinfo import ZoneInfo

from otel_budget._config import values
from otel_budget._config.limits import CEILINGS

Ceilings = Mapping[str, float | None]
_CEILINGS = {name: CEILINGS[name] for name in ("max_cost", "max_turns", "max_total_tokens")}


@dataclass(frozen=True, eq=False)
class Quota:
    """A limit that lasts across runs, restarts and processes. Pass it to `instrument(quotas=[...])`.

    Args:
        per: An attribute of the enclosing runs, such as `"user.id"`, or `"trace"`. None is the whole service.
        window: When the quota starts afresh. None is never.
        timezone: Where windows begin, as an IANA name.
        overrides: Other limits for chosen keys: a mapping, or a quick function from a key to limits or None.
        optional: Let calls that lack the attribute pass this quota. Otherwise they are refused.
        name: Identifies the quota in the store and in metrics. The default is like `user.id/day`.
    """

    per: str | None = None
    window: Literal["hour", "day", "week", "month"] | None = None
    _: KW_ONLY
    max_cost: float | None = None
    max_turns: int | None = None
    max_total_tokens: int | None = None
    timezone: str | tzinfo = UTC
    overrides: Mapping[Any, Ceilings] | Callable[[str], Ceilings | None] | None = None
    optional: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        values.optional(values.text)("per", self.per)
        values.optional(values.text)("name", self.name)
        values.flag("optional", self.optional)
        window = values.optional(values.one_of("hour", "day", "week", "month"))("window", self.window)
        object.__setattr__(self, "window", window)
        self.zone()
        if all(limit is None for limit in self.ceilings().values()) and not self.overrides:
            raise values.SettingError("A Quota needs max_cost, max_turns or max_total_tokens")
        if isinstance(self.overrides, Mapping):
            object.__setattr__(self, "overrides", {str(key): limits for key, limits in self.overrides.items()})
            for key in self.overrides:
                self.override(key)
        elif self.overrides is not None and (
            not callable(self.overrides) or inspect.iscoroutinefunction(self.overrides)
        ):
            raise values.wrong("overrides", "a mapping, or a function that is not async", self.overrides)

    def zone(self) -> tzinfo:
        if isinstance(self.timezone, tzinfo):
            return self.timezone
        try:
            return ZoneInfo(values.text("timezone", self.timezone))
        except (LookupError, ValueError, OSError):
            raise values.wrong("timezone", "an IANA name such as 'Asia/Tokyo'", self.timezone) from None

    def ceilings(self) -> dict[str, Any]:
        return values.check_all(_CEILINGS, {name: getattr(self, name) for name in _CEILINGS})

    def override(self, key: str) -> dict[str, Any]:
        given = self.overrides(key) if callable(self.overrides) else (self.overrides or {}).get(key)
        if given is None:
            return {}
        where = f"overrides[{key!r}]"
        return values.check_all(_CEILINGS, values.table(where, given), f" in {where}")


def check_quota(name: str, value: Any) -> Quota:
    if isinstance(value, Quota):
        return value
    if not isinstance(value, Mapping):
        raise values.wrong(name, "a list of Quota", value)
    given = {str(key).lower(): item for key, item in value.items()}
    known = inspect.signature(Quota).parameters
    for key in given:
        if key not in known:
            raise values.unknown(key, known, f" in {name}")
    try:
        return Quota(**given)
    except values.SettingError as error:
        raise values.SettingError(f"{name}: {error}") from None
