# Alerts on unusual payments. docs/configuration.md has every setting.
#
#   streamkm check -c config/anomaly.yaml
#   streamkm run -c config/anomaly.yaml
#
# An event:
#   {"payment_id": "p90210", "at": "2026-03-01T12:00:00Z", "amount": 42.9,
#    "payments_last_hour": 1, "km_from_home": 3.5, "account_age_days": 812}

kafka:
  bootstrap_servers: ${KAFKA_BOOTSTRAP_SERVERS:-localhost:9092}
  topic: payments
  group: payment-watch
  client: confluent         # the faster client where each message holds one event
  start: latest             # a new group raises no alerts about the past

features:
  amount: {log: true, missing: reject}  # a payment without an amount goes to the rejects topic
  payments_last_hour: {log: true}
  km_from_home: {log: true}
  account_age_days: {log: true}
id_field: payment_id
time_field: at              # without it, the Kafka timestamp is the event's time

batch:
  max_wait: 5ms             # a sooner alert, for a little more CPU

model:
  k: 16                     # enough centres to cover every ordinary kind of payment
  half_life: 7d
  # frozen: true            # once trained: score and watch for drift, but learn no attack

outliers:
  threshold: auto           # each cluster's own fence; an outlier is beyond all of them
  alerts_per_second: 100    # past this, incidents alone count the outliers
  incident_events: 20       # this many similar outliers, or two extreme ones, open an incident
  incident_gap: 5m          # and this much event time without them closes it

outputs:
  assignments: false        # only alerts and rejects are wanted
  alerts: payment-alerts

log:
  format: json
