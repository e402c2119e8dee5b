"""The waste found in a report's calls, added up by cause."""

from __future__ import annotations

import msgspec

from otel_budget._report.entries import CallLike

LEAST_SHARE = 0.05  # advice must save this much of what the runs of that name cost
_MOST_FINDINGS = 10_000


class Cause(msgspec.Struct, frozen=True, gc=False):
    """One thing to change, in the runs of one name."""

    reason: str
    run_name: str
    subject: str  # the model or the tool


class Finding(msgspec.Struct, gc=False):
    """What one cause wasted. Money is in nanodollars."""

    example: str  # the id of the run with the call that wasted most
    saving: float
    calls: int = 0
    tokens: float = 0
    example_saving: float = 0
    detail: float = 0  # of the example: the number of the message that changed, or the seconds of a pause


class Findings(dict[Cause, Finding]):
    """The findings so far. Their number is bounded, since an app may give each run its own name."""

    def add(
        self, reason: str, subject: str, call: CallLike, saving: float, tokens: float = 0, detail: float = 0
    ) -> None:
        """Count one call's waste."""
        self.merge(Cause(reason, call.run_name, subject), Finding(call.run, saving, 1, tokens, saving, detail))

    def merge(self, cause: Cause, more: Finding) -> None:
        """Count the waste of several calls."""
        if cause not in self and len(self) >= _MOST_FINDINGS:
            for small in sorted(self, key=lambda known: self[known].saving)[: _MOST_FINDINGS // 2]:
                del self[small]
        if (finding := self.setdefault(cause, more)) is not more:
            finding.saving += more.saving
            finding.calls += more.calls
            finding.tokens += more.tokens
            if more.example_saving > finding.example_saving:
                finding.example, finding.example_saving, finding.detail = more.example, more.example_saving, more.detail
