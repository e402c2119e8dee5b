"""One model call from start to end: reserve, send, settle. Every SDK's hook drives one of these."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.trace import INVALID_SPAN, Span

from otel_budget._budgets import ledger, refusals
from otel_budget._budgets.budget import Activity, Hold
from otel_budget._calls import accounting, bill, charged_calls, failures, repeats
from otel_budget._calls import span as call_span
from otel_budget._calls.admission import Admission
from otel_budget._calls.edits import Edits
from otel_budget._calls.scope import here
from otel_budget._calls.sizing import output_seen
from otel_budget._calls.state import state
from otel_budget._errors import ErrorAgent
from otel_budget._formats.api import Api, Reply, Request
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import Json
from otel_budget._telemetry import names
from otel_budget._telemetry.call_metrics import record_calls
from otel_budget._usage import Charge
from otel_budget._util.background import garbage
from otel_budget._util.faults import guard, report_fault

# The call whose request is being sent, for hooks that sit deeper in an SDK.
ACTIVE: ContextVar[Call | None] = ContextVar("otel_budget_call", default=None)


class Call:
    """A hook builds one, and awaits `run`. For a sync SDK that never suspends, so `run_sync` can drive it.

    When the reply arrives, the hook gives it to `read`, or puts a `Tap` on it, which ends the call later.
    """

    span: Span = INVALID_SPAN
    answered = False  # a reply with a success status has arrived
    streaming = False  # a tap will end the call
    stop: ErrorAgent | None = None  # to raise in place of the reply
    first_output: float | None = None
    document: Any = None
    seen: Callable[[], int] | None = None  # the output so far, in tokens, where the reply's parts are not all of it
    charged_call: charged_calls.ChargedCall | None = None
    _in_flight = False
    _context: otel_context.Context | None = None
    _captured: dict[str, Any] | None = None

    def __init__(self, api: Api, endpoint: Endpoint, body: Json, is_async: bool, *, editable: bool = True) -> None:
        request = api.read_request(body)
        request.editable = editable
        self.api, self.is_async, self.turns = api, is_async, api.turns
        self.scope, self._parent = here()
        self.admission = Admission(api, endpoint, request, self.scope, self._parent, is_async)
        if (outer := ACTIVE.get()) is not None and outer._in_flight and not outer.answered:
            self.admission.may_wait = False  # made from inside another call, which could only end after this one
        self.edits = Edits(self.admission)
        self.reply = Reply()
        self.charges: list[Charge] = []
        self._endings = itertools.count()

    @property
    def asked(self) -> Request:
        """The request as read, with the cheaper model's name after a fallback."""
        return self.admission.sizing.request

    @property
    def captures(self) -> bool:
        return self._captured is not None

    @property
    def watches_repeats(self) -> bool:
        return any(budget.limits.max_repeats is not None for budget in self.admission.budgets)

    @property
    def wants_every_event(self) -> bool:
        return self.captures or bool(self.scope.listeners) or self.watches_repeats

    @property
    def lowered(self) -> bool:
        hold = self.admission.hold
        return hold is not None and hold.tight is not None and self.edits.maximum is not None

    async def run(self, send: Callable[[Json], Any], raw: bool = False) -> Any:
        """`send` takes the fields to merge into the body, and makes the SDK's call. Only limits add errors.

        `raw` says that its result is not yet the SDK's own object, so that an error carries the parsed reply instead.
        """
        try:
            admission = self.admission
            await admission.admit(self.turns)
            plain = admission.maximum is None and not admission.model_edits and not admission.sizing.request.stream
            edits = {} if plain else self.edits.current()
        except ErrorAgent:
            raise
        except Exception as fault:
            self.admission.give_back()
            report_fault("checking a call against its budgets", fault)
            return await send({}) if self.is_async else send({})
        self._start()
        active = ACTIVE.set(self)
        context = None if self._context is None else otel_context.attach(self._context)
        try:
            while True:
                try:
                    result = await send(edits) if self.is_async else send(edits)
                    break
                except Exception as error:
                    if self.answered or not self.edits.withdraw(error):
                        raise
                    edits = self.edits.current()
        except BaseException as error:
            self.finish(error)
            if self.stop is not None and isinstance(error, Exception):  # parse() failed on a reply that we cut
                self.stop.response = getattr(error, "completion", None) or self.document
                raise self.stop from error
            raise
        finally:
            try:
                ACTIVE.reset(active)
                if context is not None:
                    otel_context.detach(context)
            except ValueError:  # the coroutine was collected, in some other context
                pass
        if not self.streaming:
            self.finish()
        if self.stop is not None and not self.streaming:
            self.stop.response = self.document if raw else result
            raise self.stop
        return result

    def read(self, document: Any) -> None:
        """Take a whole reply, parsed. Anything but a JSON object is charged an estimate."""
        self.answered, self.document = True, document
        if type(document) is dict:
            self.reply.needs_text = self._captured is not None
            self.api.read_reply(document, self.reply)

    def follow(self, activity: Activity) -> None:
        """The reply is a stream, and whoever reads it will call `finish`."""
        self.answered = self.streaming = True
        if self.admission.hold is not None:
            self.admission.hold.activity = activity

    def note_output(self) -> None:
        self.first_output = perf_counter() - self._began

    async def before_retry(self, error: BaseException | None) -> bool:
        """The SDK will try again. If the last try may be billed, charge it and check anew. Returns whether it did."""
        self._in_flight = False
        hold = self.admission.hold
        if hold is None or not failures.may_be_billed(error):
            return False
        with guard("charging a request that timed out"):
            self._settle(hold, True, ())
        await self.admission.admit(0)
        return True

    def sending(self) -> None:
        self._in_flight, self._sent_at = True, perf_counter()

    def objects(self) -> bool:
        """Whether the reply so far must not be passed off as whole."""
        calls = self.reply.tool_calls()
        return (self.reply.cut and self.lowered) or (bool(calls) and repeats.would_loop(self.admission.budgets, calls))

    def finish(self, error: BaseException | None = None) -> None:
        """Settle and end the span, once. Never raises, but may set `stop`. Safe in a finalizer."""
        if next(self._endings) == 0:
            garbage.run_safely(self._finish, error)

    def _start(self) -> None:
        self._in_flight = True
        self._began = self._sent_at = perf_counter()
        with guard("starting a span"):
            self.span, self._context = call_span.start(self.admission, self.scope, self._parent)
            if not (self.turns and self.api.turns):
                self.span.set_attribute(names.IS_TURN, False)
            if state.settings.content_on_spans or state.settings.content_in_events:
                self._captured = call_span.captured_input(self.admission.sizing)

    def _finish(self, error: BaseException | None) -> None:
        hold, reply = self.admission.hold, self.reply
        tools: tuple[str, ...] = ()
        try:
            if reply.has_tool_calls and (not self.streaming or self.wants_every_event):
                tools = tuple([call.name for call in reply.tool_calls()])
            if hold is not None and hold.open:
                self._settle(hold, self.answered or (self._in_flight and failures.may_be_billed(error)), tools)
                if reply.cut and self.lowered:
                    self._object_to_cut(hold)
                if tools and self.watches_repeats:
                    self._object_to_repeats()
        except Exception as fault:
            if hold is not None:  # the worst case is the only figure left
                ledger.settle(hold, [bill.worst_case(self.admission, hold)])
                for reservation in self.admission.reservations:
                    reservation.lapse()
            report_fault("charging a call", fault)
        with guard("recording a call"):
            self._report(error, tools)
        with guard("ending a span"):
            self.span.end()

    def _settle(self, hold: Hold, billed: bool, tools: tuple[str, ...]) -> None:
        admission, reply = self.admission, self.reply
        charges: list[Charge] = []
        answer = None
        try:
            if billed:
                seen = 0 if reply.final else self.seen() if self.seen else output_seen(reply)
                charges = bill.charges_for(admission, hold, reply, seen, perf_counter() - self._sent_at)
                self.charges += charges
                self.charged_call = charged_calls.note_hooked(self._parent, self.span, reply.id, charges)
                if self.edits.withdrew:
                    self.edits.accepted()
                if reply.final and self.turns:
                    request = admission.sizing.request
                    answer = request.model, charges[0].tokens.output // request.choices
            provider = admission.sizing.endpoint.provider
            accounting.settle(
                self.scope, hold, admission.reservations, charges, provider, self.span, answer=answer, tools=tools
            )
        finally:
            if admission.rates is None:
                admission.end_probe()

    def _object_to_cut(self, hold: Hold) -> None:
        # A much shorter answer was cut by something else, such as the model's context window.
        if hold.tight is not None and (not self.reply.final or self.charges[-1].tokens.output >= 0.9 * hold.output):
            what = f"The answer from {self.asked.model} was cut short at {hold.output:,} tokens"
            why = " while other calls held the rest (max_output_tokens makes each hold less)" if hold.squeezed else ""
            error = refusals.limit_error(hold.tight, hold.tight_setting, f"{what}, all that could be afforded{why}")
            self.stop = accounting.note_stop(self.scope, hold.tight, error)

    def _object_to_repeats(self) -> None:
        for budget in repeats.count(self.admission.budgets, self.reply.tool_calls()):
            error = refusals.limit_error(budget, "max_repeats", "Stopped a loop")
            if budget.limits.dry_run:
                accounting.note_stop(self.scope, budget, error, dry_run=True)
            elif self.stop is None:
                self.stop = accounting.note_stop(self.scope, budget, error)

    def _report(self, error: BaseException | None, tools: tuple[str, ...]) -> None:
        reply, sizing, span = self.reply, self.admission.sizing, self.span
        error = self.stop or (None if isinstance(error, GeneratorExit) else error)
        error_type = type(error).__qualname__ if error is not None else reply.error
        seconds = perf_counter() - self._began
        if span.is_recording() or self._captured is not None:
            attributes = call_span.ending_attributes(reply, self.charges, tools, error_type, self.stop)
            if self.streaming and not reply.finish_reasons and not reply.final:
                attributes["gen_ai.response.finish_reasons"] = ("error",)
            if self.first_output is not None:
                attributes["gen_ai.response.time_to_first_chunk"] = self.first_output
            span.set_attributes(attributes)
            if self._captured is not None:
                call_span.add_content(span, sizing, reply, self._captured, attributes)
            if self.scope.attributes:
                call_span.add_run_attributes(span, self.scope.attributes)
            if error_type:
                call_span.set_failed(span, error, self.captures)
        if (metrics := state.providers.metrics()) is not None:
            priced = not self.charges[-1].unpriced if self.charges else sizing.rates() is not None
            kind = self.api, sizing.endpoint, sizing.request.model, reply.model, error_type, priced
            exemplar = None
            if seconds > metrics.slowest:  # keeping every span of a batch alive would cost more than it is worth
                metrics.slowest, exemplar = seconds, self._context
            metrics.later(record_calls, kind, (seconds, self.first_output, self.charges, exemplar))
