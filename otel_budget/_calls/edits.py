"""Our changes to a request, and taking them back when a host rejects them."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from otel_budget._calls.admission import Admission
from otel_budget._calls.failures import Rejection
from otel_budget._formats.api import USEFUL_OUTPUT
from otel_budget._formats.fields import Json

_MOST_SMALLER_TRIES = 3


class Edits(Struct):
    """The fields that we change in one call's request: its model, its maximum output and a stream's usage option."""

    _admission: Admission
    asks_for_usage: bool = False
    was_rejected: bool = False
    error_body: str = ""  # of the latest rejection, where the client's exception for it may not have that
    _maximum_fields: Iterable[str] = ()
    _smaller_tries: int = 0
    _withdrew_usage: bool = False
    _tried_other_field: bool = False
    _maximum_is_general: bool = False

    def current(self) -> Json:
        """The fields to merge into the body for the attempt that has just been admitted."""
        admission = self._admission
        sizing, edits = admission.sizing, admission.body_edits
        api, request, profile = sizing.api, sizing.request, sizing.profile
        if admission.maximum is not None:
            other_field = profile.other_max_field != self._tried_other_field
            maximum = admission.maximum + sizing.output_so_far
            self._maximum_fields = fields = api.with_maximum(request, sizing.endpoint, maximum, other_field)
            edits = edits | fields
        self.asks_for_usage = False
        if request.stream and not (self._withdrew_usage or profile.rejects_usage_option):
            asking = api.with_usage(request, sizing.endpoint)
            if asking and admission.editable:
                self.asks_for_usage, edits = True, edits | asking
        return edits

    def withdraw(self, rejection: Rejection) -> bool:
        """Take back the edit that the host may have objected to. Returns whether another attempt could do better."""
        admission = self._admission
        self.was_rejected = True
        if self.asks_for_usage and rejection.blames_usage_option():
            self._withdrew_usage = True
            return True
        if admission.maximum is None or not rejection.blames_maximum():
            return False
        is_added = admission.sizing.request.max_output is None
        if is_added and not self._tried_other_field and any(map(rejection.blames_field, self._maximum_fields)):
            self._tried_other_field = True
            return True
        if rejection.says_too_large():
            if not is_added:  # the caller's own maximum is larger still
                return False
            smaller = self._smaller(rejection, admission.maximum)
            if smaller < USEFUL_OUTPUT and rejection.counts_prompt():  # the prompt is too long, whatever we do
                return False
            if (
                admission.lowered_by is not None
                and smaller >= USEFUL_OUTPUT
                and self._smaller_tries < _MOST_SMALLER_TRIES
            ):
                self._smaller_tries += 1
                admission.host_maximum, self._maximum_is_general = smaller, not rejection.counts_prompt()
                return True
        admission.rejects_maximum = True
        return True

    def accepted(self) -> None:
        """Remember for this model what the host had rejected, now that the request has gone through without it."""
        admission = self._admission
        profile = admission.sizing.profile
        if self._maximum_is_general and admission.maximum == admission.host_maximum:
            profile.accepted_maximum = admission.host_maximum
        if self._withdrew_usage:
            profile.rejects_usage_option = True
        if self._tried_other_field and admission.maximum is not None:
            profile.other_max_field, self._tried_other_field = not profile.other_max_field, False

    def _smaller(self, rejection: Rejection, maximum: int) -> int:
        """The maximum to try next: by the limit that the host's message names, or else a quarter of the last."""
        prompt = self._admission.sizing.measure() if rejection.counts_prompt() else 0
        # The message also has the size of the request, which is at least our maximum, and maybe that of the prompt.
        limits = [number for number in rejection.numbers() if 1_000 <= number < maximum + prompt // 2]
        named = max((limit for limit in limits if limit != maximum), default=None)
        if named is None or self._smaller_tries:
            return maximum // 4
        return min(named - prompt, maximum - 1)
