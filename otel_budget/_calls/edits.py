"""Our changes to a request, and taking them back when a host rejects them."""

from __future__ import annotations

from otel_budget._calls import failures
from otel_budget._calls.admission import Admission
from otel_budget._formats.fields import Json


class Edits:
    asks_for_usage = withdrew = False
    maximum: int | None = None
    _too_large: int | None = None
    _withdrew_usage = _withdrew_maximum = _tried_other_field = False

    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    def current(self) -> Json:
        """The fields to merge into the body."""
        admission = self._admission
        sizing = admission.sizing
        api, request, profile = sizing.api, sizing.request, sizing.profile
        edits = admission.model_edits
        self.maximum = None if self._withdrew_maximum else admission.maximum
        if self.maximum is not None:
            other_field = profile.other_max_field != self._tried_other_field
            self._maximum_edits = api.with_maximum(request, sizing.endpoint, self.maximum, other_field)
            edits = edits | self._maximum_edits
        self.asks_for_usage = False
        if request.stream and admission.editable and not (self._withdrew_usage or profile.rejects_usage_option):
            asking = api.with_usage(request, sizing.endpoint)
            self.asks_for_usage, edits = bool(asking), edits | asking
        return edits

    def withdraw(self, error: BaseException) -> bool:
        """Take back the edit that the error blames, if any. An error status is free, so the call can go again."""
        text = failures.rejection(error)
        if text is None:
            return False
        self.withdrew = True
        if self.asks_for_usage and failures.blames_usage_option(error, text):
            self._withdrew_usage = True
            return True
        if self.maximum is None or self._admission.sizing.request.max_output is not None:
            return False
        if not self._tried_other_field and any(failures.blames_field(text, field) for field in self._maximum_edits):
            self._tried_other_field = True
            return True
        if failures.blames_size(text):  # then the model's own maximum is below ours, and the hold covers it
            self._withdrew_maximum = True
            self._too_large = None if failures.blames_prompt(text) else self.maximum
            return True
        return False

    def accepted(self) -> None:
        """The request went through, so what was withdrawn was indeed the trouble."""
        profile = self._admission.sizing.profile
        if self._too_large is not None:
            profile.max_output, profile.last_demand = self._too_large, None
        if self._withdrew_usage:
            profile.rejects_usage_option = True
        if self._tried_other_field:
            profile.other_max_field, self._tried_other_field = not profile.other_max_field, False
