# Apache Kafka, workers on the demo stream, Prometheus, Alertmanager and Grafana:
#   STREAMKM_TOKEN=a-secret docker compose -f deploy/compose.yaml up --build
# Only loopback ports are published, because only the workers require authentication.
name: streamkm

x-streamkm: &streamkm
  build: {context: .., dockerfile: deploy/Dockerfile}
  volumes: ["./streamkm.yaml:/etc/streamkm/config.yaml:ro"]
  depends_on:
    topic: {condition: service_completed_successfully}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  kafka:
    image: &kafka apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      # The demo stream never ends, so limit its disk usage.
      KAFKA_LOG_RETENTION_BYTES: 268435456
      KAFKA_LOG_SEGMENT_BYTES: 67108864
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server localhost:19092 --list
      interval: 10s
      timeout: 20s
      retries: 12

  topic:
    image: *kafka
    command: >
      /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
      --create --if-not-exists --topic orders --partitions 4
    depends_on:
      kafka: {condition: service_healthy}

  worker:
    <<: *streamkm
    environment:
      STREAMKM_TOKEN: ${STREAMKM_TOKEN:-}
    deploy: {replicas: 2}
    ports: ["127.0.0.1::9464"]  # `docker compose port worker 9464` prints the host port
    mem_limit: 1g
    stop_grace_period: 30s

  order-worker:  # a second group, which reports bursts of unusual orders as incidents
    <<: *streamkm
    command: >
      run -c /etc/streamkm/config.yaml --set http.host=0.0.0.0 --set http.port=9464
      --set alerts.alertmanager.url=http://alertmanager:9093
    environment:
      STREAMKM_BROKER: kafka:19092
    volumes: ["../streamkm/demo/orders.yaml:/etc/streamkm/config.yaml:ro"]
    mem_limit: 1g

  producer:
    <<: *streamkm
    command: [demo, --produce-only, -c, /etc/streamkm/config.yaml]
    healthcheck: {disable: true}

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command: [--config.file=/etc/alertmanager/alertmanager.yaml, --storage.path=/alertmanager]
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["./prometheus/alertmanager.yaml:/etc/alertmanager/alertmanager.yaml:ro"]

  grafana:
    image: grafana/grafana:12.3.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/streamkm.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  kafka:
