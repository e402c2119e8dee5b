"""Finds what a run paid for and did not need: old tool results, repeated tool calls and discarded answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from otel_budget._report.entries import DROPPED, Call, Kind
from otel_budget._report.findings import Cause, Finding, Findings, Prompt, prompt_of
from otel_budget._util.recent import Recent

_FEWEST_TURNS_WITH_OLD_RESULTS = 3
_REMEMBERED = 1_000


def find_discarded(call: Call, findings: Findings) -> None:
    """Count the attempts and answers that were paid for and thrown away. This needs no hashes."""
    if call.resend_cost:
        findings.add("resent", call.name, call, call.resend_cost)
    if call.retry_cost:
        findings.add("retried", call.name, call, call.retry_cost)
    last_attempt = call.cost - call.resend_cost - call.retry_cost
    if call.unfinished and last_attempt > 0:
        findings.add("dropped" if call.unfinished == DROPPED else "retried", call.name, call, last_attempt)


def find_in_run(calls: Iterable[Call], findings: Findings) -> None:
    """Count what one run wasted, from its calls in the order in which they started."""
    previous: Recent[tuple[str, str], Prompt] = Recent(_REMEMBERED)
    cut: Recent[int, Call] = Recent(_REMEMBERED)
    tool_costs: Counter[str] = Counter()  # since the last model call
    old_results, cost = Findings(), 0
    for call in calls:
        cost += call.cost
        if call.kind == Kind.PAID_TOOL:
            tool_costs[call.name] += call.cost
        if not call.prompt or (prompt := prompt_of(call)) is None:
            continue
        hashes, agent = prompt.hashes, (call.run_name, call.agent)
        if cut or hashes.cut:
            request = hash((prompt.size, hashes.hashes))
            discarded = cut.pop(request, None)
            # An answer that is no longer was cut on purpose, as when one token picks a label.
            if discarded is not None and call.output_tokens > discarded.output_tokens:
                findings.add("cut", discarded.name, discarded, discarded.cost - discarded.resend_cost)
            if hashes.cut:
                cut.put(request, call)
        if tool := hashes.repeated_tool:
            # Without the repeat there would be one prompt fewer, one request for the tool fewer, and no fee for it.
            asking = previous[agent].call.output_tokens * previous[agent].output if agent in previous else 0
            findings.add("repeated", tool, call, prompt.cost_between(0, call.input_tokens) + asking + tool_costs[tool])
        else:
            for tool, size in hashes.repeats.items():
                findings.merge(Cause("repeated", call.run_name, tool), Finding(call, _cost_in_history(prompt, size)))
        if total := sum(hashes.old_results.values()):
            for_each_byte = _cost_in_history(prompt, total) / total
            for tool, size in hashes.old_results.items():
                old_results.add("old_results", tool, call, size * for_each_byte, size * prompt.tokens_per_byte)
        previous.put(agent, prompt)
        tool_costs.clear()
    if sum(finding.saving for finding in old_results.values()) > cost / 2:
        for cause, finding in old_results.items():
            if finding.calls >= _FEWEST_TURNS_WITH_OLD_RESULTS:
                findings.merge(cause, finding)


def _cost_in_history(prompt: Prompt, size: int) -> float:
    """Return what so many bytes cost, taking them to lie just before the newest tool results."""
    end = max(prompt.size - prompt.hashes.new_results, 0) * prompt.tokens_per_byte
    return prompt.cost_between(max(end - size * prompt.tokens_per_byte, 0), end)
