"""The Grafana dashboard: one row for each question."""

import json
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableOption, VariableRefresh, VariableSort
from panels import DATA_SOURCE, bars, fullness, graph, number, traces
from queries import (
    AGENT,
    ENFORCED,
    MODEL,
    QUOTA_NAME,
    QUOTA_SETTING,
    REASON,
    RUN,
    SERVICE,
    TOOL,
    added,
    quantile,
    quota,
    select,
)

RANGE, STEP = "$__range", "$__rate_interval"
PER_HOUR = " * 3600000 / $__rate_interval_ms"
USD = "currencyUSD"

IN_SERVICE, IN_MODEL, IN_RUN = f'{SERVICE}=~"$service"', f'{MODEL}=~"$model"', f'{RUN}=~"$run"'
CHOSEN = IN_SERVICE, IN_MODEL, IN_RUN
BY_MODEL, BY_RUN = f"{SERVICE}, {MODEL}", f"{SERVICE}, {RUN}"
COST = select("otel_budget_cost_total", *CHOSEN)
NO_MODEL, NO_RUN = " The model filter does not apply.", " The run filter does not apply."

SERVICE_TRACES = traces("Traces of this service")
MODEL_TRACES = traces("Traces with this model", **{MODEL: "gen_ai.request.model"})
RUN_TRACES = traces("Traces of this run", **{RUN: "otel_budget.run.name"}), SERVICE_TRACES
STOPPED_TRACES = traces("Traces stopped for this reason", **{REASON: "otel_budget.stopped_by"})
QUOTA_TRACES = traces("Traces that this quota stopped", **{QUOTA_NAME: "otel_budget.quota.name"})


def legend(*labels: str) -> str:
    return " ".join(f"{{{{{label}}}}}" for label in labels) + f" ({{{{{SERVICE}}}}})"


def ranked(expr: str) -> str:
    return f"sort_desc({expr} > 0)"


def spend() -> list[Any]:
    by_service = {f"{{{{{SERVICE}}}}}": added(COST, STEP, SERVICE) + PER_HOUR}
    return [
        number("Spend", "In the chosen time range, estimates included.", USD, {"Spend": added(COST, RANGE)}, width=8),
        number("Last hour", "Spend in the range's last hour.", USD, {"Last hour": added(COST, "1h")}, width=8),
        number("Last 24 hours", "Spend in the range's last day.", USD, {"Last day": added(COST, "1d")}, width=8),
        graph("Spend per hour", "The pace of spending.", USD, by_service, SERVICE_TRACES, width=24),
    ]


def shares() -> list[Any]:
    def by(label: str, *matchers: str) -> dict[str, str]:
        cost = select("otel_budget_cost_total", *CHOSEN, *matchers)
        return {legend(label): ranked(added(cost, RANGE, f"{SERVICE}, {label}"))}

    in_agents = "By the innermost invoke_agent span, for calls inside another library's agents."
    agent_traces = traces("Traces of this agent", **{AGENT: "gen_ai.agent.name"})
    tool_traces = traces("Traces with this tool", **{TOOL: "gen_ai.tool.name"})
    return [
        bars("Spend by model", "By the model that was requested.", USD, by(MODEL, f'{TOOL}=""'), MODEL_TRACES),
        bars("Spend by agent or run", "By the innermost named run.", USD, by(RUN), *RUN_TRACES),
        bars("Spend by framework agent", in_agents, USD, by(AGENT, f'{AGENT}!=""'), agent_traces),
        bars("Spend by tool", "What otel_budget.tool() charged.", USD, by(TOOL, f'{TOOL}!=""'), tool_traces),
    ]


def stops() -> list[Any]:
    def refusals(mode: str) -> str:
        return select("otel_budget_refusals_total", IN_SERVICE, IN_RUN, mode)

    def by_cause(mode: str) -> dict[str, str]:
        labels = RUN, REASON, QUOTA_NAME
        return {legend(*labels): ranked(added(refusals(mode), RANGE, ", ".join((SERVICE, *labels))))}

    over_time = {legend(REASON): added(refusals(ENFORCED), STEP, f"{SERVICE}, {REASON}") + PER_HOUR}
    stopped = "Calls that a limit stopped, by run, reason and quota." + NO_MODEL
    warned = 'Calls that on_limit="warn" let through.' + NO_MODEL
    dry_runs = by_cause('otel_budget_dry_run="true"')
    return [
        bars("Stops", stopped, "short", by_cause(ENFORCED), STOPPED_TRACES, width=10),
        graph("Stops per hour", "By reason." + NO_MODEL, "short", over_time, STOPPED_TRACES, width=8),
        bars("Would have stopped", warned, "short", dry_runs, STOPPED_TRACES, width=6),
    ]


def slowdowns() -> list[Any]:
    def total(metric: str, window: str) -> str:
        return added(select(f"otel_budget_{metric}_total", IN_SERVICE, IN_RUN), window, BY_RUN)

    def by_run(metric: str) -> dict[str, str]:
        return {legend(RUN): ranked(total(metric, RANGE))}

    waiting = {legend(RUN): total("wait_time_seconds", STEP) + PER_HOUR}
    mean = {legend(RUN): f"{total('wait_time_seconds', RANGE)} / ({total('waits', RANGE)} > 0)"}
    waited = "For room in a budget that other calls hold." + NO_MODEL
    lowered = "Calls sent with a lower maximum output, to fit a limit." + NO_MODEL
    resent = "Answers that a lower maximum cut, and that were asked for again." + NO_MODEL
    lowered_traces = traces("Traces with a lowered call", {"otel_budget.lowered": "true"})
    return [
        graph("Time waiting per hour", waited, "s", waiting, *RUN_TRACES, width=16),
        bars("Mean wait", waited, "s", mean, *RUN_TRACES, width=8),
        bars("Lowered calls", lowered, "short", by_run("lowered_calls"), lowered_traces, width=8),
        bars("Resends", resent, "short", by_run("resends"), *RUN_TRACES, width=8),
        bars("Cost of discarded answers", resent, USD, by_run("resend_cost"), *RUN_TRACES, width=8),
    ]


def quotas() -> list[Any]:
    name, about = legend(QUOTA_NAME, QUOTA_SETTING), " A quota with a key shows its fullest. Filtered by service only."
    used, seconds_left = (quota(field, RANGE, IN_SERVICE) for field in ("utilization", "seconds_left"))
    spent, limit = (quota(field, RANGE, IN_SERVICE, f'{QUOTA_SETTING}="max_cost"') for field in ("spent", "limit"))
    money = {f"spent: {legend(QUOTA_NAME)}": spent, f"limit: {legend(QUOTA_NAME)}": limit}
    return [
        fullness("Quota used", "As last read from the store." + about, {name: used}, QUOTA_TRACES, width=10),
        bars("Quota spend", "For quotas with max_cost." + about, USD, money, QUOTA_TRACES, width=8),
        bars("Quota resets in", "Filtered by service only.", "s", {name: seconds_left}, width=6),
    ]


def run_costs() -> list[Any]:
    buckets = select("otel_budget_run_cost_bucket", IN_SERVICE, IN_RUN)
    whole = {f"p{p} {legend(RUN)}": quantile(p / 100, buckets, RANGE, BY_RUN) for p in (50, 95)}
    moving = {f"p95 {legend(RUN)}": quantile(0.95, buckets, STEP, BY_RUN)}
    about = "Interpolated in buckets of 1, 2, 5, 10 and so on. A run includes the runs inside it." + NO_MODEL
    dots = "Each dot is one run: the highest cost most. Point at one to open its trace." + NO_MODEL
    return [
        bars("Cost of a run", about, USD, whole, *RUN_TRACES),
        graph("Most expensive runs", dots, USD, moving, *RUN_TRACES, exemplars=True),
    ]


def cache() -> list[Any]:
    def tokens(kinds: str) -> str:
        series = select("otel_budget_tokens_total", *CHOSEN, f'otel_budget_token_kind=~"{kinds}"')
        return added(series, RANGE, BY_MODEL)

    saved = added(select("otel_budget_cache_savings", *CHOSEN), RANGE, BY_MODEL, can_fall=True)
    share = f"{tokens('cache_read')} / ({tokens('input|cache_read|cache_write')} > 0)"
    about = "Against the plain input price, less the extra price of cache writes."
    return [
        bars("Saved by the cache", about, USD, {legend(MODEL): saved}, MODEL_TRACES),
        bars("Input from the cache", "Share of input tokens.", "percentunit", {legend(MODEL): share}, MODEL_TRACES),
    ]


def health() -> list[Any]:
    def p95(metric: str) -> dict[str, str]:
        buckets = select(f"gen_ai_client_operation_{metric}_seconds_bucket", IN_SERVICE, IN_MODEL)
        return {legend(MODEL): quantile(0.95, buckets, STEP, BY_MODEL)}

    failed = select("gen_ai_client_operation_duration_seconds_count", IN_SERVICE, IN_MODEL, 'error_type!=""')
    errors = {legend(MODEL, "error_type"): ranked(added(failed, RANGE, f"{BY_MODEL}, error_type"))}
    store = {"Store errors": added(select("otel_budget_store_errors_total", IN_SERVICE), RANGE)}
    error_traces = traces("Traces with this error", error_type="error.type")
    return [
        graph("Latency, p95", "Of a whole call." + NO_RUN, "s", p95("duration"), MODEL_TRACES, width=7),
        graph("First chunk, p95", "Of streams." + NO_RUN, "s", p95("time_to_first_chunk"), MODEL_TRACES, width=7),
        bars("Failed calls", "By model and error." + NO_RUN, "short", errors, error_traces, width=7),
        number("Quota store errors", "Filtered by service only.", "short", store, width=3).height(8),
    ]


def doubts() -> list[Any]:
    guessed = select("otel_budget_cost_total", *CHOSEN, 'otel_budget_cost_source="estimate"')
    estimates = {legend(MODEL): ranked(added(guessed, RANGE, BY_MODEL))}
    unpriced = select("otel_budget_unpriced_calls_total", IN_SERVICE, IN_RUN)
    calls = {legend(RUN): ranked(added(unpriced, RANGE, BY_RUN))}
    estimate_traces = traces("Traces with an estimate", {"otel_budget.cost.source": "estimate"})
    unpriced_traces = traces("Traces with an unpriced call", {"otel_budget.unpriced": "true"})
    return [
        bars("Estimated spend", "Dropped streams, timeouts and guessed prices.", USD, estimates, estimate_traces),
        bars("Unpriced calls", "Their traces name the model." + NO_MODEL, "short", calls, unpriced_traces),
    ]


ROWS = {
    "What have we spent?": spend,
    "Where does it go?": shares,
    "Which runs were stopped, and why?": stops,
    "Do limits slow calls down?": slowdowns,
    "How near are the quotas?": quotas,
    "What does a run cost?": run_costs,
    "What does the cache save?": cache,
    "How slow are calls, and which fail?": health,
    "What is estimated or unpriced?": doubts,
}


def choice(name: str, label: str, *matchers: str) -> dashboard.QueryVariable:
    # A run that was refused at once has no cost, and must still be on offer.
    series = select("", '__name__=~"otel_budget_(cost|refusals|unpriced_calls)_total"', *matchers)
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(DATA_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # also matches series without the label, such as calls outside a named run
        .current(VariableOption(text="All", value="$__all"))
    )


def render() -> str:
    board = (
        dashboard.Dashboard("LLM spend and limits")
        .uid("otel-budget")
        .tags(["otel-budget", "llm"])
        .time("now-1h", "now")
        .refresh("1m")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(choice("service", SERVICE))
        .with_variable(choice("model", MODEL, IN_SERVICE))
        .with_variable(choice("run", RUN, IN_SERVICE))
        .with_variable(dashboard.TextBoxVariable("jaeger").label("Jaeger").default_value("http://localhost:16686"))
    )
    for row, (question, panels) in enumerate(ROWS.items(), 1):
        board.with_row(dashboard.Row(question).id(row * 10))
        for column, panel in enumerate(panels(), 1):
            board.with_panel(panel.id(row * 10 + column))
    return json.dumps(board.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
