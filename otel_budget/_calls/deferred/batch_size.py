"""The most that a batch can use. One in a file is measured when the file passes by, and known later by its id."""

from __future__ import annotations

import io
from contextlib import suppress
from functools import partial
from typing import Any

from otel_budget._budgets.budget import Demand
from otel_budget._calls.sizing import Sizing
from otel_budget._calls.streams.lines import Lines
from otel_budget._formats.api import Api
from otel_budget._formats.batches import BATCH_RATES
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import Json, as_object, as_text, parse_json
from otel_budget._formats.routes import route
from otel_budget._formats.unpriced import Unpriced
from otel_budget._util.recent import Recent

PIECE = 1 << 20

measured_files: Recent[str, WorstCase] = Recent()


class WorstCase:
    """Running sums, so that no prompt is kept."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._rough, self._careful = Demand(), Demand()
        self._requests = self._without_maximum = self._without_price = 0
        self._bounded = True

    def add(self, api: Api, body: Json) -> None:
        request = api.read_request(body)
        request.variant += BATCH_RATES
        sizing = Sizing(api, self._endpoint, request)
        rates = sizing.rates()
        for total in (self._rough, self._careful):
            if total is self._careful:
                sizing.measure()
            one = sizing.demand(rates, 0, request.max_output, False)
            total.input_cost += one.cost(one.output)
            total.input_tokens += one.tokens(one.output)
        self._requests += 1
        self._without_maximum += request.max_output is None
        self._without_price += rates is None
        if rates is None and isinstance(api, Unpriced):
            self._bounded = False

    def add_line(self, line: Json) -> None:
        url = as_text(line.get("url")) or "/chat/completions"  # Together's lines have none
        if not (body := as_object(line.get("body"))):
            return
        if (api := route("post", url)) is not None:
            self.add(api, body)
        elif url.endswith("/moderations"):  # free
            self._requests += 1
        else:
            self._bounded = False

    def remember(self, file_id: str) -> None:
        if self._requests and self._bounded:
            measured_files.put(file_id, self)

    def demand(self, turns: int, rough: bool) -> Demand:
        name = f"a batch of {self._requests:,}"
        if self._without_maximum:
            name += f", {self._without_maximum:,} of them with no output maximum and so held at the model's"
        if self._without_price:
            name += f", {self._without_price:,} of them with no price and so held at $15 and $75 a million tokens"
        total = self._rough if rough else self._careful
        return Demand(name, turns, total.input_tokens, total.input_cost, rough=rough)


def measure_upload(endpoint: Endpoint, file_id: str, file: Any) -> None:
    """`file` has been sent: bytes, text, an open file, or one of those in an httpx tuple. It is left as it was."""
    content = file[1] if isinstance(file, tuple) else file
    content = content.encode() if isinstance(content, str) else content
    stream = io.BytesIO(content) if isinstance(content, bytes) else content
    worst, lines = WorstCase(endpoint), Lines()
    with suppress(AttributeError, OSError, ValueError):  # what cannot be rewound stays unmeasured
        position = stream.tell()
        try:
            stream.seek(0)  # as httpx does
            for piece in iter(partial(stream.read, PIECE), b""):
                for line in lines.split(piece):
                    worst.add_line(as_object(parse_json(line)))
        finally:
            stream.seek(position)
        worst.add_line(as_object(parse_json(lines.rest())))
        worst.remember(file_id)
