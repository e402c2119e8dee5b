"""Alerts and panels over hours of made-up series, in `promtool test rules`. One sample a minute."""

import pytest
import yaml

from tests.servers.monitoring import CONFIG, panel_query, program, run

ALERTS = {
    rule["alert"]: rule for rule in yaml.safe_load((CONFIG / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
}


def series(name, values, instance="a", **labels):
    pairs = ", ".join(
        f'{key}="{value}"' for key, value in {"service_name": "s", "instance": instance, **labels}.items()
    )
    return [{"series": f"{name}{{{pairs}}}", "values": values}]


def cost(values, instance="a"):
    return series("otel_budget_cost_total", values, instance)


def refusals(values, **labels):
    return series("otel_budget_refusals_total", values, otel_budget_stopped_by="max_cost", **labels)


def quota(used, resets_in=None, instance="a"):
    labels = {"otel_budget_quota_name": "q", "otel_budget_quota_setting": "max_cost"}
    resets = series("otel_budget_quota_resets_in_seconds", resets_in, instance, **labels) if resets_in else []
    return series("otel_budget_quota_utilization", used, instance, **labels) + resets


def runs(costs, counts):
    return series("otel_budget_run_cost_sum", costs) + series("otel_budget_run_cost_count", counts)


def waits(waiting, calling=None):
    calls = series("gen_ai_client_operation_duration_seconds_sum", calling) if calling else []
    return series("otel_budget_wait_time_seconds_total", waiting) + calls


def promtool(folder, inputs, minute, expr, value):
    """Asserts that `expr` gives `value`, or nothing if that is None."""
    samples = [] if value is None else [{"labels": "{}", "value": value}]
    check = {"expr": expr, "eval_time": f"{minute}m", "exp_samples": samples}
    suite = {
        "rule_files": [str(CONFIG / "prometheus" / name) for name in ("recording.yml", "alerts.yml")],
        "group_eval_order": ["otel-budget-recording", "otel-budget-alerts"],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}],
    }
    (folder / "test.yml").write_text(yaml.safe_dump(suite))
    run(program("promtool"), "test", "rules", folder / "test.yml")


# For each alert, the cases in which it fires and those in which it is quiet: series, and the minute at which to look.
CASES = {
    "LLMSpendRateHigh": (
        {"one export": (cost("11"), 1), "two scripts": (cost("6") + cost("_x30 6", "b"), 40)},
        {"a large total that grows slowly": (cost("500+0.1x120"), 120), "an hour later": (cost("11"), 62)},
    ),
    "LLMQuotaOnCourseToRunOut": (
        {
            "hourly": (quota("0+0.02x30", "3600-60x30"), 30),
            "daily": (quota("0+0.001x120", "86400-60x120"), 120),
            "monthly, three busy hours": (quota("0+0.0003x180", "2592000-60x180"), 180),
        },
        {
            "hourly": (quota("0+0.015x30", "3600-60x30"), 30),
            "daily": (quota("0+0.0006x120", "86400-60x120"), 120),
            "monthly, one busy hour": (quota("0+0.0003x60", "2592000-60x60"), 60),
            "a new process finds it half used": (quota("0.5x30", "40000-60x30"), 30),
            "it never resets": (quota("0+0.01x60"), 60),
        },
    ),
    "LLMQuotaNearlyUsed": (
        {"live": (quota("0.95x5"), 5), "a script that has ended": (quota("0.95", "7200"), 30)},
        {
            "four workers": ([row for name in "abcd" for row in quota("0.3x5", instance=name)], 5),
            "reset since the script ended": (quota("0.95", "600"), 11),
            "reset, and a new worker reports": (quota("0.95", "60") + quota("_ _ 0.1", "_ _ 3540", "b"), 2),
            "raised since the script ended": (quota("0.95") + quota("_x10 0.4x5", instance="b"), 12),
        },
    ),
    "LLMRunsStopped": (
        {"a first refusal": (refusals("1"), 0), "one more": (refusals("4x30 5"), 31)},
        {
            "old refusals": (refusals("4x30"), 30),
            "old refusals after a silence": (refusals("4 _x120 4"), 121),
            "a dry run": (refusals("1", otel_budget_dry_run="true"), 0),
        },
    ),
    "LLMLimitSlowsCalls": (
        {"half as long again": (waits("0+30x20", "0+60x20"), 20), "no call gets through": (waits("0+60x20"), 20)},
        {
            "a small share of a busy service": (waits("0+30x20", "0+600x20"), 20),
            "a few seconds": (waits("0+1x20", "0+1x20"), 20),
            "old waits": (waits("900x30", "0+60x30"), 30),
        },
    ),
    "LLMRunCostJumped": (
        {"threefold": (runs("0+1x120 123+3x40", "0+1x161"), 160)},
        {
            "more runs at the same cost": (runs("0+1x120 125+5x40", "0+1x120 125+5x40"), 160),
            "one dear run": (runs("0+1x60 60x60 90x20", "0+1x60 60x60 61x20"), 140),
            "no history": (runs("0+3x20", "0+1x20"), 20),
        },
    ),
    "LLMUnpricedCalls": (
        {"a first call": (series("otel_budget_unpriced_calls_total", "1"), 0)},
        {"old calls": (series("otel_budget_unpriced_calls_total", "3x70"), 70)},
    ),
    "LLMQuotaStoreErrors": (
        {"a first error": (series("otel_budget_store_errors_total", "1"), 0)},
        {"old errors": (series("otel_budget_store_errors_total", "3x20"), 20)},
    ),
}


@pytest.mark.parametrize(
    ("alert", "fires", "inputs", "minute"),
    [
        pytest.param(alert, fires, *case, id=f"{alert} {'fires' if fires else 'is quiet'}: {name}")
        for alert in ALERTS
        for fires, cases in zip((True, False), CASES[alert], strict=True)
        for name, case in cases.items()
    ],
)
def test_alert(tmp_path, alert, fires, inputs, minute):
    state = ', alertstate="firing"' if fires else ""
    promtool(tmp_path, inputs, minute, f'count(ALERTS{{alertname="{alert}"{state}}})', 1 if fires else None)


@pytest.mark.parametrize("rule", ALERTS.values(), ids=ALERTS)
def test_an_alert_says_how_bad_it_is_and_what_to_do(rule):
    assert rule["labels"]["severity"] in ("warning", "critical")
    assert set(rule["annotations"]) == {"summary", "runbook"}


SPEND_IN_THE_LAST_HOUR = {
    "one export, long stale": (cost("2"), 50, 2),
    "a restart": (cost("1 2") + cost("_x20 3", "b"), 50, 5),
    "a stale marker": (cost("1 2 stale"), 50, 2),
    "a script before the range": (cost("2") + cost("_x100 3", "b"), 120, 3),
    "a process older than the range": (cost("100+1x120"), 120, 60),
    "a process that ended within the range": (cost("100+1x70"), 120, 10),
    "a process that slept through the range's start": (cost("100 _x600 103"), 610, 3),
    "a backend that writes a zero first": (cost("0 2") + cost("_x20 0 3", "b"), 50, 5),
    "a reset as the range starts": (cost("100x60 3x59"), 120, 3),
    "a reset within the range": (cost("100x70 102x10 0 3x37"), 120, 5),
}


@pytest.mark.parametrize(("inputs", "minute", "usd"), SPEND_IN_THE_LAST_HOUR.values(), ids=SPEND_IN_THE_LAST_HOUR)
def test_spend_panel(tmp_path, inputs, minute, usd):
    # Only a reset within the range is extrapolated.
    precision = 0.5 if inputs == SPEND_IN_THE_LAST_HOUR["a reset within the range"][0] else 0.001
    promtool(tmp_path, inputs, minute, f"round({panel_query('Spend')}, {precision})", usd)


def test_spend_per_hour(tmp_path):
    promtool(tmp_path, cost("100+0.5x30"), 30, f"sum({panel_query('Spend per hour')})", 30)


def test_cache_savings_can_fall(tmp_path):
    inputs = series("otel_budget_cache_savings", "5x90 4x30") + series("otel_budget_cache_savings", "_x100 -2", "b")
    promtool(tmp_path, inputs, 120, f"sum({panel_query('Saved by the cache')})", -3)


def test_a_quotas_spend_and_limit_are_of_the_same_key(tmp_path):
    labels = {"otel_budget_quota_name": "q", "otel_budget_quota_setting": "max_cost"}
    inputs = quota("0.9") + quota("0.1", instance="b")
    inputs += series("otel_budget_quota_limit", "1", **labels) + series("otel_budget_quota_limit", "50", "b", **labels)
    promtool(tmp_path, inputs, 1, f"sum({panel_query('Quota spend', 1)})", 1)
