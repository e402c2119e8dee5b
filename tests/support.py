"""An app's clients and an app's telemetry pipeline, for tests."""

from dataclasses import dataclass

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

import otel_budget
from tests.provider import reply_text

OFFLINE = {
    "OPENAI_API_KEY": "dummy",
    "ANTHROPIC_API_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "NO_PROXY": "127.0.0.1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
PROMPT = "The quick brown fox jumps over it again. " * 97 + "Please say what it did."  # billed as 1,000 tokens
ANSWER = reply_text(550)
CALL_COST = 0.008  # of PROMPT and ANSWER on gpt-4o


def keeping_order(client):
    """An async SDK client's first calls each look up the platform in a thread, which shuffles and spreads them."""
    client._platform = "Linux"
    return client


@dataclass
class App:
    openai: object
    aopenai: object
    anthropic: object
    aanthropic: object

    def chat(self, prompt=PROMPT, model="gpt-4o", client=None, **options):
        options.setdefault("messages", [{"role": "user", "content": prompt}])
        return (client or self.openai).chat.completions.create(model=model, **options)

    def achat(self, *args, **options):
        return self.chat(*args, client=self.aopenai, **options)

    def claude(self, prompt=PROMPT, model="claude-sonnet-4-5", client=None, max_tokens=600, **options):
        options.setdefault("messages", [{"role": "user", "content": prompt}])
        return (client or self.anthropic).messages.create(model=model, max_tokens=max_tokens, **options)

    def aclaude(self, *args, **options):
        return self.claude(*args, client=self.aanthropic, **options)


class Telemetry:
    def __init__(self, **tracer_options):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False, **tracer_options)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.tracer = self.tracer_provider.get_tracer("app")

    def instrument(self, **settings):
        otel_budget.instrument(tracer_provider=self.tracer_provider, meter_provider=self.meter_provider, **settings)

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    @property
    def calls(self):
        return [span for span in self.spans if span.kind is SpanKind.CLIENT]

    def points(self, name):
        data = self.reader.get_metrics_data()
        scopes = [scope for resource in (data.resource_metrics if data else ()) for scope in resource.scope_metrics]
        return [point for scope in scopes for m in scope.metrics if m.name == name for point in m.data.data_points]

    def total(self, name):
        return sum(point.value for point in self.points(name))
