# Until these receivers have a destination, alerts appear only in Alertmanager's web interface.
route:
  receiver: tickets
  group_by: [job, alertname]
  routes:
    # Workers send these through alerts.alertmanager.url. Each incident is its own group, so that
    # its first notification does not wait for another incident's group_interval.
    - matchers: [alertname="StreamKMIncident"]
      group_by: [alertname, group, incident]
      group_wait: 0s
      group_interval: 1m
      routes:
        - matchers: [severity="critical"]
          receiver: pager
    - matchers: [severity="critical"]
      receiver: pager

receivers:
  - name: pager
  - name: tickets

inhibit_rules:
  # A stalled worker also lags and commits no checkpoint, so notify only of the cause.
  - source_matchers: [alertname="StreamKMStalled"]
    target_matchers: [alertname=~"StreamKMLagging|StreamKMCheckpointOld"]
    equal: [job]
  # A critical incident is an open incident too.
  - source_matchers: [alertname="StreamKMCriticalIncident"]
    target_matchers: [alertname="StreamKMOutlierIncident"]
    equal: [job]
