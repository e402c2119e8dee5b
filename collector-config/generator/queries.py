"""PromQL that the dashboard and the recording rules share."""

SERVICE = "service_name"
MODEL = "gen_ai_request_model"
RUN = "otel_budget_run_name"
AGENT = "gen_ai_agent_name"
TOOL = "gen_ai_tool_name"
REASON = "otel_budget_stopped_by"
QUOTA_NAME = "otel_budget_quota_name"
QUOTA_SETTING = "otel_budget_quota_setting"
QUOTA = f"{SERVICE}, {QUOTA_NAME}, {QUOTA_SETTING}"
ENFORCED = 'otel_budget_dry_run!="true"'


def select(metric: str, *matchers: str) -> str:
    return f"{metric}{{{', '.join(matchers)}}}" if matchers else metric


def added(series: str, window: str, by: str = "", *, can_fall: bool = False) -> str:
    """What was added to some counters within the window.

    `increase()` ignores the first value of a series, which for a short script is all of it. This takes each series'
    last value less its last one before the window, or all of it if there is none. Only a series that was reset
    inside the window is left to `increase()`.
    """
    # A process that was silent for longer than this counts as new. Buckets are many, so they get less.
    memory = "1d" if "_bucket" in series else "7d"
    last = f"last_over_time({series}[{window}])"
    growth = f"{last} - last_over_time({series}[{memory}] offset {window})"
    if can_fall:
        cases = [f"({growth})", last]
    else:
        cases = [f"(increase({series}[{window}]) and resets({series}[{window}]) > 0)", f"({growth} >= 0)", last]
    return f"sum{f' by ({by}) ' if by else ''}(\n  " + "\n  or ".join(cases) + "\n)"


def quantile(share: float, buckets: str, window: str, by: str) -> str:
    """The filter drops the NaN of a window in which nothing happened."""
    return f"histogram_quantile({share}, {added(buckets, window, f'le, {by}')}) >= 0"


def quota(field: str, window: str, *matchers: str) -> str:
    """A field of each quota. Every process reports the same store, so take the fullest report, never the sum.

    Reports of the last five minutes come first, then older ones in the window. None counts once its quota has reset.
    """
    used = select("otel_budget_quota_utilization", *matchers)
    resets_in = select("otel_budget_quota_resets_in_seconds", *matchers)
    moment = f"({resets_in} + timestamp({resets_in}))"
    seconds_left = f"(({moment} or last_over_time({moment}[{window}:4m])) - time())"
    fresh, old = (f"({reports} unless {seconds_left} < 0)" for reports in (used, f"last_over_time({used}[{window}])"))
    fullest = f"topk by ({QUOTA}) (1,\n    {fresh}\n    or on ({QUOTA}) {old}\n  )"
    if field == "utilization":
        return f"max by ({QUOTA}) (\n  {fullest}\n)"
    if field == "seconds_left":
        return f"max by ({QUOTA}) ({seconds_left} >= 0)"
    value = f"last_over_time({select(f'otel_budget_quota_{field}', *matchers)}[{window}])"
    return f"max by ({QUOTA}) (\n  {value}\n  and {fullest}\n)"
