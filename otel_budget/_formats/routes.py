"""Which reader a request needs, told by its path."""

from __future__ import annotations

import re
from functools import lru_cache

from otel_budget._formats.api import Api
from otel_budget._formats.audio import SPEECH, TRANSCRIPTION
from otel_budget._formats.batches import BATCHES
from otel_budget._formats.chat import CHAT, COMPLETIONS
from otel_budget._formats.cohere import COHERE_CHAT, COHERE_EMBED, COHERE_GENERATE, COHERE_V1_CHAT, RERANK
from otel_budget._formats.embeddings import EMBEDDINGS
from otel_budget._formats.images import IMAGE_EDITS, IMAGE_VARIATIONS, IMAGES
from otel_budget._formats.interactions import INTERACTIONS
from otel_budget._formats.messages import MESSAGES
from otel_budget._formats.mistral import AGENT_CHAT, OCR
from otel_budget._formats.ollama import OLLAMA_CHAT, OLLAMA_EMBEDDINGS, OLLAMA_GENERATE
from otel_budget._formats.responses import COMPACTION, DECISIONS, RESPONSES
from otel_budget._formats.unpriced import Unpriced

# By the end of the path, in which * is an id. The first match wins.
_READ: dict[str, Api] = {
    "chat/completions": CHAT,
    "agents/completions": AGENT_CHAT,
    "completions": COMPLETIONS,
    "responses": RESPONSES,
    "responses/compact": COMPACTION,
    "decisions": DECISIONS,
    "api/embed api/embeddings": OLLAMA_EMBEDDINGS,
    "embeddings": EMBEDDINGS,
    "images/generations": IMAGES,
    "images/edits": IMAGE_EDITS,
    "images/variations": IMAGE_VARIATIONS,
    "v1/messages": MESSAGES,
    "interactions": INTERACTIONS,
    "audio/speech": SPEECH,
    "audio/transcriptions audio/translations": TRANSCRIPTION,
    "v2/batches batch/jobs v1/embed-jobs": Unpriced("batch"),
    "batches": BATCHES,
    "api/chat": OLLAMA_CHAT,
    "api/generate": OLLAMA_GENERATE,
    "v2/chat": COHERE_CHAT,
    "v1/chat": COHERE_V1_CHAT,
    "v1/generate": COHERE_GENERATE,
    "v1/embed v2/embed": COHERE_EMBED,
    "rerank": RERANK,
    "ocr": OCR,
}
_UNPRICED = {
    "video": "videos videos/*/remix videos/edits videos/extensions",
    "fine-tuning": "fine_tuning/jobs fine_tuning/jobs/*/resume v1/fine-tunes finetuning/finetuned-models"
    " rl/training-sessions rl/model-resources shaping/prepare-for-fp4-inference",
    "assistant-run": "threads/runs threads/*/runs threads/*/runs/*/submit_tool_outputs",
    "hosted-agent": "agents/sessions agents/sessions/*/events agents/automations/*/invocations v1/sessions"
    " v1/sessions/*/events v1/deployments v1/deployments/*/run v1/dreams",
    "evaluation": "evals/*/runs graders/run v1/evaluation",
    "dedicated-compute": "compute/clusters projects/*/endpoints projects/*/endpoints/*/deployments queue/submit",
    "google:batch": "models/*:batchGenerateContent batchPredictionJobs",
    "bedrock:CreateModelInvocationJob": "model-invocation-job",
    "bedrock:StartAsyncInvoke": "async-invoke",
    "container": "containers",
    "classification": "classifications v1/classify",
    "document-parsing": "v2/parse",
    "legacy-completion": "v1/complete v1/summarize",
}
_ROUTES = [
    ("/(" + paths.replace("*", "[^/]+").replace(" ", "|") + ")$", api)
    for paths, api in (_READ | {paths: Unpriced(name) for name, paths in _UNPRICED.items()}).items()
]


@lru_cache(maxsize=256)
def route(method: str, url: str) -> Api | None:
    if method.lower() != "post":
        return None
    path = "/" + url.partition("?")[0].strip("/")
    return next((api for pattern, api in _ROUTES if re.search(pattern, path)), None)
