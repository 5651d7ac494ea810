"""The adapter for confluent-kafka (librdkafka), the faster client for small record batches."""

from streamkm.kafka.confluent.admin import Admin
from streamkm.kafka.confluent.consumer import Consumer
from streamkm.kafka.confluent.producer import Producer

__all__ = ["Admin", "Consumer", "Producer"]
