"""The report as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

import jinja2

from otel_budget._report import charts, run_charts, tables, wording
from otel_budget._report.summary import Summary


def render_page(summary: Summary) -> str:
    """Return the page, for one run or for all of them."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("otel_budget._report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    title, scope = wording.heading(summary)
    return environment.get_template("page.html.jinja").render(
        title=title,
        scope=scope,
        figures=wording.figures(summary),
        advice=wording.advice(summary),
        advice_footnote=wording.ADVICE_FOOTNOTE,
        charts=run_charts.turn_charts(summary) if summary.one_run else filter(None, [charts.cost_over_time(summary)]),
        timeline=run_charts.timeline(summary) if summary.one_run else None,
        tables=tables.tables(summary, [summary.by, "model", "run"]),
        notes=[*wording.notes(summary), *wording.damage(summary.files)],
    )
