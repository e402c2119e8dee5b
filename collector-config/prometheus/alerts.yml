# The thresholds are yours to change. The series come from recording.yml, which must be loaded too.
groups:
  - name: otel-budget-alerts
    rules:
      - alert: LLMSpendRateHigh
        expr: otel_budget:cost:increase1h > 10
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.service_name }} spent ${{ printf "%.2f" $value }} on model calls in the last hour'
          runbook: >-
            Find the model and run under "Where does it go?" on the dashboard, and open their traces.
            Give a looping run max_turns or max_cost. Cap the whole service with a Quota.

      - alert: LLMQuotaOnCourseToRunOut
        expr: otel_budget:quota_utilization:at_reset > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            At this pace {{ $labels.service_name }} needs {{ humanizePercentage $value }} of quota
            {{ $labels.otel_budget_quota_name }} ({{ $labels.otel_budget_quota_setting }}) before it resets
          runbook: >-
            Calls will be refused once the quota is used up. If the traffic is wanted, raise the quota
            or move work to a cheaper model. If not, find the run that grew under "Where does it go?".

      - alert: LLMQuotaNearlyUsed
        expr: otel_budget:quota_utilization:max >= 0.9
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.service_name }} has used {{ humanizePercentage $value }} of quota
            {{ $labels.otel_budget_quota_name }} ({{ $labels.otel_budget_quota_setting }})
          runbook: >-
            Calls are refused as soon as they no longer fit. For a quota with a key, this is its fullest key.
            Raise the limit, give that key an override, or call otel_budget.reset_quota().

      - alert: LLMRunsStopped
        expr: otel_budget:refusals:increase10m > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.otel_budget_stopped_by }} stopped {{ printf "%.0f" $value }} call(s) of
            {{ or $labels.otel_budget_run_name "an unnamed run" }} in {{ $labels.service_name }} in 10 minutes
          runbook: >-
            Search Jaeger for the tag otel_budget.stopped_by={{ $labels.otel_budget_stopped_by }}.
            The failed span names the limit. Fix the run if it loops; raise the limit if the work was sound.

      - alert: LLMLimitSlowsCalls
        expr: >-
          otel_budget:wait_seconds:increase10m > 30
          unless otel_budget:wait_seconds:increase10m <= 0.25 * otel_budget:call_seconds:increase10m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Calls of {{ $labels.service_name }} waited {{ humanizeDuration $value }} for room in a budget in 10 minutes
          runbook: >-
            Find the run under "Do limits slow calls down?" on the dashboard. Its calls wait while others hold
            their worst case. Raise the limit, or state a lower maximum output so that each call holds less.

      - alert: LLMRunCostJumped
        expr: otel_budget:run_cost:mean30m / (otel_budget:run_cost:mean_day_before > 0) > 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.otel_budget_run_name "An unnamed run" }} in {{ $labels.service_name }} costs
            {{ printf "%.1f" $value }} times what it did over the last day
          runbook: >-
            Compare a new trace with an old one. Look for a dearer model, more turns, a longer prompt,
            or a prompt whose start has changed and so misses the cache.

      - alert: LLMUnpricedCalls
        expr: otel_budget:unpriced_calls:increase1h > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.service_name }} made {{ printf "%.0f" $value }} call(s) in the last hour to a model with no price
          runbook: >-
            The spend shown is incomplete or a guess. Search Jaeger for the tag otel_budget.unpriced=true
            to find the model, and add it to instrument(prices=...).

      - alert: LLMQuotaStoreErrors
        expr: otel_budget:store_errors:increase10m > 0
        labels:
          severity: critical
        annotations:
          summary: The quota store of {{ $labels.service_name }} failed {{ printf "%.0f" $value }} time(s) in 10 minutes
          runbook: >-
            Calls under a quota are being refused, or with on_store_error="allow" they pass unchecked.
            Check the Redis server, or the disk and permissions of the SQLite file.
