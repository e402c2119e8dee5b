"""Time and peak memory of `otel-budget report` when each span is a trace of its own. Arguments: [SPANS] [OPTION...]"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, TraceFlags, set_span_in_context

from otel_budget._telemetry.trace_files.otlp import encode_line

spans = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
attributes = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "gpt-4o",
    "gen_ai.response.model": "gpt-4o-2024-08-06",
    "gen_ai.response.finish_reasons": ["stop"],
    "gen_ai.usage.input_tokens": 1000,
    "gen_ai.usage.output_tokens": 500,
    "gen_ai.usage.cost": 0.0075,
    "otel_budget.cost.source": "catalog",
    "otel_budget.run.name": "support",
    "user.id": "USER",
}
parent = set_span_in_context(NonRecordingSpan(SpanContext(1, 1, False, TraceFlags(1))))
span = (
    TracerProvider()
    .get_tracer("otel_budget")
    .start_span("chat", parent, SpanKind.CLIENT, attributes, start_time=10**18)
)
span.end(10**18)
line = encode_line([span]).replace(b"%032x" % 1, b"%(trace)032x").replace(b"USER", b"%(trace)x")
line = line.replace(b"%016x" % span.context.span_id, b"%(span)016x").replace(b"%d" % 10**18, b"%(time)d")
with tempfile.TemporaryDirectory() as folder:
    for part in range(16):  # as many processes, writing side by side
        with Path(folder, f"{part}.jsonl").open("wb") as file:
            for number in range(part, spans, 16):
                ids = {b"trace": random.getrandbits(128), b"span": random.getrandbits(64)}
                file.write(line % (ids | {b"time": (1_790_000_000 + number) * 10**9}))
    size = sum(file.stat().st_size for file in Path(folder).iterdir())
    started = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("otel-budget"), "report", folder, *sys.argv[2:]],
        check=True,
        capture_output=True,
    )
    seconds, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{spans:,} spans, {size / 1e6:,.0f} MB: {seconds:.1f} s, {used.ru_maxrss / 1024:.0f} MB peak")
