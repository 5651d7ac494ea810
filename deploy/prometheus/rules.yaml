# The rules aggregate by job, so each consumer group needs its own Prometheus job.
groups:
  - name: streamkm-workers
    rules:
      - alert: StreamKMDown
        # A shared job such as "kubernetes-pods" has other targets too. A worker is a target with
        # our job name or pod label, or one that exported streamkm_worker_info in the last day.
        expr: |
          up{job=~"streamkm.*"} == 0
          or up{app_kubernetes_io_name="streamkm"} == 0
          or (up == 0 and ignoring (version, group) last_over_time(streamkm_worker_info[1d]))
          or absent(
            up{job=~"streamkm.*"}
            or up{app_kubernetes_io_name="streamkm"}
            or (up and ignoring (version, group) last_over_time(streamkm_worker_info[1d]))
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Worker {{ $labels.instance }} is not answering Prometheus."
          runbook: docs/runbook.md#streamkmdown

      - alert: StreamKMNotReady
        expr: streamkm_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.instance }} is not ready. Its /readyz says why."
          runbook: docs/runbook.md#streamkmnotready

      - alert: StreamKMStalled
        expr: |
          streamkm_loop_age_seconds > 60
          or (
            min_over_time(streamkm_lag_messages[5m]) > 0
            and increase(streamkm_events_total[5m]) == 0
            and sum without (reason) (increase(streamkm_rejected_total[5m])) == 0
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Worker {{ $labels.instance }} has stopped making progress."
          runbook: docs/runbook.md#streamkmstalled

      - alert: StreamKMNoLeader
        expr: sum by (job) (streamkm_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.job }} is learning the model."
          runbook: docs/runbook.md#streamkmnoleader

      - alert: StreamKMLagging
        # In seconds, as a message may hold one event or thousands.
        expr: |
          sum by (job) (rate(streamkm_latency_seconds_sum[5m]))
            / sum by (job) (rate(streamkm_latency_seconds_count[5m])) > 60
          and sum by (job) (streamkm_lag_messages) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is {{ $value | humanizeDuration }} behind its input."
          runbook: docs/runbook.md#streamkmlagging

      - alert: StreamKMCheckpointOld
        expr: streamkm_checkpoint_age_seconds > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.instance }} has not checkpointed for {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#streamkmcheckpointold

  - name: streamkm-data
    rules:
      - alert: StreamKMRejects
        expr: |
          sum by (job) (rate(streamkm_rejected_total[5m])) / (
            sum by (job) (rate(streamkm_rejected_total[5m]))
            + sum by (job) (rate(streamkm_events_total[5m]))
          ) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} rejects {{ $value | humanizePercentage }} of its input."
          runbook: docs/runbook.md#streamkmrejects

      - alert: StreamKMFeatureMissing
        expr: |
          sum by (job, feature) (rate(streamkm_missing_values_total[5m]))
            / on (job) group_left sum by (job) (rate(streamkm_events_total[5m])) > 0.99
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Events of {{ $labels.job }} no longer carry {{ $labels.feature }}."
          runbook: docs/runbook.md#streamkmfeaturemissing

      - alert: StreamKMInputLost
        expr: sum by (job) (increase(streamkm_lost_offsets_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Kafka deleted input of {{ $labels.job }} before it was read."
          runbook: docs/runbook.md#streamkminputlost

  # With alerts.alertmanager.url, the workers send each incident as a StreamKMIncident alert, with
  # its details. The first two rules then fire only while that delivery is behind.
  - name: streamkm-incidents
    rules:
      - alert: StreamKMCriticalIncident
        expr: |
          sum by (job) (max_over_time(streamkm_open_critical_incidents[2m])) > 0
          unless max by (job) (streamkm_delivery_age_seconds{destination="alertmanager"}) < 60
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has an open critical incident."
          runbook: docs/runbook.md#streamkmcriticalincident

      - alert: StreamKMOutlierIncident
        expr: |
          sum by (job) (max_over_time(streamkm_open_incidents[2m])) > 0
          unless max by (job) (streamkm_delivery_age_seconds{destination="alertmanager"}) < 60
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has an open incident."
          runbook: docs/runbook.md#streamkmoutlierincident

      - alert: StreamKMDeliveryFailing
        expr: max by (job, destination) (streamkm_delivery_age_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: "Incidents of {{ $labels.job }} are not reaching the {{ $labels.destination }}."
          runbook: docs/runbook.md#streamkmdeliveryfailing

      - alert: StreamKMDeliveryDropped
        expr: sum by (job, destination) (increase(streamkm_deliveries_dropped_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} dropped incident notices for the {{ $labels.destination }}."
          runbook: docs/runbook.md#streamkmdeliverydropped

  - name: streamkm-model
    rules:
      - alert: StreamKMDrift
        # A notice has already passed a change detector, so the alert needs no `for` delay.
        expr: sum by (job, signal) (increase(streamkm_drift_notices_total[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: "The {{ $labels.signal }} signal of {{ $labels.job }} has drifted."
          runbook: docs/runbook.md#streamkmdrift

      - alert: StreamKMInertiaJump
        expr: |
          max by (job) (streamkm_inertia)
            > 1.5 * avg_over_time((max by (job) (streamkm_inertia))[1d:5m] offset 30m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The clusters of {{ $labels.job }} fit much worse than over the last day."
          runbook: docs/runbook.md#streamkminertiajump

      - alert: StreamKMReseedChurn
        # At least 3 reseeds and more than k / 2. A model's first hour is excluded.
        expr: |
          sum by (job) (increase(streamkm_reseeds_total[1h]))
            > clamp_min(count by (job) (streamkm_cluster_share) / 2, 2.5)
          and count by (job) (streamkm_cluster_share offset 2h)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Cluster numbers of {{ $labels.job }} keep changing their meaning."
          runbook: docs/runbook.md#streamkmreseedchurn
