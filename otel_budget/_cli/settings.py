"""The settings that a subcommand works with, and how to show them without their secrets."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

from otel_budget._config.settings import Settings, load_settings
from otel_budget._config.values import SettingError
from otel_budget._util.text import printable

config_option = click.option(
    "--config",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The TOML file of settings. The default is OTEL_BUDGET_CONFIG.",
)


def load(**given: Any) -> Settings:
    """As the program would see them: options, then the environment, then the file."""
    try:
        return load_settings({name: value for name, value in given.items() if value is not None})
    except SettingError as error:
        raise failure(error) from None


def failure(cause: object) -> click.ClickException:
    return click.ClickException(printable(without_secrets(str(cause))))


def without_secrets(text: str) -> str:
    """Hides the credentials and the options of any URL in it."""
    text = re.sub(r"://.*@", "://***@", text, flags=re.DOTALL)
    return re.sub(r"(://[^?\s]*\?).*", r"\1***", text, flags=re.DOTALL)
