"""Gets one request past its budgets: holds its worst case, waits, edits it to fit, or refuses it."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from threading import get_ident

from opentelemetry.trace import Span

from otel_budget._budgets import ledger, refusals
from otel_budget._budgets.budget import Budget, Demand, Hold
from otel_budget._budgets.decision import CROWDED_OUTPUT, Measure, Refuse, Wait, would_refuse
from otel_budget._budgets.quotas.reservation import QuotaReservation
from otel_budget._budgets.wait_queue import Waiter, WaitQueue
from otel_budget._calls import accounting
from otel_budget._calls.scope import Scope
from otel_budget._calls.sizing import Sizing
from otel_budget._calls.state import state
from otel_budget._calls.thresholds import past_cost_threshold
from otel_budget._errors import ErrorAgent
from otel_budget._formats.api import Api, Request
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import Json
from otel_budget._prices.rates import Rates
from otel_budget._util.background import garbage
from otel_budget._util.faults import log_once
from otel_budget._util.sync import current_worker, running_loop

_TOO_SHORT = 1_024  # with a cheaper model at hand, an answer held to less than this does not fit
_PATIENCE_SECONDS = 1.0

Obstacle = tuple[Budget, WaitQueue]


class Admission:
    hold: Hold | None = None
    rates: Rates | None = None  # what the hold was priced at
    cost_limit: Budget | None = None
    reservations: Sequence[QuotaReservation] = ()
    maximum: int | None = None  # what we put on the request, if anything
    asked_model: str | None = None  # the model before a fallback
    waited = 0.0
    reserves = False
    may_wait = True

    def __init__(self, api: Api, endpoint: Endpoint, request: Request, scope: Scope, parent: Span, is_async: bool):
        self.sizing = Sizing(api, endpoint, request)
        self.budgets = (*scope.budgets, state.process)
        self.model_edits: Json = {}
        self.editable = state.settings.edit_requests and request.editable
        self._scope, self._parent, self._is_async = scope, parent, is_async

    async def admit(self, turns: int) -> None:
        """Sets `hold`, or raises an `ErrorAgent` with nothing held."""
        self.hold = None
        self._prepare()
        try:
            obstacle = await self._try(turns)
            if obstacle is not None:
                await self._wait(obstacle, turns)
        except BaseException:
            self.give_back()
            raise

    def give_back(self) -> None:
        """For a request that will not be sent after all."""
        if self.hold is not None:
            ledger.settle(self.hold, (), sent=False)
            self.end_probe()
        for reservation in self.reservations:
            reservation.cancel()

    def limited(self) -> Sequence[Budget]:
        return accounting.with_quotas(self._enforced, self.reservations)

    def end_probe(self) -> None:
        profile = self.sizing.profile
        if profile.probe is not None and profile.probe is self.hold:
            profile.probe = None
            profile.line.wake()

    def _prepare(self) -> None:
        self._enforced: list[Budget] = []
        self._rehearsed: list[Budget] = []
        for budget in self.budgets:
            limits = budget.limits
            if limits.binds:
                (self._rehearsed if limits.dry_run else self._enforced).append(budget)
                self.reserves = self.reserves or limits.reserves
                if budget.inherited and not limits.dry_run:
                    raise self._stop(budget, refusals.forked_error(budget, self.sizing.request.model))
        if state.quotas is not None or state.guards:
            self.reservations = reservations = []
            for reservation in accounting.reservations_for(self._scope):
                if reservation.missing is not None:
                    error = self._stop(None, reservation.missing, reservation.dry_run)
                    if not reservation.dry_run:
                        raise error
                if reservation.budgets:
                    reservations.append(reservation)
                    self.reserves = True
        if self.reserves:
            self.cost_limit = accounting.has_cost_limit(self._enforced, self.reservations)

    async def _wait(self, obstacle: Obstacle | None, turns: int) -> None:
        waiter, most = Waiter(self._is_async), state.settings.max_wait
        began = moved = time.monotonic()
        seen = None
        message = "A call waits while calls in flight hold its budget. max_output_tokens lets more run at once."
        log_once("wait", message, level=logging.WARNING if self.sizing.request.max_output is None else logging.INFO)
        try:
            while obstacle is not None:
                budget, line = obstacle
                now = time.monotonic()
                progress = line, budget.cost, budget.tokens, budget.held_cost, budget.held_tokens
                if progress != seen:
                    seen, moved = progress, now
                if now - moved >= most:
                    raise self._stop(budget, refusals.busy_error(budget, self.sizing.request.model, most))
                await waiter.wait_in(line, moved + most - now)
                if self.reservations:
                    self._prepare()  # the balances are stale, and the window may have turned
                obstacle = await self._try(turns, impatient=time.monotonic() - began > _PATIENCE_SECONDS)
        finally:
            waiter.leave()
            self.waited += time.monotonic() - began

    async def _try(self, turns: int, impatient: bool = False) -> Obstacle | None:
        """Returns what to wait for, or None once the call holds."""
        loop = running_loop()
        may_wait = self.may_wait and (self._is_async or loop is None)
        worker = (get_ident() if loop is None else current_worker()) if may_wait else None
        while True:
            budgets = self._enforced
            for reservation in self.reservations:
                if reservation.answered and not reservation.dry_run:
                    budgets = [*budgets, *reservation.budgets]
            if self._scope.policy.fallback and self._would_fall_back(budgets) and self._fall_back():
                continue
            demand = self._demand(turns)
            if impatient:
                demand = replace(demand, impatient=True)
            probing = self.rates is None and self.cost_limit is not None
            if probing and (obstacle := self._price_unknown(worker)) is not None:
                return obstacle
            if self._rehearsed and not self._rehearse(self._rehearsed, demand):
                continue
            verdict = ledger.reserve(self.budgets, budgets, demand, worker)
            if isinstance(verdict, Hold):
                self.hold = verdict
                if self._is_async:
                    verdict.loop = loop
                    garbage.start()  # a task that is dropped ends its call in a finalizer
                if (verdict.tight or probing or self.reservations) and not await self._confirm(
                    verdict, demand, probing
                ):
                    continue
                if verdict.tight is not None:
                    self.maximum = verdict.output
                return None
            if isinstance(verdict, Wait):
                return verdict.budget, verdict.budget.line
            if isinstance(verdict, Measure):
                self.sizing.measure()
            elif verdict.setting != "max_cost" or not self._fall_back():
                raise self._stop(verdict.budget, self._refusal(verdict, demand))

    def _demand(self, turns: int) -> Demand:
        sizing, policy = self.sizing, self._scope.policy
        request = sizing.request
        lowerable = self.editable and request.lowerable
        stated, self.maximum = request.max_output, None
        if self.reserves or policy.max_output_tokens is not None or self.asked_model is not None:
            self.rates = sizing.rates()
            default = None if policy.dry_run else policy.max_output_tokens
            if lowerable and (default if stated is None else self.asked_model) is not None:
                most = stated or default or 0
                stated = self.maximum = min(most, sizing.model_maximum(self.rates) or most)
        if not self.reserves:
            return Demand(request.model, turns)
        return sizing.demand(self.rates, turns, stated, lowerable)

    async def _confirm(self, hold: Hold, demand: Demand, probing: bool) -> bool:
        """What is left to do once the local budgets hold. Returns False, with nothing held, to decide again."""
        short = hold.tight is not None and hold.tight_setting == "max_cost" and hold.output < _TOO_SHORT
        cramped = short and self._cheaper_model() is not None
        if not cramped and (not probing or self._become_probe(hold)) and await self._hold_quotas(hold, demand):
            return True
        ledger.settle(hold, (), sent=False)
        self.end_probe()
        for reservation in self.reservations:
            await reservation.withdraw(self._is_async)
        if cramped:
            self._fall_back()
        self.hold = None
        return False

    async def _hold_quotas(self, hold: Hold, demand: Demand) -> bool:
        for reservation in self.reservations:
            first_look = not reservation.answered
            try:
                if not await reservation.reserve(hold, self._is_async):
                    return False
            except ErrorAgent as error:
                raise self._stop(None, error) from error.__cause__
            if reservation.answered and reservation.dry_run:
                while not self._rehearse(reservation.budgets, demand):
                    demand = self._demand(demand.turns)
            elif reservation.answered and first_look:
                for quota in reservation.budgets:
                    if self._changes_things(quota, hold, demand):
                        return False
        return True

    def _changes_things(self, quota: Budget, hold: Hold, demand: Demand) -> bool:
        """Whether the call would have been decided otherwise, had this quota's balance been known."""
        return (
            quota.room(demand) < hold.output
            or (not demand.stated and demand.least_output <= CROWDED_OUTPUT < hold.output and quota.crowded())
            or (bool(self._scope.policy.fallback) and self._would_fall_back([quota]))
        )

    def _price_unknown(self, worker: int | None) -> Obstacle | None:
        """One call finds out what the model is, while the others wait."""
        assert self.cost_limit is not None
        profile = self.sizing.profile
        if profile.unpriced:
            raise self._stop(self.cost_limit, refusals.unpriced_error(self.cost_limit, self.sizing.request.model))
        self._probe_seen = probe = profile.probe
        if probe is not None and probe.open and worker is not None and probe.worth_waiting_for(worker):
            return self.cost_limit, profile.line
        return None

    def _become_probe(self, hold: Hold) -> bool:
        profile = self.sizing.profile
        with ledger.LOCK:
            if profile.probe is not self._probe_seen or profile.unpriced:
                return False
            profile.probe = hold
            return True

    def _rehearse(self, budgets: Sequence[Budget], demand: Demand) -> bool:
        """Record what a dry run would have refused. Returns False if the input must be measured first."""
        verdicts = [would_refuse(budget, demand) for budget in budgets]
        if any(isinstance(verdict, Measure) for verdict in verdicts):
            self.sizing.measure()
            return False
        refusal = next((verdict for verdict in verdicts if isinstance(verdict, Refuse)), None)
        if refusal is not None:
            self._stop(refusal.budget, self._refusal(refusal, demand), dry_run=True)
        if budgets is self._rehearsed:
            self._rehearsed = []
        return True

    def _cheaper_model(self) -> str | None:
        policy = self._scope.policy
        if not self.editable or policy.dry_run or self.sizing.endpoint.fixes_model:
            return None
        return policy.fallback.get(self.sizing.request.model)

    def _would_fall_back(self, budgets: Sequence[Budget]) -> bool:
        return self.asked_model is None and any(map(past_cost_threshold, budgets)) and self._cheaper_model() is not None

    def _fall_back(self) -> bool:
        model = self._cheaper_model()
        if model is not None:
            api, endpoint, request = self.sizing.api, self.sizing.endpoint, self.sizing.request
            self.asked_model = self.asked_model or request.model
            self.model_edits = api.with_model(model)
            self.sizing = Sizing(api, endpoint, api.read_request({**request.body, **self.model_edits}))
        return model is not None

    def _refusal(self, verdict: Refuse, demand: Demand) -> ErrorAgent:
        what = f"Refused a call to {demand.model}"
        if self.rates is None and verdict.setting == "max_cost":
            what += ", held at $15 and $75 a million tokens until prices= gives it a price"
        cost, tokens = demand.cost(verdict.output), demand.tokens(verdict.output)
        return refusals.limit_error(verdict.budget, verdict.setting, what, cost=cost, tokens=tokens)

    def _stop(self, budget: Budget | None, error: ErrorAgent, dry_run: bool = False) -> ErrorAgent:
        model = self.sizing.request.model
        return accounting.note_stop(self._scope, budget, error, self._parent, model, dry_run=dry_run)
