"""The whole configuration. Every section has defaults."""

from typing import get_args

from streamkm.config.alerts import AlertsConfig
from streamkm.config.base import Section
from streamkm.config.entities import EntitiesConfig
from streamkm.config.features import Features, FieldExpression, InputConfig, LimitsConfig
from streamkm.config.kafka import KafkaConfig
from streamkm.config.server import HttpConfig, LogConfig
from streamkm.config.worker import (
    BatchConfig,
    CheckpointConfig,
    ModelConfig,
    OutliersConfig,
    OutputName,
    OutputsConfig,
)
from streamkm.errors import ConfigError


class Config(Section, frozen=True):
    """The root section. docs/configuration.md describes every setting."""

    kafka: KafkaConfig = KafkaConfig()
    features: Features = ()
    id_field: str | FieldExpression | None = None
    time_field: str | FieldExpression | None = None
    input: InputConfig = InputConfig()
    limits: LimitsConfig = LimitsConfig()
    batch: BatchConfig = BatchConfig()
    entities: EntitiesConfig = EntitiesConfig()
    model: ModelConfig = ModelConfig()
    outliers: OutliersConfig = OutliersConfig()
    outputs: OutputsConfig = OutputsConfig()
    alerts: AlertsConfig = AlertsConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    http: HttpConfig = HttpConfig()
    log: LogConfig = LogConfig()

    def __post_init__(self) -> None:
        reserved_topics: dict[str | None, str] = {self.kafka.topic: "the input topic"}
        state_topics = {f"{self.kafka.group}.{name}" for name in ("model", "history", "summaries")}
        if self.kafka.topic in state_topics:
            raise ConfigError("kafka.topic is one of the group's own topics. Use another name.")
        reserved_topics |= dict.fromkeys(state_topics, "one of the group's own topics")
        for output in get_args(OutputName):
            if (topic := self.outputs.get_topic(output, self.kafka.group)) in reserved_topics:
                raise ConfigError(
                    f"outputs.{output} is {reserved_topics[topic]}, {topic}. Use another name."
                )
