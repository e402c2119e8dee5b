"""`otel-budget run`: limits for a whole program, with no change to its code."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from otel_budget._budgets.stores.store import StoreFailure
from otel_budget._cli.child import exit_like_child, run_child
from otel_budget._cli.settings import config_option, failure, load
from otel_budget._config.values import SettingError, number
from otel_budget._guard.boot._otel_budget_boot import tell_if_isolated
from otel_budget._guard.boot._otel_budget_isolation import own_flag
from otel_budget._guard.guard import Guard, child_environment, release
from otel_budget._guard.totals import totals
from otel_budget._util.text import printable

_NOT_STARTED = (
    "No Python process came under the guard, so nothing was counted or limited."
    " Python must see the PYTHONPATH that it was given, and run without -I, -E and -S."
)


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A limit written after the command would go to the program, which would then run without it."""
        given, rest = list(args), super().parse_args(ctx, args)
        command = ctx.params.get("command") or ()
        if "--" not in given[: len(given) - len(command)]:
            limits = {name for option in self.params for name in option.opts if name.startswith("--max-")}
            for name in limits.intersection(word.partition("=")[0] for word in command):
                ctx.fail(
                    f"Put {name} before the command. If it is the program's own option, put -- before the command."
                )
        return rest


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@click.option("--max-cost", type=float, metavar="USD", help="The most that all its processes may spend together.")
@click.option("--max-turns", type=click.IntRange(0), metavar="N", help="The most model calls.")
@click.option("--max-total-tokens", type=click.IntRange(0), metavar="N", help="The most input and output tokens.")
@click.option(
    "--trace-dir",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write trace files here, for `otel-budget report`.",
)
@config_option
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], trace_dir: Path | None, config: Path | None, **limits: Any) -> None:
    """Run a program under limits, and print what it used.

    The limits hold for the program and its Python child processes together. Its exit status is passed on.
    """
    try:
        number("--max-cost", limits["max_cost"] or 0)
    except SettingError as error:
        raise click.UsageError(str(error)) from None
    if (traces := load(config=config, trace_dir=trace_dir).trace_dir) is not None:
        try:
            traces.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise failure(f"trace_dir cannot be used: {error}") from None
    if (flag := own_flag(command)) is not None:
        raise click.UsageError(f"Python's {flag} would keep the limits out. Start Python without it.")
    paths = {"OTEL_BUDGET_TRACE_DIR": trace_dir, "OTEL_BUDGET_CONFIG": config}
    with tempfile.TemporaryDirectory(prefix="otel-budget-run-", ignore_cleanup_errors=True) as folder:
        guard = Guard(Path(folder), "otel-budget run", limits)
        try:
            guard.balance()  # makes the file, so that the children don't race to
            environment = child_environment(guard) | {name: str(p.absolute()) for name, p in paths.items() if p}
            tell_if_isolated(command, environment, {})
            status = run_child(command, environment)
            try:
                lines = totals(guard)
                if guard.note("started") is None:
                    lines.append(_NOT_STARTED)
            except StoreFailure as error:
                lines = [printable(f"The totals cannot be read. {error}")]
        except StoreFailure as error:
            raise failure(error) from None
        finally:
            release(guard.folder)
    with suppress(OSError):  # a closed terminal must not change the status
        click.echo("\n".join(f"otel-budget: {line}" for line in lines), err=True)
    exit_like_child(status)
