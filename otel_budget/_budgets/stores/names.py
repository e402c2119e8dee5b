"""How every store names its records, and how long it keeps them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from otel_budget._budgets.stores.store import Account

NEVER = 2**53
EXPIRED_HOLD_SECONDS = 31 * 86400  # providers keep a batch's results for 30 days
# A settled id is kept while it is either this young or among this many. The count outlasts an outage of any length.
SETTLED_SECONDS = 900
SETTLED_COUNT = 20_000


def _part(text: str) -> str:
    """Printable ASCII. A tab ends each part of a name, so that no two lists of texts have the same name."""
    plain = text.isascii() and text.isprintable() and "\\" not in text
    return text if plain else text.encode("unicode_escape").decode()


def name_of(*parts: str) -> str:
    return "".join([f"{_part(part)}\t" for part in parts])


def is_shared(quota: str) -> bool:
    """Whether all services have this quota's accounts in common."""
    return quota.startswith("trace/")


class Names:
    """One service's names. Nothing is cached by key, so a name costs the same however many users there are."""

    def __init__(self, service: str) -> None:
        self._service, self._prefix = service, name_of(service)
        self._quota = lru_cache(maxsize=256)(self._quota_prefix)

    def hold(self, hold: str) -> str:
        return f"{self._prefix}{_part(hold)}\t"

    def job(self, job: str) -> str:
        """The name of a job's hold, which no call's hold can have."""
        return name_of(self._service, "job", job)

    def account(self, account: Account) -> str:
        return f"{self._quota(account.quota)}{_part(account.key)}\t{account.window}\t"

    def prefix(self, quota: str, key: str | None) -> str:
        """How the names start of a quota's accounts, or of one key's."""
        return self._quota(quota) + ("" if key is None else name_of(key))

    def prefixes(self, quota: str | None) -> list[str]:
        if quota is not None:
            return [self._quota(quota)]
        return [self._prefix, "\ttrace/"] if self._service else ["\t"]

    def _quota_prefix(self, quota: str) -> str:
        return name_of("" if is_shared(quota) else self._service, quota)


def stored_account(name: str, keep_until: int, limits: Iterable[int | None]) -> Account:
    _, quota, key, window, _ = (part.encode().decode("unicode_escape") for part in name.split("\t"))
    return Account(quota, key, int(window), None if keep_until == NEVER else keep_until, *limits)
