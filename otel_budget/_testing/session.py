"""`session()`: a run for tests, with assertions on what it used."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Unpack, cast

from otel_budget._api.block import RunBlock
from otel_budget._api.run import Run
from otel_budget._calls.scope import LINK, surroundings
from otel_budget._calls.state import state
from otel_budget._config import values
from otel_budget._config.limits import LimitOptions
from otel_budget._config.prices import PriceOption
from otel_budget._telemetry.trace_files.exporter import FileSpanExporter
from otel_budget._testing import logged
from otel_budget._testing.files import session_files
from otel_budget._testing.turns import Turn, costs_of, turn_table
from otel_budget._testing.usage import read_token_usage
from otel_budget._usage import Charge
from otel_budget._util.money import format_usd, to_usd
from otel_budget._util.text import counted, printable


class Session(Run):
    """A run that keeps its turns. Its assertions work inside the block and after it, and pass exactly at the limit."""

    def __init__(
        self, name: str | None, limits: Mapping[str, Any], attributes: Mapping[str, Any], trace_dir: Path | None = None
    ) -> None:
        self._settled: list[Turn] = []
        exporter = FileSpanExporter(trace_dir, name or "session") if trace_dir else None  # may raise, so first
        if exporter:
            state.providers.attach(session_files)
        super().__init__(name, limits, attributes, listener=self._note)
        if trace_dir and exporter:
            session_files.add(self._scope, self._budget.span, trace_dir, exporter)

    def log_llm_call(
        self,
        response_text: str | None = None,
        tool_calls: Sequence[Any] | None = None,
        *,
        model: str | None = None,
        token_usage: object = None,
    ) -> None:
        """Count a call that the hooks do not see as a turn. If it passes a limit, it is counted and then raises.

        `token_usage` has `prompt_tokens` and `completion_tokens`, or `input_tokens` and `output_tokens`,
        or is an SDK's usage object.
        """
        __tracebackhide__ = True
        reply = read_token_usage(token_usage)
        logged.add_answer(reply, response_text, tool_calls or ())
        with self._inside():
            logged.log_call("unknown" if model is None else values.text("model", model), reply)

    def log_tool_result(
        self, name: str, result: Any = None, *, arguments: Any = None, call_id: str | None = None
    ) -> None:
        """Add an `execute_tool` span. The arguments and the result are on it only if content capture is on."""
        with self._inside():
            logged.log_tool(values.text("name", name), result, arguments, call_id)

    def assert_total_tokens_under(self, n: int, allow_missing: bool = True) -> None:
        """A turn with no usage counts as zero, or with `allow_missing=False` fails the assertion."""
        __tracebackhide__ = True
        most, turns = values.number("n", n), self._turns()
        total = sum(turn.input + turn.output for turn in turns)
        missing = sum(not turn.has_usage or turn.estimated for turn in turns)
        if total > most:
            raise self._failure(f"used {total:,} tokens, more than the {n:,} allowed", turns)
        if _none_counted(turns, [turn.has_usage for turn in turns]):
            raise self._failure("has no turn with usage, so its tokens cannot be counted", turns)
        if missing and not allow_missing:
            raise self._failure(f"has {counted(missing, 'turn')} with no reported usage", turns)

    def assert_cost_under(
        self, usd: float, model_costs: Mapping[str, PriceOption] | None = None, allow_unpriced: bool = True
    ) -> None:
        """`model_costs` is in USD per million tokens, matched by longest prefix. Without it the normal prices apply.

        A turn with no price warns and is skipped, or with `allow_unpriced=False` fails the assertion.
        """
        __tracebackhide__ = True
        most, turns = values.money("usd", usd), self._turns()
        costs = costs_of(turns, model_costs)
        total = sum(filter(None, costs))
        skipped = [turn for turn, cost in zip(turns, costs, strict=True) if cost is None and not turn.failed]
        causes = ", ".join(dict.fromkeys(f"{t.model!r} has no {'price' if t.has_usage else 'usage'}" for t in skipped))
        unknown = f"has {counted(len(skipped), 'turn')} of unknown cost ({causes})"
        if total > most:
            raise self._failure(f"cost {_dollars(total)}, more than the {_dollars(most)} allowed", turns, costs)
        if _none_counted(turns, [cost is not None for cost in costs]):
            raise self._failure(f"has no turn that can be priced ({causes or 'every call failed'})", turns, costs)
        if skipped and not allow_unpriced:
            raise self._failure(unknown, turns, costs)
        if skipped:
            warnings.warn(f"Session {self.name!r} {unknown}, which the total leaves out.", stacklevel=2)

    def assert_max_turns(self, n: int) -> None:
        """A turn is a generation request that was sent or logged, whatever its result."""
        __tracebackhide__ = True
        used = self.usage.model_calls
        if used > values.count("n", n):
            raise self._failure(f"took {counted(used, 'turn')}, more than the {n:,} allowed", self._turns())

    def _note(self, charges: Sequence[Charge], tools: Sequence[str], turns: int) -> None:
        if charges or turns:
            self._settled.append(Turn(tuple(charges), tuple(tools), bool(turns)))

    def _turns(self) -> list[Turn]:
        turns = list(self._settled)
        return turns + [Turn((), open=True)] * (self.usage.model_calls - sum(turn.is_turn for turn in turns))

    def _table(self, turns: Sequence[Turn], costs: Sequence[int | None] | None = None) -> str:
        return turn_table(turns, costs or costs_of(turns), by_cost=costs is not None)

    def _failure(self, what: str, turns: Sequence[Turn], costs: Sequence[int | None] | None = None) -> AssertionError:
        return AssertionError(printable(f"Session {self.name!r} {what}.") + f"\n\n{self._table(turns, costs)}")

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """A step belongs to this session wherever it is logged from, and to any run inside it that is current."""
        if self._scope.ended:
            raise RuntimeError(f"Session {self.name!r} has ended. Log calls and results inside its `with` block.")
        runs, _ = surroundings()
        token = None if runs is not None and self._budget in runs.budgets else LINK.set(self._link)
        try:
            yield
        finally:
            if token is not None:
                LINK.reset(token)


def _none_counted(turns: Sequence[Turn], known: Sequence[bool]) -> bool:
    """A priced embedding or tool says nothing of the turns beside it."""
    of_turns = [is_known for turn, is_known in zip(turns, known, strict=True) if turn.is_turn] or known
    return bool(of_turns) and not any(of_turns)


def _dollars(nanos: int) -> str:
    """Exact, so that a total never looks equal to a limit that it passed."""
    return format_usd(to_usd(nanos), 9)


class SessionBlock(RunBlock):
    def __init__(
        self, name: str, trace_dir: Path | None, attributes: Mapping[str, Any] | None, limits: Mapping[str, Any]
    ) -> None:
        super().__init__(values.text("name", name), attributes, limits)
        self._trace_dir = trace_dir

    def __enter__(self) -> Session:
        return cast("Session", self._enter(sys._getframe(1)))

    async def __aenter__(self) -> Session:
        return cast("Session", self._enter(sys._getframe(1)))

    def _open(self) -> Session:
        return Session(self._name, self._limits, self._attributes, self._trace_dir)


class AmbientSession:
    """The run of all code that is in no other, whichever event loop or thread a test's context misses."""

    def __init__(self, block: SessionBlock) -> None:
        self.session = block._open()
        self.budget = self.session._budget
        self._outer, state.ambient = state.ambient, self.session._link

    def table(self) -> str:
        turns = self.session._turns()
        return self.session._table(turns) if turns else ""

    def close(self) -> None:
        """Does not raise for a limit that was passed: whoever opened it judges that."""
        state.ambient = self._outer
        self.budget.raised = self.session._scope.budgets[0].raised = True
        self.session._close(None)


def session(
    name: str,
    trace_dir: str | os.PathLike[str] | None = None,
    *,
    attributes: Mapping[str, Any] | None = None,
    **limits: Unpack[LimitOptions],
) -> SessionBlock:
    """A run for a test, as `with` or `async with`. It records SDK calls by itself, and takes calls logged by hand.

    Its spans also go to files in `trace_dir`. The limits are those of `budget()`.
    """
    return SessionBlock(name, values.optional(values.path)("trace_dir", trace_dir), attributes, limits)
