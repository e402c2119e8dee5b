"""One model call from start to end: reserve, send, settle."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from time import perf_counter
from typing import Any

from opentelemetry.trace import Span

from otel_budget._budgets import refusals
from otel_budget._budgets.budget import NOTHING_HELD, Budget
from otel_budget._budgets.hold import Hold, OpenReply
from otel_budget._calls import accounting, bill, charged_calls, failures, profiles, repeats, stops
from otel_budget._calls.admission import Admission
from otel_budget._calls.answer import Answer
from otel_budget._calls.edits import Edits
from otel_budget._calls.limit_effects import count_lowered, count_resend
from otel_budget._calls.scope import Scope
from otel_budget._calls.sizing import Sizing, output_seen
from otel_budget._calls.span import CallSpan
from otel_budget._calls.state import state
from otel_budget._errors import ErrorAgent
from otel_budget._formats.api import Reply
from otel_budget._formats.defaults import default_maximum
from otel_budget._formats.fields import NOTHING, Json
from otel_budget._formats.gemini import GEMINI
from otel_budget._telemetry import names
from otel_budget._usage import LineItem
from otel_budget._util.background import garbage
from otel_budget._util.faults import guard, report_fault
from otel_budget._util.money import to_usd


class Phase(Enum):
    """Where a call is. Every attempt after the first goes back to SENT."""

    NEW = auto()  # nothing has been sent
    SENT = auto()  # an attempt is in flight
    FAILED = auto()  # the attempt failed and is free: it never left, or got an error status
    LOST = auto()  # the attempt may have been billed, but no reply came
    ANSWERED = auto()  # a reply with a success status has begun to arrive
    ENDED = auto()


# The call whose request is being sent, for the layers below the one that opened it.
ACTIVE: ContextVar[Call | None] = ContextVar("otel_budget_call", default=None)


def never() -> bool:
    return False


class Call:
    """One turn or other paid request, with all the attempts that it takes. It has one span.

    `admit` comes before each attempt, and `finish` after the last. Each attempt has a hold of its own, which the next
    `admit` or `finish` settles. `attempts.send` drives all this for the hooks.
    """

    phase = Phase.NEW
    charged_call: charged_calls.ChargedCall | None = None
    sent_at = 0.0
    _resends = _retry_cost = 0

    def __init__(
        self, sizing: Sizing, scope: Scope, parent: Span, is_async: bool, can_edit: Callable[[], bool] = never
    ) -> None:
        self.scope, self.parent, self.is_async = scope, parent, is_async
        self.turns = sizing.api.turns
        self.admission = Admission(sizing, scope, parent, is_async, can_edit)
        self.edits = Edits(self.admission)
        self.answer = Answer(sizing.api)
        self.span = CallSpan(scope, parent)
        self.charges: list[LineItem] = []
        self._endings = itertools.count()

    @property
    def lowered(self) -> bool:
        """Whether a limit made this attempt's answer shorter than it could have been."""
        admission = self.admission
        if admission.tight is None:
            return False
        sizing = admission.sizing
        return admission.maximum != default_maximum(sizing.endpoint, sizing.request)

    async def admit(self, unchanged: bool = False) -> Json:
        """Hold the worst case of the next attempt, and return the fields to merge into its body.

        `unchanged` says that it will be sent just as the last one was. Raises an `ErrorAgent` if it may not go.
        """
        admission, is_first = self.admission, self.phase is Phase.NEW
        if not is_first:
            self._retry_cost += self._settle_discarded()
            self.phase = Phase.FAILED
        turns = self.turns if is_first else 0
        try:
            await (admission.admit_unchanged() if unchanged else admission.admit(turns))
            is_plain = admission.maximum is None and not admission.sizing.request.stream
            edits = admission.body_edits if is_plain else self.edits.current()
        except ErrorAgent:
            raise
        except Exception as fault:
            admission.give_back()
            refuse_if_limited(self.scope, admission.sizing.request.model, fault)
            admission.hold_nothing(turns)
            edits = NOTHING
        self.phase, self.sent_at = Phase.SENT, perf_counter()
        if is_first:
            self.start_span()
        else:
            self.answer = Answer(admission.sizing.api)
        self._prepare_answer()
        return edits

    def attempt_failed(self, error: BaseException) -> None:
        """For a layer below the hook, whose client may send the request again without a word."""
        if failures.may_be_billed(error):
            self.phase = Phase.LOST

    def attempt_answered(self, status: int) -> None:
        """The same. The reply counts as lost until it reaches the hook."""
        if 200 <= status < 300:
            self.phase = Phase.LOST

    def start_span(self) -> None:
        admission = self.admission
        request = admission.sizing.request
        with guard("starting a span"):
            attributes: dict[str, Any] = {} if admission.prediction is None else admission.prediction.attributes()
            if maximum := admission.maximum or (request.lowerable and request.max_output):
                attributes["gen_ai.request.max_tokens"] = maximum
            if admission.asked_model:
                attributes["otel_budget.fallback.from_model"] = admission.asked_model
            if not (self.turns and admission.sizing.api.turns):
                attributes[names.IS_TURN] = False
            self.span.start(admission.sizing, attributes)

    def follow(self, stream: OpenReply) -> None:
        self.phase, self.answer.streamed = Phase.ANSWERED, True
        if self.admission.hold is not None:
            self.admission.hold.reply = stream

    async def prepare_resend(self) -> bool:
        """If our maximum cut the answer and another attempt could do better, charge this one and return True."""
        admission = self.admission
        hold, tight, turn = admission.hold, admission.tight, admission.turn
        if hold is None or tight is None or not self._was_cut(self.answer.reply) or not admission.demand.is_repeatable:
            return False
        cost = self._settle_discarded()
        if (hold.is_share and self._more_room_is_left(hold.output)) or await self._is_allowed_more(tight, hold):
            admission.cut_at = hold.output
        elif turn is not None and not turn.is_last:  # what was kept back for the last turn is still there
            admission.make_last_turn(tight)
        else:
            return False
        self._resends += 1
        count_resend(self.scope, cost)
        with guard("recording a resend"):
            wasted = to_usd(sum(charge.cost for charge in self.charges) - self._retry_cost)
            self.span.span.set_attributes({"otel_budget.resends": self._resends, "otel_budget.resend.cost_usd": wasted})
        return True

    def finish(self, error: BaseException | None = None, charges: Sequence[LineItem] | None = None) -> None:
        """Settle and end the span, once. `charges` are for work whose cost is not read from its own reply."""
        try:
            if next(self._endings) == 0:
                garbage.run_safely(self._finish, error, charges)
        except BaseException:  # an interrupt, after which nobody will come back for the hold
            self._settle((), charges)
            raise

    def abandon(self) -> None:
        """Give the hold back, with no charge and no span. For deferred work that is charged elsewhere."""
        if next(self._endings) == 0:
            self._settle((), ())
            self.phase = Phase.ENDED

    def end_span(self, error: BaseException | None, tools: Sequence[str] = ()) -> None:
        admission = self.admission
        if admission.waited or admission.tight is not None or admission.turn is not None or self._resends:
            with guard("recording a call"):
                self.span.span.set_attributes(_effects_of_limits(admission))
            if admission.tight is not None:
                count_lowered(self.scope)
        if self._retry_cost:
            with guard("recording a retry"):
                self.span.span.set_attribute(names.RETRY_COST, to_usd(self._retry_cost))
        self.span.end(admission.sizing, self.answer, self.charges, tools, error)

    def _prepare_answer(self) -> None:
        answer, admission = self.answer, self.admission
        answer.needs_text = self.span.captured is not None
        cache = admission.sizing.request.continues
        if cache is not None and answer.api is GEMINI and cache not in profiles.reply_tokens:
            answer.reply.conversation = cache  # it was made elsewhere, so this reply is what tells its size
        if admission.sizing.request.stream:
            watches_repeats = repeats.are_watched(admission.budgets)
            answer.choices, answer.hides_usage = admission.sizing.request.choices, self.edits.asks_for_usage
            answer.outlives_reader = admission.sizing.endpoint.keeps_generating
            answer.needs_every_event = (
                answer.needs_text or watches_repeats or bool(self.scope.listeners or admission.turn)
            )
            if watches_repeats or self.lowered:
                answer.is_unacceptable = self._is_unacceptable

    def _is_unacceptable(self, reply: Reply) -> bool:
        return (reply.cut and self.lowered) or repeats.would_loop(self.admission.budgets, reply.tool_calls())

    def _finish(self, error: BaseException | None, charges: Sequence[LineItem] | None) -> None:
        answer, admission = self.answer, self.admission
        tools: tuple[str, ...] = ()
        try:
            if self.phase is Phase.NEW:
                admission.give_back()
                return
            if answer.reply.has_tool_calls and (not answer.streamed or answer.needs_every_event):
                tools = tuple([call.name for call in answer.reply.tool_calls()])
            self._settle(tools, charges)
            may_stop = answer.reply.cut or tools or admission.prediction is not None
            if may_stop and answer.stop is None and self.phase is Phase.ANSWERED:
                answer.stop = self._stop_for(answer.reply, bool(tools))
        finally:
            if admission.turn is not None:
                admission.turn.end(answer.reply)
            was_sent, self.phase = self.phase is not Phase.NEW, Phase.ENDED
            answer.is_unacceptable = answer.estimate_output = None  # a cycle would keep the prompt alive
            if was_sent:
                self.end_span(error, tools)

    def _settle(self, tools: tuple[str, ...], charges: Sequence[LineItem] | None = None) -> None:
        """Replace the hold of the latest attempt by its charges. If anything goes wrong, the hold itself is charged."""
        admission = self.admission
        hold, sizing = admission.hold, admission.sizing
        if hold is None or not hold.open:
            return
        try:
            length = None
            if charges is None and self.phase in (Phase.SENT, Phase.LOST, Phase.ANSWERED):
                charges, length = self._read_bill()
            self.charges += charges or ()
            provider, span = sizing.endpoint.provider, self.span.span
            accounting.settle(
                self.scope, admission, admission.reservations, charges or (), provider, span, answer=length, tools=tools
            )
        except BaseException as fault:
            accounting.settle_after_fault(self.scope, admission, admission.reservations, charges, sizing.request.model)
            if not isinstance(fault, Exception):
                raise
            report_fault("charging a call", fault)
        finally:
            if admission.rates is None:
                admission.end_probe()
        if self.edits.was_rejected and self.phase is Phase.ANSWERED:
            self.edits.accepted()

    def _settle_discarded(self) -> int:
        """Settle an attempt that another may follow, and return what it cost."""
        earlier = len(self.charges)
        self._settle(())
        return sum(charge.cost for charge in self.charges[earlier:])

    def _read_bill(self) -> tuple[list[LineItem], tuple[str, int] | None]:
        """The attempt's charges, and its model and the length of its answer if that tells of later ones."""
        admission, answer = self.admission, self.answer
        reply, sizing, seconds = answer.reply, admission.sizing, perf_counter() - self.sent_at
        assert admission.hold is not None
        if sizing.is_batch:  # it may be running, under an id that we never learnt
            return [accounting.worst_case("", admission.hold)] if admission.hold.cost else [], None
        if reply.final:
            seen = 0
        elif admission.reserves and sizing.endpoint.keeps_generating and not (reply.finish_reasons or reply.error):
            seen = admission.hold.output * sizing.request.choices
        else:
            seen = answer.estimate_output() if answer.estimate_output else output_seen(reply)
        charges = bill.charges_for(admission, admission.hold, reply, seen, seconds)
        self.charged_call = charged_calls.note_hooked(self.parent, self.span.span, reply.id, charges, self.scope)
        if not (reply.final or reply.cut) or not sizing.api.turns:
            return charges, None
        tokens, profile = charges[0].tokens, sizing.profile
        length, was_cut = tokens.output // sizing.request.choices, reply.cut and admission.tight is not None
        profile.answers.append((length, was_cut))
        profile.seconds, profile.uses_cache = seconds, tokens.cache_read > 0
        if tokens.cache_read or reply.continuation:
            sizing.remember(reply, tokens)
        return charges, None if was_cut and admission.hold.is_share else (sizing.request.model, length)

    def _was_cut(self, reply: Reply) -> bool:
        """A much shorter answer than our maximum was cut by something else, such as the model's context window."""
        if not reply.cut or not self.lowered:
            return False
        return reply.tokens is None or not reply.final or reply.tokens.output >= 0.9 * (self.admission.maximum or 0)

    def _more_room_is_left(self, output: int) -> bool:
        demand = self.admission.demand
        wanted = min(stops.clearly_more(output), demand.output)
        budgets = [budget for budget in self.admission.limited() if not budget.limits.dry_run]
        return all(budget.room(demand, NOTHING_HELD) >= wanted for budget in budgets)

    async def _is_allowed_more(self, budget: Budget, hold: Hold) -> bool:
        error = stops.cut_by_limit(budget, self.admission.demand, hold.output, hold.is_share)
        error.response = self.answer.document
        return await self.admission.ask_for_more(budget, error) and self._more_room_is_left(hold.output)

    def _stop_for(self, reply: Reply, asks_for_tools: bool) -> ErrorAgent | None:
        """The error to raise in place of a reply that has been paid for."""
        admission = self.admission
        hold, tight = admission.hold, admission.tight
        if hold is not None and tight is not None and self._was_cut(reply):
            if hold.is_share and self._more_room_is_left(hold.output):
                error = stops.cut_by_share(tight, admission.sizing.request, hold.output)
            else:
                error = stops.cut_by_limit(tight, admission.demand, hold.output, hold.is_share)
            return accounting.note_stop(self.scope, tight, error)
        if admission.prediction is not None:
            self._predict_cut(reply)
        return repeats.stop_for(self.scope, admission.budgets, reply.tool_calls()) if asks_for_tools else None

    def _predict_cut(self, reply: Reply) -> None:
        lowering = self.admission.prediction and self.admission.prediction.lowering
        if not lowering or lowering.tight is None or lowering.is_share or reply.tokens is None:
            return
        if reply.tokens.output > lowering.output * self.admission.sizing.request.choices:
            error = stops.cut_by_limit(lowering.tight, self.admission.demand, lowering.output, False)
            accounting.note_stop(self.scope, lowering.tight, error, dry_run=True)


def refuse_if_limited(scope: Scope, model: str, fault: Exception) -> None:
    """We failed to check a call. Under a limit that refuses it, and otherwise it is only logged."""
    report_fault("checking a call against its budgets", fault)
    if state.has_limits() or any(budget.limits.binds and not budget.limits.dry_run for budget in scope.budgets):
        raise accounting.note_stop(scope, None, refusals.fault_error(model, fault)) from fault


def _effects_of_limits(admission: Admission) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    if admission.waited:
        attributes["otel_budget.wait"] = admission.waited
    if admission.tight is not None:
        attributes["otel_budget.lowered"] = True
    if admission.turn is not None and admission.turn.is_last:
        attributes[names.WRAPPED_UP] = True
    if maximum := admission.maximum or admission.sizing.request.max_output:
        attributes["gen_ai.request.max_tokens"] = maximum
    return attributes
