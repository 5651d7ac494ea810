# Run with: promtool test rules deploy/prometheus/rules_test.yaml
# Each case lists everything that is firing, so an alert that fires by mistake fails it too.
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy group raises no alert, despite a change of leader and an idle worker
    interval: 1m
    input_series:
      - {series: 'up{job="streamkm", instance="a"}', values: 1x60 0 1x120}
      - {series: 'streamkm_ready{job="streamkm", instance="a"}', values: 1x60 0 0 1x120}
      - {series: 'streamkm_leader{job="streamkm", instance="a"}', values: 1x60 0x120}
      - {series: 'streamkm_leader{job="streamkm", instance="b"}', values: 0x61 1x120}
      - {series: 'streamkm_inertia{job="streamkm", instance="a"}', values: 2x60 stale}
      - {series: 'streamkm_inertia{job="streamkm", instance="b"}', values: _x61 2.2x120}
      - {series: 'streamkm_events_total{job="streamkm", instance="a"}', values: 0+1000x180}
      - {series: 'streamkm_events_total{job="streamkm", instance="b"}', values: 5x180}
      - {series: 'streamkm_lag_messages{job="streamkm", instance="a"}', values: 40x180}
      - {series: 'streamkm_lag_messages{job="streamkm", instance="b"}', values: 0x180}
      - {series: 'streamkm_latency_seconds_sum{job="streamkm", instance="a"}', values: 0+30x180}
      - {series: 'streamkm_latency_seconds_count{job="streamkm", instance="a"}', values: 0+1000x180}
      - {series: 'streamkm_rejected_total{job="streamkm", instance="a", reason="x"}', values: 0+9x180}
      - {series: 'streamkm_rejected_total{job="streamkm", instance="b", reason="x"}', values: 0x180}
      - {series: 'streamkm_missing_values_total{job="streamkm", instance="a", feature="f"}', values: 0+600x180}
      - {series: 'streamkm_drift_notices_total{job="streamkm", instance="a", signal="share"}', values: 3x60 0x120}
      - {series: 'streamkm_cluster_share{job="streamkm", instance="a", cluster="0"}', values: 1x180}
      - {series: 'streamkm_reseeds_total{job="streamkm", instance="a"}', values: 0+1x20 20x130 22x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[3h])
        eval_time: 3h
        exp_samples: []

  - name: one worker of two is down
    interval: 1m
    input_series:
      - &up {series: 'up{job="streamkm", instance="a"}', values: 1x240}
      - {series: 'up{job="streamkm", instance="b"}', values: 1x4 0x10}
    alert_rule_test:
      - alertname: StreamKMDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: streamkm, instance: b}
            exp_annotations:
              summary: Worker b is not answering Prometheus.
              runbook: docs/runbook.md#streamkmdown

  - name: no worker is discovered at all
    promql_expr_test:
      - expr: &firing count by (alertname, instance, feature, signal) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="StreamKMDown"}', value: 1}

  - name: workers discovered by scrape annotations raise no alert, even if another pod is down
    interval: 1m
    input_series:
      - {series: 'up{job="kubernetes-pods", instance="a", pod="w"}', values: 1x30}
      - &info {series: 'streamkm_worker_info{job="kubernetes-pods", instance="a", pod="w", group="g", version="1"}', values: 1x30}
      - &other {series: 'up{job="kubernetes-pods", instance="x", pod="other"}', values: 0x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS[30m])
        eval_time: 30m
        exp_samples: []

  - name: in a shared job, one worker stops responding and a labeled one never starts
    interval: 1m
    input_series:
      - {series: 'up{job="kubernetes-pods", instance="a", pod="w"}', values: 1x4 0x30}
      - {<<: *info, values: 1x4 stale}
      - {series: 'up{job="kubernetes-pods", instance="b", app_kubernetes_io_name="streamkm"}', values: 0x30}
      - *other
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="StreamKMDown", instance="a"}', value: 1}
          - {labels: '{alertname="StreamKMDown", instance="b"}', value: 1}

  - name: in a shared job, the last worker is deleted and another pod reuses its address
    interval: 1m
    input_series:
      - {series: 'up{job="kubernetes-pods", instance="a", pod="w"}', values: 1x4 stale}
      - {<<: *info, values: 1x4 stale}
      - {series: 'up{job="kubernetes-pods", instance="a", pod="other"}', values: _x5 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="StreamKMDown"}', value: 1}

  - name: the broker is unreachable, so no worker is ready or the leader
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_ready{job="streamkm", instance="a"}', values: 1 0x10}
      - {series: 'streamkm_leader{job="streamkm", instance="a"}', values: 1 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="StreamKMNotReady", instance="a"}', value: 1}
          - {labels: '{alertname="StreamKMNoLeader"}', value: 1}

  - name: one main loop hangs, and another runs without consuming
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_loop_age_seconds{job="streamkm", instance="a"}', values: 0+60x15}
      - {series: 'streamkm_checkpoint_age_seconds{job="streamkm", instance="a"}', values: 0+60x15}
      - {series: 'streamkm_lag_messages{job="streamkm", instance="b"}', values: 9x15}
      - {series: 'streamkm_events_total{job="streamkm", instance="b"}', values: 7x15}
      - {series: 'streamkm_rejected_total{job="streamkm", instance="b", reason="x"}', values: 0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="StreamKMStalled", instance="a"}', value: 1}
          - {labels: '{alertname="StreamKMStalled", instance="b"}', value: 1}
          - {labels: '{alertname="StreamKMCheckpointOld", instance="a"}', value: 1}

  - name: results are two minutes late
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_lag_messages{job="streamkm", instance="a"}', values: 500x20}
      - {series: 'streamkm_latency_seconds_sum{job="streamkm", instance="a"}', values: 0+1200x20}
      - {series: 'streamkm_latency_seconds_count{job="streamkm", instance="a"}', values: 0+10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="StreamKMLagging"}', value: 1}

  - name: rejecting everything is not a stall
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_lag_messages{job="streamkm", instance="a"}', values: 9x15}
      - {series: 'streamkm_events_total{job="streamkm", instance="a"}', values: 0x15}
      - {series: 'streamkm_rejected_total{job="streamkm", instance="a", reason="x"}', values: 0+100x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="StreamKMRejects"}', value: 1}

  - name: a feature is renamed upstream
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_events_total{job="streamkm", instance="a"}', values: 0+100x15}
      - {series: 'streamkm_events_total{job="streamkm", instance="b"}', values: 0+50x15}
      - {series: 'streamkm_missing_values_total{job="streamkm", instance="a", feature="spend"}', values: 0+100x15}
      - {series: 'streamkm_missing_values_total{job="streamkm", instance="b", feature="spend"}', values: 0+50x15}
      - {series: 'streamkm_missing_values_total{job="streamkm", instance="a", feature="dwell"}', values: 0+100x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="StreamKMFeatureMissing", feature="spend"}', value: 1}

  - name: retention deletes unread input
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_lost_offsets_total{job="streamkm", instance="a"}', values: 0x4 900x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="StreamKMInputLost"}', value: 1}

  - name: an incident opens and closes
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_open_incidents{job="streamkm", instance="a"}', values: 0 0 1 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="StreamKMOutlierIncident"}', value: 1}
      - expr: *firing
        eval_time: 8m
        exp_samples: []

  - name: a critical incident pages without direct delivery
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_open_critical_incidents{job="streamkm", instance="a"}', values: 0 0 1 0x10}
      - {series: 'streamkm_delivery_age_seconds{job="streamkm", instance="a", destination="webhook"}', values: 0x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="StreamKMCriticalIncident"}', value: 1}
      - expr: *firing
        eval_time: 8m
        exp_samples: []

  - name: an incident that is delivered directly fires only once the delivery is behind
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_open_incidents{job="streamkm", instance="a"}', values: 1x20}
      - {series: 'streamkm_open_critical_incidents{job="streamkm", instance="a"}', values: 1x20}
      - {series: 'streamkm_delivery_age_seconds{job="streamkm", instance="a", destination="alertmanager"}', values: 0x4 60+60x15}
      - {series: 'streamkm_delivery_age_seconds{job="streamkm", instance="b", destination="alertmanager"}', values: 0x20}
      - {series: 'streamkm_deliveries_dropped_total{job="streamkm", instance="a", destination="alertmanager"}', values: 0x11 3x8}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="StreamKMCriticalIncident"}', value: 1}
          - {labels: '{alertname="StreamKMOutlierIncident"}', value: 1}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="StreamKMCriticalIncident"}', value: 1}
          - {labels: '{alertname="StreamKMOutlierIncident"}', value: 1}
          - {labels: '{alertname="StreamKMDeliveryFailing"}', value: 1}
          - {labels: '{alertname="StreamKMDeliveryDropped"}', value: 1}

  - name: a drift notice fires for 15 minutes
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_drift_notices_total{job="streamkm", instance="a", signal="centre"}', values: 0x4 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="StreamKMDrift", signal="centre"}', value: 1}
      - expr: *firing
        eval_time: 25m
        exp_samples: []

  - name: inertia doubles across a change of leader
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_inertia{job="streamkm", instance="a"}', values: 2x60 stale}
      - {series: 'streamkm_inertia{job="streamkm", instance="b"}', values: _x61 4x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 75m
        exp_samples:
          - {labels: '{alertname="StreamKMInertiaJump"}', value: 1}

  - name: an established model reseeds ten times an hour
    interval: 1m
    input_series:
      - *up
      - {series: 'streamkm_cluster_share{job="streamkm", instance="a", cluster="0"}', values: 1x200}
      - {series: 'streamkm_reseeds_total{job="streamkm", instance="a"}', values: 0x120 0+0.17x80}
    promql_expr_test:
      - expr: *firing
        eval_time: 170m
        exp_samples:
          - {labels: '{alertname="StreamKMReseedChurn"}', value: 1}
