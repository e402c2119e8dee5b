"""The `otel-budget` command."""

import click

from otel_budget._cli.doctor import doctor
from otel_budget._cli.price import price
from otel_budget._cli.proxy import proxy
from otel_budget._cli.quota import quota
from otel_budget._cli.report import report
from otel_budget._cli.run import run


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="otel-budget")
def main() -> None:
    """Cost, token and turn limits for LLM agents."""


for command in (run, proxy, report, quota, price, doctor):
    main.add_command(command)
