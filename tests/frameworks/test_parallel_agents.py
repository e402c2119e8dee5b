import threading

import pytest

import otel_budget
from otel_budget._calls import waiting
from tests.frameworks.parallel_agents import FRAMEWORKS, SUB_AGENT_TURNS, SUB_AGENTS, DelegatingProvider, search_tool


class MeetingProvider(DelegatingProvider):
    """Answers no sub-agent until all four have a request open."""

    def __init__(self):
        super().__init__()
        self.meeting, self.turns = threading.Barrier(SUB_AGENTS, timeout=10), []

    def sub_agent_calls(self, turn):
        self.meeting.wait()
        self.turns.append(turn)


@pytest.mark.parametrize("limit", ["run", "quota"])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_under_a_dollar_four_sub_agents_call_at_once_in_every_turn(name, limit, tmp_path, monkeypatch):
    # The first call pauses for a small part of the model's usual time, which is next to nothing with this provider.
    monkeypatch.setattr(waiting, "_PAUSE_SHARE", 1e6)
    monkeypatch.setattr(waiting, "_LONGEST_PAUSE", 0.3)
    if limit == "quota":
        otel_budget.instrument(quotas=[otel_budget.Quota(max_cost=1)], store=f"sqlite:///{tmp_path}/quotas.db")
    with MeetingProvider() as provider, otel_budget.budget(max_cost=1 if limit == "run" else None) as run:
        FRAMEWORKS[name](provider.url, search_tool())()
    assert provider.turns == sorted([*range(SUB_AGENT_TURNS)] * SUB_AGENTS)
    assert (provider.bill.requests, run.stopped) == (2 + SUB_AGENTS * SUB_AGENT_TURNS, None)
