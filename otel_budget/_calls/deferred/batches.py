"""A batch is held when it is submitted, and charged at batch rates when its usage is first seen."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator

from otel_budget._budgets import refusals
from otel_budget._budgets.budget import Budget, Demand, Hold
from otel_budget._calls import accounting, bill
from otel_budget._calls.admission import Admission
from otel_budget._calls.call import Call
from otel_budget._calls.deferred.batch_size import WorstCase, measured_files
from otel_budget._calls.deferred.jobs import (
    Deferred,
    Fetch,
    batch_of_file,
    charged_lines,
    conclude_quotas,
    lock,
    pending,
)
from otel_budget._calls.edits import Edits
from otel_budget._calls.pricing import GUESSED_RATES, charge_for
from otel_budget._calls.state import state
from otel_budget._calls.streams.lines import Lines
from otel_budget._calls.streams.reader import Tap
from otel_budget._errors import ErrorUnpriced
from otel_budget._formats.api import Api, Reply
from otel_budget._formats.batches import BATCH_RATES, BATCH_RESULTS, BATCHES
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import Json, as_object, as_objects, as_text, parse_json
from otel_budget._formats.messages import MESSAGES
from otel_budget._usage import Charge, Tokens
from otel_budget._util.faults import report_fault

_ALL = sys.maxsize


class _BatchAdmission(Admission):
    """A batch cannot be lowered to fit, so it holds its worst case or is refused."""

    body: Json
    _worst: WorstCase | None = None

    def _demand(self, turns: int) -> Demand:
        self.rates = GUESSED_RATES  # each request has its own; with none here, the batch would count as unpriced
        if not self.reserves:
            return Demand("a batch", turns)
        if (worst := self._worst or self._measure()) is not None:
            self._worst = worst
            return worst.demand(turns, rough=self.sizing.careful_input is None)
        if (allowance := state.prices.find(self.sizing.endpoint.url, BATCHES.operation)) is not None:
            return Demand("a batch", turns, input_cost=allowance.cost(Tokens()))
        for budget in self.limited():
            if budget.limits.reserves and not budget.limits.dry_run:
                raise self._stop(budget, _unmeasured_error(budget, self._file_id()))
        return Demand("a batch", turns)

    def _file_id(self) -> str:
        return as_text(self.body.get("input_file_id")) or ""

    def _measure(self) -> WorstCase | None:
        if "requests" not in self.body:
            return measured_files.get(self._file_id())
        worst = WorstCase(self.sizing.endpoint)
        for params in BATCHES.requests_in(self.body):
            worst.add(MESSAGES, params)
        return worst


class Submission(Deferred):
    """If its results are never seen here its runs are charged nothing, since the run that reads them is."""

    results_api = BATCH_RESULTS
    admission: _BatchAdmission

    def __init__(self, api: Api, endpoint: Endpoint, body: Json, is_async: bool, *, editable: bool = False) -> None:
        super().__init__(api, endpoint, body, is_async, editable=False)
        plain = self.admission
        self.admission = _BatchAdmission(api, endpoint, plain.sizing.request, self.scope, self._parent, is_async)
        self.admission.body, self.admission.may_wait = body, plain.may_wait
        self.asked.model = ""
        self.edits = Edits(self.admission)

    def finish(self, error: BaseException | None = None) -> None:
        self.admission.body = {}
        if self._waiting is not None:
            self.answered = bool(self.charges)
            self.asked.model = self.charges[0].model if self.charges else ""
        super().finish(error)

    def _settle(self, hold: Hold, billed: bool, tools: tuple[str, ...]) -> None:
        charges = []
        if self._waiting is not None:
            charges = self.charges
        elif billed and (hold.cost or hold.tokens):  # it may be running, under an id that we never learnt
            charges = [bill.worst_case(self.admission, hold)]
            self.charges += charges
        provider = self.admission.sizing.endpoint.provider
        accounting.settle(self.scope, hold, self.admission.reservations, charges, provider, self.span)


class BatchFetch(Fetch):
    """Sees a batch's totals, or the lines of its results or requests. `key` is the id in the path."""

    whole = True  # the lines so far tell all that the batch used
    read_to_end = False

    def __init__(self, endpoint: Endpoint, key: str, is_async: bool, *, lines: bool) -> None:
        super().__init__(BATCH_RESULTS, endpoint, {"stream": lines}, is_async)
        self._key, self._endpoint = key, endpoint
        self._batch = batch_of_file.get(key, key)
        self._limited = (
            accounting.has_cost_limit(self.admission.budgets, accounting.reservations_for(self.scope)) is not None
        )
        self._total: list[Charge] = []  # of every line, whereas `charges` leaves out those that were read before
        self._requests: WorstCase | None = None

    def read_line(self, number: int, text: bytes) -> bool:
        """Returns whether the next line is worth reading."""
        if number == 1 and (b'"custom_id"' not in text or charged_lines.get(self._key) == _ALL):
            return False
        line = as_object(parse_json(text))
        if "body" in line:
            self._requests = self._requests or WorstCase(self._endpoint)
            self._requests.add_line(line)
        elif self._requests is None:
            charges = list(self._price(self._batch, BATCHES.read_result(line), 1))
            self.whole = self.whole and (bool(charges) or not BATCHES.succeeded(line))
            _add(self._total, charges)
            if _take_lines(self._key, number - 1, number):
                _add(self.charges, charges)
        return True

    def account(self) -> None:
        document = as_object(self.document)
        ended = self.read_to_end and self.whole
        if self._requests is not None:
            if ended:
                self._requests.remember(self._key)
        elif self.asked.stream:
            if ended:
                charged_lines.put(self._key, _ALL)
                conclude_quotas(self, self._batch, self._total)
            self._charge(self._batch, ended)
        elif self._key:
            self._read_status(self._key, document, listed=False)
        for batch in as_objects(document.get("data")):
            self._read_status(as_text(batch.get("id")) or "", batch, listed=True)

    def _settle(self, hold: Hold, billed: bool, tools: tuple[str, ...]) -> None:
        accounting.settle(self.scope, hold, (), self.charges, self._endpoint.provider, self.span)

    def _read_status(self, key: str, batch: Json, listed: bool) -> None:
        if not BATCHES.has_ended(batch):
            return
        results = as_text(batch.get("output_file_id")) or key
        totals, requests = BATCHES.read_totals(batch)
        stated = totals.tokens is not None and totals.tokens.input > 0
        batch_of_file.put(results, key)
        charges = list(self._price(key, totals, requests)) if stated else []
        if known := stated or BATCHES.did_nothing(batch):
            conclude_quotas(self, key, charges)
        if listed and key not in pending:  # a list has every batch there ever was
            return
        if stated and _take_lines(results, 0, _ALL):
            self.charges = charges
        self._charge(key, (known and results == key) or charged_lines.get(results) == _ALL)

    def _charge(self, key: str, ended: bool) -> None:
        """The runs that submitted the batch pay. If those are in another process, the reader's do."""
        if (job := pending.pop(key, None) if ended else pending.get(key)) is not None:
            with lock:
                _add(job.charges, self.charges)
            self.charges = []
            if ended:
                job.conclude()
        elif self.charges:
            self.charge_here(self.charges[0].model)

    def _price(self, key: str, reply: Reply, requests: int) -> Iterator[Charge]:
        job = pending.get(key)
        limited = self._limited if job is None else job.admission.cost_limit is not None
        used: list[tuple[str, Tokens]] = [(reply.model or "", reply.tokens)] if reply.tokens else []
        for model, tokens in (*used, *reply.other_models):
            rates = state.prices.find(self._endpoint.url, model, reply.variant or BATCH_RATES)
            charge = charge_for(model, tokens, rates, reply.cost, cost_limited=limited)
            if rates is not None and requests > 1:  # the dearer tiers are for one long prompt, not for a long batch
                tier = rates.tier(tokens.input // requests)
                charge.cost, charge.cache_savings = tier.cost(tokens), tier.cache_savings(tokens)
            yield charge


class ResultsTap(Tap):
    """Any file may be downloaded this way, so it stops reading one that does not begin as a batch's does."""

    def __init__(self, call: Call, owner: object) -> None:
        super().__init__(call, owner)
        assert isinstance(call, BatchFetch)
        self._fetch, self._lines, self._number = call, Lines(), 0
        self._wanted = True

    def feed(self, item: bytes) -> Iterable[bytes]:
        if not self.position and item:
            self._wanted = item.startswith((b"{", b"\xef"))  # the latter begins a byte order mark
        self.position += len(item)
        if self._wanted:
            self._read(self._lines.split(item))
        return (item,)

    def drain(self) -> Iterable[bytes]:
        if self._wanted:
            self._read([self._lines.rest()])
        self._fetch.read_to_end = self._wanted or not self.position
        return ()

    def _read(self, lines: Iterable[bytes]) -> None:
        try:
            for line in lines:
                self._number += 1
                self._wanted = self._fetch.read_line(self._number, line)
                if not self._wanted:
                    break
        except Exception as fault:
            self._wanted = False
            report_fault("reading a batch's results", fault)


def _unmeasured_error(budget: Budget, file_id: str) -> ErrorUnpriced:
    text = (
        f"Refused a batch: this process has not measured its requests, so the limit of {refusals.describe(budget)}"
        f" cannot bind. Upload the file here, or read it first with client.files.content({file_id!r})."
        " If that is not possible, or the requests have no price, state what a batch should hold, here $5:"
        ' instrument(prices={"batch": {"input": 0, "output": 0, "requests_per_1k": 5000}}).'
    )
    quota = {"quota": budget.name, "key": budget.quota_key} if budget.kind == "quota" else {}
    return ErrorUnpriced(text, usage=budget.usage(), budget=budget.kind, model=BATCHES.operation, **quota)


def _add(totals: list[Charge], charges: Iterable[Charge]) -> None:
    """Keeps one charge for each model."""
    for charge in charges:
        total = next((known for known in totals if known.model == charge.model), None)
        if total is None:
            totals.append(total := Charge(charge.model, Tokens(), 0, charge.source, charge.unpriced))
        total.cost += charge.cost
        total.cache_savings += charge.cache_savings
        total.tokens.add(charge.tokens)


def _take_lines(key: str, start: int, end: int) -> bool:
    """Whether the lines after `start` are yet to be charged. If so, the caller now charges those up to `end`."""
    with lock:
        if charged_lines.get(key, 0) != start:
            return False
        charged_lines.put(key, end)
        return True
