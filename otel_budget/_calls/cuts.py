"""What follows when a maximum of ours cuts an answer: the call is sent again, or its caller gets an error."""

from __future__ import annotations

from otel_budget._budgets.budget import NOTHING_HELD, Budget
from otel_budget._budgets.hold import Hold
from otel_budget._calls import accounting, stops
from otel_budget._calls.admission import Admission
from otel_budget._calls.answer import Answer
from otel_budget._errors import ErrorAgent
from otel_budget._formats.api import Reply


def was_cut_by_us(admission: Admission, reply: Reply) -> bool:
    """Whether our maximum cut the answer. A much shorter one was cut by something else, such as the context window."""
    if not reply.cut or not admission.lowered:
        return False
    return reply.tokens is None or not reply.final or reply.tokens.output >= 0.9 * (admission.maximum or 0)


async def prepare_resend(admission: Admission, answer: Answer) -> bool:
    """Plan another attempt at an answer that we cut and have charged. Returns False if it could do no better."""
    hold, budget, turn = admission.hold, admission.lowered_by, admission.turn
    assert hold is not None and budget is not None
    was_only_a_share = hold.is_share and _more_room_is_left(admission, hold)
    if was_only_a_share or await _is_allowed_more(admission, answer, budget, hold):
        admission.cut_at = hold.output
    elif turn is not None and not turn.is_last:  # what was kept back for the last turn is still there
        admission.make_last_turn(budget)
    else:
        return False
    return True


def error_for_cut(admission: Admission, reply: Reply) -> ErrorAgent | None:
    """Return the error to raise in place of the reply, if our maximum cut it."""
    hold, budget = admission.hold, admission.lowered_by
    if hold is None or budget is None or not was_cut_by_us(admission, reply):
        return None
    if hold.is_share and _more_room_is_left(admission, hold):
        error = stops.cut_by_share(budget, admission.sizing.request, hold.output)
    else:
        error = stops.cut_by_limit(budget, admission.demand, hold.output, hold.is_share)
    return accounting.note_stop(admission.scope, budget, error)


def predict_cut(admission: Admission, reply: Reply) -> None:
    """In a dry run, record it if the maximum that we would have set would have cut this reply."""
    lowering = admission.prediction and admission.prediction.lowering
    if not lowering or lowering.lowered_by is None or lowering.is_share or reply.tokens is None:
        return
    if reply.tokens.output > lowering.output * admission.sizing.request.choices:
        error = stops.cut_by_limit(lowering.lowered_by, admission.demand, lowering.output, False)
        accounting.note_stop(admission.scope, lowering.lowered_by, error, dry_run=True)


def _more_room_is_left(admission: Admission, hold: Hold) -> bool:
    demand = admission.demand
    wanted = min(stops.clearly_more(hold.output), demand.output)
    budgets = [budget for budget in admission.limited() if not budget.limits.dry_run]
    return all(budget.room(demand, NOTHING_HELD) >= wanted for budget in budgets)


async def _is_allowed_more(admission: Admission, answer: Answer, budget: Budget, hold: Hold) -> bool:
    """Whether the `on_limit` function raises the limit by enough."""
    error = stops.cut_by_limit(budget, admission.demand, hold.output, hold.is_share)
    error.response = answer.document
    return await admission.ask_for_more(budget, error) and _more_room_is_left(admission, hold)
