"""Work that goes on at the provider after its request is answered, and the later requests that show its usage."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

from opentelemetry.trace import INVALID_SPAN

from otel_budget._budgets import ledger
from otel_budget._budgets.budget import Demand, Hold
from otel_budget._budgets.stores.store import JOB_SECONDS, Amount
from otel_budget._calls import accounting, thresholds
from otel_budget._calls.call import Call
from otel_budget._calls.deferred.batch_size import measured_files
from otel_budget._calls.pricing import GUESSED_RATES
from otel_budget._calls.sizing import Sizing
from otel_budget._calls.state import state
from otel_budget._calls.streams.reader import Tap
from otel_budget._formats.api import Api
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import as_object
from otel_budget._formats.responses import STORED_RESPONSE
from otel_budget._usage import Charge
from otel_budget._util.background import after_fork, fork_safe_lock, garbage
from otel_budget._util.faults import guard
from otel_budget._util.recent import Recent

_MOST_PENDING = 10_000
_WRAPPED_ID = re.compile(r"litellm:custom_llm_provider:[^;]*;model_id:[^;]*;response_id:([^;]+)")

pending: dict[str, Deferred] = {}  # by the provider's id, oldest first
charged_lines: Recent[str, int] = Recent(100_000)  # of each batch's results
batch_of_file: Recent[str, str] = Recent()  # by the id of its results
_concluded: Recent[str, Amount] = Recent()  # what the quota stores have been told of each job
_charged_at: Recent[str, float] = Recent(100_000)  # by the id of a response
lock = fork_safe_lock()


def inner_id(response_id: str) -> str:
    """A litellm proxy wraps the provider's id with its routing. Clients send back either, so work goes by the inner."""
    try:
        found = _WRAPPED_ID.fullmatch(base64.b64decode(response_id.removeprefix("resp_")).decode())
    except ValueError:
        return response_id
    return found[1] if found else response_id


class Deferred(Call):
    """Keeps its hold until a `Fetch` sees the usage, which gets a second span. If none does, it is estimated.

    Its hold on quotas moves to the provider's id, where any process can replace it by the real amount.
    """

    results_api: Api = STORED_RESPONSE
    _waiting: Tap | None = None

    def finish(self, error: BaseException | None = None) -> None:
        garbage.run_safely(self._wait_or_finish, error)

    def conclude(self, billed: bool = True) -> None:
        if self._waiting is not None:
            self.answered, self._in_flight = billed, False
            self._waiting.end()

    def _wait_or_finish(self, error: BaseException | None) -> None:
        key = self.reply.id and inner_id(self.reply.id)
        if self._waiting is not None and self.answered:
            self._open_second_span()
        if self.answered and key is not None:
            if _charged_at.get(key, 0) > self._sent_at:  # a poll got there before the stream did
                self.answered = self._in_flight = False
                self._hand_over_quotas(key)
                if (amount := _concluded.get(key)) is not None:
                    _tell_stores(self, key, amount)
            elif self._waiting is None and not self.reply.finish_reasons:
                self._wait(key, error)
                return
            else:
                _charged_at.put(key, perf_counter())
        if key is not None and pending.get(key) is self:
            pending.pop(key, None)
        super().finish(error)

    def _report(self, error: BaseException | None, tools: tuple[str, ...]) -> None:
        if self._waiting is None or self.answered:  # or else there is no second span
            super()._report(error, tools)

    def _wait(self, key: str, error: BaseException | None) -> None:
        with guard("recording a call"):
            self._report(error, ())
            self.span.end()
        self.span, self.charges = INVALID_SPAN, []  # those of tries that timed out are settled
        _concluded.pop(key, None)
        self._hand_over_quotas(key)
        self._drop_prompt()
        self._waiting = Tap(self, self)  # nobody reads it, so no call waits for it; and it ends at exit
        if (earlier := pending.pop(key, None)) is not None:  # a replayed cassette gives the same id again
            earlier.conclude(billed=False)
        pending[key] = self
        _give_up_on_old()

    def _hand_over_quotas(self, key: str) -> None:
        reservations, self.admission.reservations = self.admission.reservations, ()
        for reservation in reservations:
            reservation.defer(
                key, lambda budget, amount: thresholds.announce_for_quota(self.scope, self.span, budget, amount)
            )

    def _drop_prompt(self) -> None:
        """The work may run for a day, and an estimate needs only the size."""
        with guard("measuring a request"):
            whole = self.admission.sizing
            bare = Sizing(whole.api, whole.endpoint, replace(whole.request, body={}))
            bare.careful_input = whole.measure()
            self.admission.sizing, self.document = bare, None

    def _open_second_span(self) -> None:
        sent_at = self._sent_at
        self.api = self.admission.sizing.api = self.results_api
        self._start()
        self._sent_at, self.streaming, self.first_output = sent_at, False, None


class Fetch(Call):
    """A request for results. It is free, so it is never run or refused: a hook only shows it the response."""

    def note_output(self) -> None:
        pass

    def finish(self, error: BaseException | None = None) -> None:
        garbage.run_safely(self._account)

    def account(self) -> None:
        raise NotImplementedError

    def charge_here(self, model: str) -> None:
        """For work that another process submitted. Quotas are left out: the submitter's already hold it."""
        admission = self.admission
        admission.sizing.request.model = model
        admission.cost_limit = accounting.has_cost_limit(admission.budgets, accounting.reservations_for(self.scope))
        hold = ledger.reserve(admission.budgets, (), Demand(turns=0), None)
        assert isinstance(hold, Hold)
        admission.hold = hold
        self._start()
        super().finish()

    def _account(self) -> None:
        with guard("charging for results"):
            self.account()


class ResponseFetch(Fetch):
    """Polls, resumes or cancels a response."""

    def __init__(self, endpoint: Endpoint, response_id: str, stream: bool, is_async: bool) -> None:
        super().__init__(STORED_RESPONSE, endpoint, {"stream": stream}, is_async)
        self._id = inner_id(response_id)

    @property
    def lowered(self) -> bool:
        job = pending.get(self._id)
        return job is not None and job.lowered

    def account(self) -> None:
        reply = self.reply
        if not reply.finish_reasons:
            return
        if (job := pending.pop(self._id, None)) is not None:
            if reply.final or reply.error:  # or else it was cancelled, and is estimated from the time that it ran
                job.reply = reply
            job.conclude()
            self.stop = job.stop
            if job.charges:
                conclude_quotas(self, self._id, job.charges)
            return
        # Any other stored response was charged when it was made. Only a background one can be streamed again.
        in_background = self.asked.stream or as_object(self.document).get("background") is True
        if in_background and reply.final and _claim(self._id):
            self.charge_here(reply.model or "")
            if self.charges:
                conclude_quotas(self, self._id, self.charges)


def conclude_quotas(fetch: Call, key: str, charges: Sequence[Charge]) -> None:
    """`charges` are all that the job used. They replace its hold on the quotas that it was submitted under, if any."""
    quota_sets = state.quota_sets()
    if quota_sets and key not in _concluded:
        guess = any(rule.limits.max_cost is not None for quota_set in quota_sets for rule in quota_set.rules)
        amount = Amount(
            sum(GUESSED_RATES.cost(one.tokens) if guess and one.source is None else one.cost for one in charges),
            sum(one.tokens.input + one.tokens.output for one in charges),
        )
        _concluded.put(key, amount)
        _tell_stores(fetch, key, amount)


def _tell_stores(call: Call, key: str, amount: Amount) -> None:
    scope = call.scope
    for quota_set in state.quota_sets():
        quota_set.conclude(
            key, amount, lambda budget: thresholds.announce_for_quota(scope, INVALID_SPAN, budget, amount)
        )


def forget() -> None:
    for job in list(pending.values()):
        job.conclude()
    for memory in (pending, charged_lines, batch_of_file, measured_files, _concluded, _charged_at):
        memory.clear()


def _claim(key: str) -> bool:
    with lock:
        first = key not in _charged_at
        _charged_at.put(key, perf_counter())
    return first


def _give_up_on_old() -> None:
    while True:
        try:
            key, job = next(iter(pending.items()))
        except (StopIteration, RuntimeError):  # another thread changed it, and the next submission will look again
            return
        if len(pending) <= _MOST_PENDING and perf_counter() - job._sent_at < JOB_SECONDS:
            return
        pending.pop(key, None)
        job.conclude()


after_fork(pending.clear)
