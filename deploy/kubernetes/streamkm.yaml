# Put your own brokers, topic and features here. ${NAME} reads the Secret called streamkm.
kafka:
  bootstrap_servers: kafka:9092
  topic: features
  group: streamkm
features: [sessions, spend, dwell]
id_field: user_id
model: {k: 8}
http:
  host: 0.0.0.0
  port: 9464
  token: ${STREAMKM_TOKEN:-}  # without one, only metrics and health are served
log: {format: json}
