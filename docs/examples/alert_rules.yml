# Prometheus alert rules for `haltledger serve`. Change the thresholds to suit your service.
groups:
  - name: haltledger
    rules:
      - alert: HaltledgerBreakerOpen
        expr: haltledger_breaker_open == 1
        labels: {severity: page}
        annotations:
          summary: The breaker is open, so no run can start.

      - alert: HaltledgerBudgetRefusesRuns
        expr: increase(haltledger_halts_total{reason=~"limit_shared_.*"}[10m]) > 0
        labels: {severity: page}
        annotations:
          summary: A budget has halted a run.

      - alert: HaltledgerBudgetNearlyUsed
        expr: >
          haltledger_budget_used_dollars / haltledger_budget_limit_dollars > 0.8
          or haltledger_budget_used_runs / haltledger_budget_limit_runs > 0.8
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The budget {{ $labels.budget }} is over 80% used.

      - alert: HaltledgerManyHalts
        expr: increase(haltledger_halts_total[15m]) > 10
        labels: {severity: ticket}
        annotations:
          summary: Over 10 halts for {{ $labels.reason }} in 15 minutes.

      - alert: HaltledgerSpendIsHigh
        expr: sum by (job, instance) (haltledger_last_hour_dollars) > 50
        labels: {severity: page}
        annotations:
          summary: Over $50 was spent in the last hour.

      - alert: HaltledgerUnpricedCalls
        expr: haltledger_unpriced_calls > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Calls to {{ $labels.model }} have no price. See haltledger reprice.

      - alert: HaltledgerApprovalWaits
        expr: haltledger_oldest_approval_age_seconds > 1800
        labels: {severity: ticket}
        annotations:
          summary: A request has waited over 30 minutes for a person.

      - alert: HaltledgerWebhookFails
        expr: haltledger_webhook_ok == 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: The webhook {{ $labels.webhook }} is not getting its messages. See haltledger webhooks list.

      - alert: HaltledgerMetricsMissing
        expr: absent(haltledger_metrics_age_seconds) or haltledger_metrics_age_seconds > 600
        for: 5m
        labels: {severity: page}
        annotations:
          summary: There are no fresh metrics, so the other alerts cannot fire.
