# For `promtool test rules`. Each alert is silent at first, and then fires.
rule_files: [../../../docs/examples/alert_rules.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: haltledger_breaker_open, values: 0x29 1x30}
      - {series: 'haltledger_halts_total{reason="limit_shared_cost"}', values: 0x54 1x5}
      - {series: 'haltledger_halts_total{reason="limit_steps"}', values: 900x29 900+2x30}
      - {series: 'haltledger_budget_used_dollars{budget="daily"}', values: 8x29 9x30}
      - {series: 'haltledger_budget_limit_dollars{budget="daily"}', values: 10x60}
      - {series: 'haltledger_budget_used_runs{budget="starts"}', values: 0x29 5x30}
      - {series: 'haltledger_budget_limit_runs{budget="starts"}', values: 5x60}
      - {series: 'haltledger_last_hour_dollars{basis="reported"}', values: 30x60}
      - {series: 'haltledger_last_hour_dollars{basis="estimated"}', values: 0x29 0+1x30}
      - {series: 'haltledger_webhook_ok{webhook="pager"}', values: 1x29 0x30}
      - {series: 'haltledger_unpriced_calls{model="a"}', values: 0x29 1x30}
      - {series: haltledger_oldest_approval_age_seconds, values: 0+60x60}
      - {series: haltledger_metrics_age_seconds, values: 1x29 stale}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 29m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="HaltledgerBreakerOpen"}', value: 1}
          - {labels: '{alertname="HaltledgerBudgetRefusesRuns"}', value: 1}
          - {labels: '{alertname="HaltledgerBudgetNearlyUsed"}', value: 2}
          - {labels: '{alertname="HaltledgerManyHalts"}', value: 1}
          - {labels: '{alertname="HaltledgerSpendIsHigh"}', value: 1}
          - {labels: '{alertname="HaltledgerUnpricedCalls"}', value: 1}
          - {labels: '{alertname="HaltledgerApprovalWaits"}', value: 1}
          - {labels: '{alertname="HaltledgerWebhookFails"}', value: 1}
          - {labels: '{alertname="HaltledgerMetricsMissing"}', value: 1}
