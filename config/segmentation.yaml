# Customer segments from a topic of per-user features. docs/configuration.md has every setting.
#
#   streamkm check -c config/segmentation.yaml
#   streamkm run -c config/segmentation.yaml
#
# An event:
#   {"user_id": "u17", "recency_days": 3, "orders": 12, "spend": 640.5,
#    "profile": {"subscriber": true}, "channel": "app"}

kafka:
  bootstrap_servers: ${KAFKA_BOOTSTRAP_SERVERS:-localhost:9092}
  topic: customer-features
  group: segments           # workers of one group share one model; it also names their topics
  start: earliest           # a new group learns from what the topic already holds
  # tls: true
  # sasl: {mechanism: SCRAM-SHA-512, username: streamkm, password: ${KAFKA_PASSWORD}}

# Only what is named here is a feature, so an id or a date can't become one by accident.
features:
  recency_days: {log: true} # counts and amounts have long tails, which a log pulls in
  orders: {log: true}
  spend: {log: true}
  subscriber: {path: profile.subscriber, boolean: true, weight: 0.5}
  channel: {categories: [web, app, store], weight: 0.5}  # half the say of an amount
id_field: user_id           # comes back in each result, exactly as it was sent

model:
  k: 6                      # `streamkm suggest-k` recommends a number
  half_life: 30d            # of event time; keep it longer than the weekly cycle

outputs:
  segments: true            # segments.segments: each user's latest segment, compacted, to join on
  runner_up: true           # results also name the second-nearest cluster
