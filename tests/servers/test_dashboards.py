"""The dashboard's own queries, on real Prometheus, over what the real library exports."""

import re
import socket
import time

import pytest
from pytest import approx

from tests.crowd import CrowdedProvider
from tests.provider import Canned, FakeProvider
from tests.servers.monitoring import DASHBOARD, PANELS, Monitoring, eventually, interpolate
from tests.servers.redis_server import free_ports

APP = "tests/servers/metered_app.py"
RUN, MODEL, REASON = "otel_budget_run_name", "gen_ai_request_model", "otel_budget_stopped_by"


def is_dropped(request):
    return request["model"] == "gpt-4o-mini" and request.get("stream")


class ItemisedProvider(FakeProvider):
    """Knows which part of its bill the client was told of. The in-house model is free."""

    def __init__(self):
        super().__init__()
        self.reported = {}

    def answer(self, path, request):
        reply = super().answer(path, request)
        if is_dropped(request):
            first, *rest = reply.body
            reply.body = [first, 30, *rest]
        return reply

    def charge(self, request):
        before, model = self.bill.usd, request["model"]
        result = super().charge(request)
        if model == "in-house-7b":
            self.bill.usd = before
        elif not is_dropped(request):
            self.reported[model] = self.reported.get(model, 0) + self.bill.usd - before
        return result


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Monitoring(tmp_path_factory.mktemp("monitoring"), free_ports(3)) as monitoring:
        monitoring.start()
        yield monitoring


@pytest.fixture(scope="module")
def shop(stack):
    """The provider, after the example has run against it and another app has lost its store."""
    with ItemisedProvider() as provider, socket.socket() as deaf:
        provider.script.append(Canned({"error": {"message": "slow down"}}, 429))
        stack.python("examples/dashboard_traffic.py", "--rounds=2", "--pause=0", f"--provider={provider.url}")
        deaf.bind(("127.0.0.1", 0))
        stack.python(APP, "storeless", "private", "lose_store", f"redis://127.0.0.1:{deaf.getsockname()[1]}")
    return provider


@pytest.fixture(scope="module")
def crowded(stack):
    """The provider of an app whose calls had to share a small budget."""
    with CrowdedProvider() as provider:
        stack.python(APP, "crowded", "private", "crowd", provider.url)
    return provider


def shows(stack, expected, title, *labels, **variables):
    def check():
        assert stack.panel(title, *labels, **variables) == approx(expected)

    eventually(check, 20)


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_returns_data(stack, shop, crowded, title):
    def check():
        for target in PANELS[title]["targets"]:
            query, now = interpolate(target["expr"]), time.time()
            if target["instant"]:
                rows = stack.api("query", query=query)["result"]
            else:
                rows = stack.api("query_range", query=query, start=now - 3600, end=now, step=60)["result"]
            assert rows
            links = " ".join(link["url"] for link in PANELS[title]["fieldConfig"]["defaults"].get("links", ()))
            needed = re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]) + re.findall(r"labels\.(\w+)", links)
            optional = {"otel_budget_quota_name"} if title == "Would have stopped" else set()
            assert set(needed) - optional <= {label for row in rows for label in row["metric"]}

    eventually(check, 20)


def test_variables_offer_what_was_used(stack, shop):
    expected = {"service": "shop", "model": "claude-sonnet-4-5", "run": "tagger"}

    def check():
        for variable in DASHBOARD["templating"]["list"]:
            if variable["type"] == "query":
                series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", interpolate(variable["query"])).groups()
                assert expected[variable["name"]] in stack.api(f"label/{label}/values", **{"match[]": series})

    eventually(check)


def test_spend_is_the_providers_bill(stack, shop):
    def check():
        estimates = stack.panel("Estimated spend", MODEL, service="shop")
        assert list(estimates) == ["gpt-4o-mini"]
        exact = shop.reported | {"gpt-4o-mini": shop.reported["gpt-4o-mini"] + estimates["gpt-4o-mini"]}
        assert stack.panel("Spend by model", MODEL, service="shop") == approx(exact)
        assert stack.panel("Spend", service="shop") == approx({"": shop.bill.usd}, rel=0.001)
        assert sum(stack.panel("Spend by agent or run", RUN, service="shop").values()) == approx(sum(exact.values()))

    eventually(check)


def test_filters_narrow_the_spend(stack, shop):
    claude = {"": shop.reported["claude-sonnet-4-5"]}
    shows(stack, claude, "Spend", service="shop", model="claude-sonnet-4-5")
    shows(stack, claude, "Spend", service="shop", run="support")


def test_the_examples_troubles_are_named(stack, shop):
    shows(stack, {"tagger": 2}, "Unpriced calls", RUN, service="shop")
    shows(stack, {"gpt-4o-mini": 1}, "Failed calls", MODEL, service="shop")
    stops = stack.panel("Stops", RUN, REASON, "otel_budget_quota_name", service="shop")
    assert set(stops) == {"researcher max_cost -", "researcher max_turns -", "writer max_cost user.id/day"}
    assert set(stack.panel("Would have stopped", RUN, REASON, service="shop")) == {"support max_turns"}


def test_spend_is_split_by_a_frameworks_agent_and_by_tool(stack, crowded):
    shows(stack, {"search": 0.01}, "Spend by tool", "gen_ai_tool_name", service="crowded")
    shows(stack, {"gpt-5": crowded.bill.usd}, "Spend by model", MODEL, service="crowded")
    shows(stack, {"planner": crowded.bill.usd + 0.01}, "Spend by framework agent", "gen_ai_agent_name")


def test_resends_are_the_requests_that_the_provider_got_twice(stack, crowded):
    assert crowded.cut_answers
    shows(stack, {"crowd": len(crowded.cut_answers)}, "Resends", RUN, service="crowded")
    shows(stack, {"crowd": sum(crowded.cut_answers)}, "Cost of discarded answers", RUN, service="crowded")


def test_cache_savings_are_reads_less_the_write(stack, shop):
    calls = [request for request in shop.requests if "claude" in request["model"]]
    tokens = len(calls[0]["system"][0]["text"]) // 4
    saved = tokens * ((len(calls) - 1) * (3.00 - 0.30) - (3.75 - 3.00)) / 1e6
    shows(stack, {"claude-sonnet-4-5": saved}, "Saved by the cache", MODEL, service="shop")


@pytest.mark.parametrize("kind", ["private", "own", "bare-resource", "fixed-instance"])
def test_spend_adds_up_over_a_restart(stack, kind):
    service = f"restart-{kind}"
    stack.python(APP, service, kind, "spend", 2)
    shows(stack, {"": 2}, "Spend", service=service)
    stack.python(APP, service, kind, "spend", 3)
    shows(stack, {"": 5}, "Spend", service=service)


@pytest.mark.parametrize("kind", ["private", "own", "bare-resource"])
def test_forked_workers_add_up_and_their_quota_counts_once(stack, tmp_path, kind):
    service = f"forks-{kind}"
    stack.python(APP, service, kind, "fork", f"sqlite:///{tmp_path}/quotas.db")
    shows(stack, {"": 9}, "Spend", service=service)
    shows(stack, {"": 0.9}, "Quota used", service=service)
    shows(stack, {"": 9}, "Quota spend", service=service)
    shows(stack, {"": 10}, "Quota spend", target=1, service=service)

    def check():
        reports = stack.api("query", query=f'otel_budget_quota_spent{{service_name="{service}"}}')["result"]
        assert len({row["metric"].get("service_instance_id") for row in reports}) == 5

    eventually(check, 20)


def test_forked_workers_do_not_repeat_their_parents_runs(stack, tmp_path):
    stack.python(APP, "forks-runs", "private", "fork", f"sqlite:///{tmp_path}/quotas.db")

    def check():
        rows = stack.api("query", query='otel_budget_run_cost_sum{service_name="forks-runs"}')["result"]
        assert sorted(float(row["value"][1]) for row in rows) == [1, 2, 2, 2, 2]

    eventually(check, 20)


@pytest.mark.parametrize("kind", ["private", "own"])
def test_one_refusal_in_a_new_process_reaches_the_webhook(stack, kind):
    service = f"refused-{kind}"
    stack.python(APP, service, kind, "refuse")

    def check():
        alerts = [alert for alert in stack.delivered() if alert["labels"]["service_name"] == service]
        assert {(alert["labels"]["alertname"], alert["annotations"]["summary"]) for alert in alerts} == {
            ("LLMRunsStopped", f"max_cost stopped 1 call(s) of job in {service} in 10 minutes")
        }

    eventually(check)


def test_the_rules_read_the_names_that_the_library_exports(stack, shop, crowded):
    def check():
        rules = [rule for group in stack.api("rules")["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}
        recorded = {rule["name"] for rule in rules if rule["type"] == "recording"}
        empty = {name for name in recorded if not stack.api("query", query=name)["result"]}
        assert empty == {"otel_budget:run_cost:mean_day_before"}

    eventually(check)
