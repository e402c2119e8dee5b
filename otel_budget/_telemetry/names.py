"""Attribute names that more than one module uses. The conventions' own constants are stale."""

SCOPE = "otel_budget"
# The version of the GenAI conventions that has both `cache_write` and `gen_ai.client.token.usage`, as we do.
SCHEMA_URL = "https://opentelemetry.io/schemas/gen-ai-dev/1.42.0-dev"

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
REQUEST_MODEL = "gen_ai.request.model"
MAX_TOKENS = "gen_ai.request.max_tokens"
STREAM = "gen_ai.request.stream"
CHOICE_COUNT = "gen_ai.request.choice.count"
RESPONSE_MODEL = "gen_ai.response.model"
RESPONSE_ID = "gen_ai.response.id"
FINISH_REASONS = "gen_ai.response.finish_reasons"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"
COST = "gen_ai.usage.cost"
ERROR_TYPE = "error.type"

COST_SOURCE = "otel_budget.cost.source"
ESTIMATED = "otel_budget.usage.estimated"
CACHE_SAVINGS = "otel_budget.cost.cache_savings"
REFUSED = "otel_budget.refused"
TOOLS = "otel_budget.tools"
UNPRICED = "otel_budget.unpriced"
IS_TURN = "otel_budget.is_turn"  # only ever false
RUN_NAME = "otel_budget.run.name"
RUN_COST = "otel_budget.run.cost"
RUN_TURNS = "otel_budget.run.model_calls"
STOPPED_BY = "otel_budget.stopped_by"
BUDGET = "otel_budget.budget"
DRY_RUN = "otel_budget.dry_run"
WAIT = "otel_budget.wait"
LOWERED = "otel_budget.lowered"
RESENDS = "otel_budget.resends"
RESEND_COST = "otel_budget.resend.cost_usd"
RETRIES = "otel_budget.retries"
RETRY_COST = "otel_budget.retry.cost_usd"
ESTIMATE_OUTPUT_TOKENS = "otel_budget.estimate.output_tokens"
ESTIMATE_INPUT_COST = "otel_budget.estimate.input_cost_usd"
ESTIMATE_SEEN_TOKENS = "otel_budget.estimate.seen_output_tokens"
ESTIMATE_TOKEN_COST = "otel_budget.estimate.output_token_cost_usd"
WRAPPED_UP = "otel_budget.wrapped_up"
PROMPT = "otel_budget.prompt"
AGENT_NAME = "gen_ai.agent.name"
CONVERSATION_ID = "gen_ai.conversation.id"
TOOL_NAME = "gen_ai.tool.name"
QUOTA_NAME = "otel_budget.quota.name"

# Each count's name, then the conventions' earlier ones and other tracers' own.
TOKEN_COUNTS = {
    "input": (INPUT_TOKENS, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output": (OUTPUT_TOKENS, "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "cache_read": (
        CACHE_READ_TOKENS,
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    "cache_write": (
        CACHE_WRITE_TOKENS,
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "llm.token_count.prompt_details.cache_write",
    ),
    "reasoning": (
        REASONING_TOKENS,
        "gen_ai.usage.reasoning_tokens",
        "llm.token_count.completion_details.reasoning",
    ),
    "total": ("gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total"),
}
