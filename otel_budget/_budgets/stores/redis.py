"""Quotas in Redis or Valkey, shared by many machines. Each step is one run of redis.lua."""

from __future__ import annotations

import hashlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from otel_budget._budgets.stores.names import (
    EXPIRED_HOLD_SECONDS,
    NEVER,
    SETTLED_COUNT,
    SETTLED_SECONDS,
    Names,
    stored_account,
)
from otel_budget._budgets.stores.store import Account, Amount, Balance, Job, StoreFailure, WouldBlock

_SCRIPT = files(__package__).joinpath("redis.lua").read_bytes()
_SCRIPT_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
# The braces put every key in one Cluster slot, since a step may join any service's accounts with shared ones.
_KEYS = tuple(
    f"{{otel_budget}}:{name}".encode()
    for name in ("format", "accounts", "names", "ages", "holds", "leases", "expired", "settled")
)
_RETENTION = f"{EXPIRED_HOLD_SECONDS} {SETTLED_SECONDS} {SETTLED_COUNT}"
_BATCH = 250
_TIMEOUT = 1.5
_CLUSTER_TIMEOUT = 0.5
_RETRY_SECONDS = 0.5


class RedisStore:
    def __init__(self, url: str, namespace: str) -> None:
        scheme, _, rest = url.partition("://")
        self._cluster = scheme.endswith("+cluster")
        self._url = f"{scheme.removesuffix('+cluster')}://{rest}"
        self._address = urlsplit(url).netloc.rpartition("@")[2]
        self._names = Names(namespace)
        self._client: Any = None
        self._pid = os.getpid()
        try:
            redis.ConnectionPool.from_url(self._url).make_connection()  # checks the options, and does not connect
        except (TypeError, ValueError, exceptions.RedisError):
            raise ValueError("store has an ?option that the redis package does not know, or a bad value") from None

    def reserve(
        self, hold: str, accounts: Sequence[Account], amount: Amount, *, lease: float, wait: bool = True
    ) -> tuple[bool, list[Balance]]:
        if not wait:
            raise WouldBlock
        name = self._names.hold(hold)
        verdict, *rows = self._run("reserve", name, _words(amount), math.ceil(lease * 1000), *self._terms(accounts))
        return verdict == "granted", [_balance(row) for row in rows]

    def settle(
        self, hold: str, accounts: Sequence[Account], amount: Amount, *, job: Job | None = None, wait: bool = True
    ) -> list[Balance]:
        if not wait:
            raise WouldBlock
        name = self._names.hold(hold)
        left = ""
        if job is not None:
            left = f"{self._names.job(job.id)}\n{math.ceil(job.lease * 1000)}\n{_words(job.worst_case)}"
        _, *rows = self._run("settle", name, _words(amount), left, _RETENTION, *self._terms(accounts))
        return [_balance(row) for row in rows]

    def conclude(self, job: str, amount: Amount, *, wait: bool = True) -> list[tuple[Account, Balance]]:
        if not wait:
            raise WouldBlock
        return list(map(_entry, self._run("conclude", self._names.job(job), _words(amount))))

    def renew(self, idle_by_hold: Mapping[str, bool], *, lease: float) -> None:
        states = []
        for hold, idle in idle_by_hold.items():
            states += [self._names.hold(hold), "idle" if idle else "busy"]
        if states:
            self._run("renew", math.ceil(lease * 1000), *states)

    def tidy(self) -> None:
        stop = time.monotonic() + 0.5
        while self._run("tidy", _BATCH, _RETENTION) and time.monotonic() < stop:
            pass

    def read(self, accounts: Sequence[Account]) -> list[Balance]:
        return [_balance(row) for row in self._run("read", *self._terms(accounts))[1:]]

    def balances(self, quota: str | None = None) -> list[tuple[Account, Balance]]:
        prefixes = self._names.prefixes(quota)
        return [_entry(line) for prefix in prefixes for line in self._pages("page", prefix)]

    def reset(self, quota: str, key: str | None = None) -> int:
        prefix = self._names.prefix(quota, key)
        return sum(1 for _ in self._pages("reset", prefix))

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None and self._pid == os.getpid():
            client.close()

    def _terms(self, accounts: Sequence[Account]) -> Iterator[str]:
        for account in accounts:
            yield self._names.account(account)
            yield _words([NEVER if account.keep_until is None else account.keep_until, *account[4:]])

    def _pages(self, step: str, prefix: str) -> Iterator[str]:
        """Apply a step to the accounts under a prefix, in batches, since a script holds up the whole server."""
        name = prefix
        while True:
            lines = self._run(step, prefix, name, _BATCH)
            yield from lines
            if len(lines) < _BATCH:
                return
            name = lines[-1].rpartition("\t")[0] + "\t"

    def _run(self, *arguments: str | int) -> list[str]:
        started = time.monotonic()
        attempts = 0
        while True:
            try:
                return self._send(arguments).splitlines()
            except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
                attempts += 1
                loading = isinstance(error, exceptions.BusyLoadingError)
                dropped = isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError)
                if dropped and not self._cluster and (client := self._client):
                    client.connection_pool.disconnect(inuse_connections=False)  # they are likely as stale
                # Every step is safe to repeat, so a connection that died in the pool costs only a second try.
                if not (loading or (dropped and attempts == 1)) or time.monotonic() - started > _RETRY_SECONDS:
                    raise StoreFailure(f"The quota store at {self._address} {self._explain(error)}") from error
                if loading:
                    time.sleep(0.02)

    def _send(self, arguments: tuple[str | int, ...]) -> str:
        client = self._client
        if client is None or self._pid != os.getpid():  # a forked child may have inherited the client's locks held
            client = self._client = self._connect()
            self._pid = os.getpid()
        try:
            reply: bytes | str = client.execute_command("EVALSHA", _SCRIPT_SHA, len(_KEYS), *_KEYS, *arguments)
        except exceptions.NoScriptError:
            reply = client.execute_command("EVAL", _SCRIPT, len(_KEYS), *_KEYS, *arguments)
        return reply.decode() if isinstance(reply, bytes) else reply

    def _connect(self) -> Any:
        # After a timeout the Cluster client asks for the nodes again, and a step can wait out four timeouts in all.
        timeout = _CLUSTER_TIMEOUT if self._cluster else _TIMEOUT
        client_class: Any = redis.RedisCluster if self._cluster else redis.Redis
        return client_class.from_url(
            self._url,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            socket_keepalive=True,
            retry=Retry(NoBackoff(), 0),
            max_connections=2**31,  # one for each thread; the default refuses the 101st
            protocol=2,  # with 3, the client lengthens its timeouts when a server announces maintenance
        )

    def _explain(self, error: Exception) -> str:
        text = str(error)
        if text.startswith(("FORMAT foreign", "WRONGTYPE")):
            return (
                "has keys named {otel_budget}:* that are not a whole quota store. Delete them, or use another server."
            )
        if text.startswith("FORMAT "):
            return f"has format {text.split()[1]}, and this release reads format 1. Upgrade otel-budget."
        if not self._cluster and (isinstance(error, exceptions.MovedError) or text.startswith("MOVED ")):
            return "is part of a Cluster. Start its URL with redis+cluster:// or rediss+cluster://."
        return f"cannot be used: {text}"


def _words(numbers: Sequence[int | None]) -> str:
    return " ".join(["-" if number is None else f"{number:d}" for number in numbers])


def _entry(line: str) -> tuple[Account, Balance]:
    """From an account's name, followed by its row."""
    name, _, row = line.rpartition("\t")
    keep_until, *words = row.split()[8:]
    limits = [None if word == "-" else int(word) for word in words]
    return stored_account(name + "\t", int(keep_until), limits), _balance(row)


def _balance(row: str) -> Balance:
    cost, tokens, turns, held_cost, held_tokens, held_turns, _, busy_holds = map(int, row.split()[:8])
    return Balance(cost, tokens, turns + held_turns, held_cost, held_tokens, busy_holds, held_turns)
