"""The recording rules that alerts.yml compares with its thresholds."""

import yaml
from queries import ENFORCED, QUOTA_NAME, REASON, RUN, SERVICE, added, quota, select

FEWEST_RUNS = 5  # for a mean to be worth comparing
# A quota that resets within so many seconds is judged by its pace over so many minutes.
PACES = (("<= 3600", 10), ("<= 86400", 60), ("> 86400", 1440))


def quota_at_reset() -> str:
    used, left = "otel_budget:quota_utilization:max", "otel_budget:quota_seconds_left:max"
    return "\nor ".join(
        f"({used} + ({used} - min_over_time({used}[{minutes}m])) / {minutes * 60} * ({left} {horizon}))"
        for horizon, minutes in PACES
    )


def run_cost_rules() -> dict[str, str]:
    rules = {
        f"otel_budget:run_cost_{part}:increase{window}": added(
            f"otel_budget_run_cost_{part}", window, f"{SERVICE}, {RUN}"
        )
        for part in ("sum", "count")
        for window in ("30m", "1d")
    }
    cost, runs = "otel_budget:run_cost_sum:increase", "otel_budget:run_cost_count:increase"
    return rules | {
        "otel_budget:run_cost:mean30m": f"{cost}30m / ({runs}30m >= {FEWEST_RUNS})",
        "otel_budget:run_cost:mean_day_before": f"({cost}1d - {cost}30m)\n/ ({runs}1d - {runs}30m >= {FEWEST_RUNS})",
    }


def render() -> str:
    refusals = select("otel_budget_refusals_total", ENFORCED)
    rules = {
        "otel_budget:cost:increase1h": added("otel_budget_cost_total", "1h", SERVICE),
        "otel_budget:refusals:increase10m": added(refusals, "10m", f"{SERVICE}, {RUN}, {REASON}, {QUOTA_NAME}"),
        "otel_budget:unpriced_calls:increase1h": added("otel_budget_unpriced_calls_total", "1h", SERVICE),
        "otel_budget:store_errors:increase10m": added("otel_budget_store_errors_total", "10m", SERVICE),
        "otel_budget:wait_seconds:increase10m": added("otel_budget_wait_time_seconds_total", "10m", SERVICE),
        "otel_budget:call_seconds:increase10m": added("gen_ai_client_operation_duration_seconds_sum", "10m", SERVICE),
        "otel_budget:quota_utilization:max": quota("utilization", "1h"),
        "otel_budget:quota_seconds_left:max": quota("seconds_left", "1h"),
        "otel_budget:quota_utilization:at_reset": quota_at_reset(),
        **run_cost_rules(),
    }
    group = {"name": "otel-budget-recording", "rules": [{"record": name, "expr": expr} for name, expr in rules.items()]}
    text = yaml.dump({"groups": [group]}, Dumper=_BlockDumper, sort_keys=False, width=1000)
    return f"# Written by `python collector-config/generator`. Change generator/rules.py, not this file.\n{text}"


class _BlockDumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
