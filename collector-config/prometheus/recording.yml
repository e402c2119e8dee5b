# Written by `python collector-config/generator`. Change generator/rules.py, not this file.
groups:
- name: otel-budget-recording
  rules:
  - record: otel_budget:cost:increase1h
    expr: |-
      sum by (service_name) (
        (increase(otel_budget_cost_total[1h]) and resets(otel_budget_cost_total[1h]) > 0)
        or (last_over_time(otel_budget_cost_total[1h]) - last_over_time(otel_budget_cost_total[7d] offset 1h) >= 0)
        or last_over_time(otel_budget_cost_total[1h])
      )
  - record: otel_budget:refusals:increase10m
    expr: |-
      sum by (service_name, otel_budget_run_name, otel_budget_stopped_by, otel_budget_quota_name) (
        (increase(otel_budget_refusals_total{otel_budget_dry_run!="true"}[10m]) and resets(otel_budget_refusals_total{otel_budget_dry_run!="true"}[10m]) > 0)
        or (last_over_time(otel_budget_refusals_total{otel_budget_dry_run!="true"}[10m]) - last_over_time(otel_budget_refusals_total{otel_budget_dry_run!="true"}[7d] offset 10m) >= 0)
        or last_over_time(otel_budget_refusals_total{otel_budget_dry_run!="true"}[10m])
      )
  - record: otel_budget:unpriced_calls:increase1h
    expr: |-
      sum by (service_name) (
        (increase(otel_budget_unpriced_calls_total[1h]) and resets(otel_budget_unpriced_calls_total[1h]) > 0)
        or (last_over_time(otel_budget_unpriced_calls_total[1h]) - last_over_time(otel_budget_unpriced_calls_total[7d] offset 1h) >= 0)
        or last_over_time(otel_budget_unpriced_calls_total[1h])
      )
  - record: otel_budget:store_errors:increase10m
    expr: |-
      sum by (service_name) (
        (increase(otel_budget_store_errors_total[10m]) and resets(otel_budget_store_errors_total[10m]) > 0)
        or (last_over_time(otel_budget_store_errors_total[10m]) - last_over_time(otel_budget_store_errors_total[7d] offset 10m) >= 0)
        or last_over_time(otel_budget_store_errors_total[10m])
      )
  - record: otel_budget:wait_seconds:increase10m
    expr: |-
      sum by (service_name) (
        (increase(otel_budget_wait_time_seconds_total[10m]) and resets(otel_budget_wait_time_seconds_total[10m]) > 0)
        or (last_over_time(otel_budget_wait_time_seconds_total[10m]) - last_over_time(otel_budget_wait_time_seconds_total[7d] offset 10m) >= 0)
        or last_over_time(otel_budget_wait_time_seconds_total[10m])
      )
  - record: otel_budget:call_seconds:increase10m
    expr: |-
      sum by (service_name) (
        (increase(gen_ai_client_operation_duration_seconds_sum[10m]) and resets(gen_ai_client_operation_duration_seconds_sum[10m]) > 0)
        or (last_over_time(gen_ai_client_operation_duration_seconds_sum[10m]) - last_over_time(gen_ai_client_operation_duration_seconds_sum[7d] offset 10m) >= 0)
        or last_over_time(gen_ai_client_operation_duration_seconds_sum[10m])
      )
  - record: otel_budget:quota_utilization:max
    expr: |-
      max by (service_name, otel_budget_quota_name, otel_budget_quota_setting) (
        topk by (service_name, otel_budget_quota_name, otel_budget_quota_setting) (1,
          (otel_budget_quota_utilization unless (((otel_budget_quota_resets_in_seconds + timestamp(otel_budget_quota_resets_in_seconds)) or last_over_time((otel_budget_quota_resets_in_seconds + timestamp(otel_budget_quota_resets_in_seconds))[1h:4m])) - time()) < 0)
          or on (service_name, otel_budget_quota_name, otel_budget_quota_setting) (last_over_time(otel_budget_quota_utilization[1h]) unless (((otel_budget_quota_resets_in_seconds + timestamp(otel_budget_quota_resets_in_seconds)) or last_over_time((otel_budget_quota_resets_in_seconds + timestamp(otel_budget_quota_resets_in_seconds))[1h:4m])) - time()) < 0)
        )
      )
  - record: otel_budget:quota_seconds_left:max
    expr: max by (service_name, otel_budget_quota_name, otel_budget_quota_setting) ((((otel_budget_quota_resets_in_seconds + timestamp(otel_budget_quota_resets_in_seconds)) or last_over_time((otel_budget_quota_resets_in_seconds + timestamp(otel_budget_quota_resets_in_seconds))[1h:4m])) - time()) >= 0)
  - record: otel_budget:quota_utilization:at_reset
    expr: |-
      (otel_budget:quota_utilization:max + (otel_budget:quota_utilization:max - min_over_time(otel_budget:quota_utilization:max[10m])) / 600 * (otel_budget:quota_seconds_left:max <= 3600))
      or (otel_budget:quota_utilization:max + (otel_budget:quota_utilization:max - min_over_time(otel_budget:quota_utilization:max[60m])) / 3600 * (otel_budget:quota_seconds_left:max <= 86400))
      or (otel_budget:quota_utilization:max + (otel_budget:quota_utilization:max - min_over_time(otel_budget:quota_utilization:max[1440m])) / 86400 * (otel_budget:quota_seconds_left:max > 86400))
  - record: otel_budget:run_cost_sum:increase30m
    expr: |-
      sum by (service_name, otel_budget_run_name) (
        (increase(otel_budget_run_cost_sum[30m]) and resets(otel_budget_run_cost_sum[30m]) > 0)
        or (last_over_time(otel_budget_run_cost_sum[30m]) - last_over_time(otel_budget_run_cost_sum[7d] offset 30m) >= 0)
        or last_over_time(otel_budget_run_cost_sum[30m])
      )
  - record: otel_budget:run_cost_sum:increase1d
    expr: |-
      sum by (service_name, otel_budget_run_name) (
        (increase(otel_budget_run_cost_sum[1d]) and resets(otel_budget_run_cost_sum[1d]) > 0)
        or (last_over_time(otel_budget_run_cost_sum[1d]) - last_over_time(otel_budget_run_cost_sum[7d] offset 1d) >= 0)
        or last_over_time(otel_budget_run_cost_sum[1d])
      )
  - record: otel_budget:run_cost_count:increase30m
    expr: |-
      sum by (service_name, otel_budget_run_name) (
        (increase(otel_budget_run_cost_count[30m]) and resets(otel_budget_run_cost_count[30m]) > 0)
        or (last_over_time(otel_budget_run_cost_count[30m]) - last_over_time(otel_budget_run_cost_count[7d] offset 30m) >= 0)
        or last_over_time(otel_budget_run_cost_count[30m])
      )
  - record: otel_budget:run_cost_count:increase1d
    expr: |-
      sum by (service_name, otel_budget_run_name) (
        (increase(otel_budget_run_cost_count[1d]) and resets(otel_budget_run_cost_count[1d]) > 0)
        or (last_over_time(otel_budget_run_cost_count[1d]) - last_over_time(otel_budget_run_cost_count[7d] offset 1d) >= 0)
        or last_over_time(otel_budget_run_cost_count[1d])
      )
  - record: otel_budget:run_cost:mean30m
    expr: otel_budget:run_cost_sum:increase30m / (otel_budget:run_cost_count:increase30m >= 5)
  - record: otel_budget:run_cost:mean_day_before
    expr: |-
      (otel_budget:run_cost_sum:increase1d - otel_budget:run_cost_sum:increase30m)
      / (otel_budget:run_cost_count:increase1d - otel_budget:run_cost_count:increase30m >= 5)
