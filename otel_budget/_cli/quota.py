"""`otel-budget quota`: what the quotas have used, and setting it back."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from otel_budget._budgets.quotas.active_quota import KEPT_AFTER_WINDOW
from otel_budget._budgets.stores.store import Account, Balance, Store
from otel_budget._cli.settings import config_option, load
from otel_budget._cli.store import opened_store
from otel_budget._util.money import format_usd, to_usd
from otel_budget._util.text import counted, moment, plain_table


def _store_options(command: Callable[..., None]) -> Callable[..., None]:
    store = click.option("--store", metavar="URL", help="The quota store. The default is the program's.")
    service = click.option("--service", metavar="NAME", help="The program's service name, which owns its quotas.")
    return store(service(config_option(command)))


@click.group()
def quota() -> None:
    """Show or reset what quotas have used."""


@quota.command()
@click.argument("name", metavar="[QUOTA]", required=False)
@click.argument("key", required=False)
@click.option("--all", "every_window", is_flag=True, help="Include past windows that the store still has.")
@click.option("--json", "as_json", is_flag=True, help="Print the accounts as JSON.")
@_store_options
def show(
    name: str | None,
    key: str | None,
    every_window: bool,
    as_json: bool,
    store: str | None,
    service: str | None,
    config: Path | None,
) -> None:
    """List what each key has used in its current window, the dearest first."""
    with opened_store(load(config=config, store=store, service_name=service)) as (opened, where):
        found = _accounts(opened, where, name, key)
    now = time.time()
    found = [pair for pair in found if every_window or (_window_end(pair[0]) or now + 1) > now]
    found.sort(key=lambda pair: (pair[0].quota, -pair[1].cost, pair[0].key, pair[0].window))
    rows = [_row(account, balance) for account, balance in found]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        columns = ["Quota", "Key", "Spent", "Reserved", "Turns", "Tokens", "Resets (UTC)"]
        click.echo(f"Quotas of {where}\n\n{plain_table(columns, map(_cells, rows), right={2, 3, 4, 5})}")
    else:
        click.echo(f"Nothing has been used in the current windows of {where}. For another service, give --service.")


@quota.command()
@click.argument("name", metavar="QUOTA")
@click.argument("key", required=False)
@click.option("--yes", is_flag=True, help="Don't ask before resetting every key.")
@_store_options
def reset(name: str, key: str | None, yes: bool, store: str | None, service: str | None, config: Path | None) -> None:
    """Set what KEY, or every key, has spent back to zero. Calls in flight keep their reservations."""
    with opened_store(load(config=config, store=store, service_name=service)) as (opened, where):
        found = _accounts(opened, where, name, key)
        keys = counted(len({account.key for account, _ in found}), "key")
        if key is None and not yes:
            click.confirm(f"Reset all of quota {name!r} ({keys}) of {where}?", abort=True, err=True)
        opened.reset(name, key)
    spent = format_usd(to_usd(sum(balance.cost for _, balance in found)))
    click.echo(f"Reset {keys} of quota {name!r}, which had spent {spent}.")


def _accounts(store: Store, where: str, name: str | None, key: str | None) -> list[tuple[Account, Balance]]:
    found = store.balances(name)
    if name is not None and not found:
        known = ", ".join(sorted({repr(account.quota) for account, _ in store.balances()})) or "none"
        raise click.ClickException(f"There is no quota {name!r} of {where}. It has: {known}.")
    found = [pair for pair in found if key in (None, pair[0].key)]
    if key is not None and not found:
        raise click.ClickException(f"Quota {name!r} has no key {key!r}.")
    return found


def _window_end(account: Account) -> int | None:
    return account.keep_until - KEPT_AFTER_WINDOW if account.window and account.keep_until else None


def _row(account: Account, balance: Balance) -> dict[str, Any]:
    end = _window_end(account)
    return {
        "quota": account.quota,
        "key": account.key or None,
        "spent_usd": to_usd(balance.cost),
        "reserved_usd": to_usd(balance.held_cost),
        "turns": balance.turns,
        "tokens": balance.tokens,
        "max_cost": None if account.max_cost is None else to_usd(account.max_cost),
        "max_turns": account.max_turns,
        "max_total_tokens": account.max_tokens,
        "resets_at": None if end is None else datetime.fromtimestamp(end, UTC).isoformat(),
    }


def _cells(row: dict[str, Any]) -> list[str]:
    def against(used: str, limit: str, shown: Callable[[Any], str] = "{:,}".format) -> str:
        return shown(row[used]) + ("" if row[limit] is None else f" of {shown(row[limit])}")

    return [
        row["quota"],
        row["key"] or "-",
        against("spent_usd", "max_cost", format_usd),
        format_usd(row["reserved_usd"]),
        against("turns", "max_turns"),
        against("tokens", "max_total_tokens"),
        moment(row["resets_at"] or "never"),
    ]
