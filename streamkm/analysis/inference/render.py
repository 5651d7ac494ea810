"""Renders a proposal as a YAML configuration with comments."""

import json
import re
from typing import Any

import msgspec
import numpy as np

from streamkm.analysis.inference.profile import FieldAdvice
from streamkm.analysis.inference.proposal import Proposal
from streamkm.analysis.inference.selection import has_repeats, select_entity_id
from streamkm.analysis.inference.trial import Trial
from streamkm.config import Config
from streamkm.config.features import InputConfig
from streamkm.features.values import escape_text, format_value

_FILTER_DESCRIPTIONS = {
    "where": "by input.where",
    "no_id": "for having no id",
    "no_elements": "for having no element in input.explode",
}
_MIN_CORRELATION = 0.9  # two such features are nearly duplicates
_MAX_COMPARED = 256  # features in the correlation matrix, whose cost is quadratic
_MAX_PAIRS = 20  # correlated pairs that are listed
_YAML_WORDS = {"true", "false", "yes", "no", "on", "off", "null", "y", "n", "nan", "inf"}


def render_config(
    proposal: Proposal, config: Config, topic: str | None, trial: Trial | None = None
) -> str:
    """Return `proposal` as YAML.

    Args:
        proposal: The inferred settings.
        config: The settings with which the sample was read.
        topic: The topic of the sample, or None for a file.
        trial: The result of the configuration on the sample, once it is known.
    """
    sections = [
        _format_trial(trial) if trial else [],
        _format_features(proposal),
        _format_excluded_fields(proposal, config),
        _format_correlations(proposal) if trial and proposal.mode == "events" else [],
        [*_format_id(proposal), *_format_time(proposal, config)],
        _format_model(proposal),
        _format_expected_count(proposal),
        _format_input(proposal, config),
        _format_kafka(config, topic, trial) if trial else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _format_trial(trial: Trial) -> list[str]:
    lines = [
        f"# Suggested by `streamkm init` from {trial.used_count:,} events. Review it before use.",
        f"# On the sample: {trial.used_count:,} rows used, {trial.filtered_counts.total():,} "
        f"filtered, {len(trial.rejects):,} rejected.",
    ]
    for reason, count in trial.filtered_counts.items():
        lines.append(f"#   {count:,} filtered {_FILTER_DESCRIPTIONS[reason]}.")
    if trial.rejects:
        lines.append(f"#   The first reject: {escape_text(trial.rejects[0].detail)}")
    return lines


def _format_features(proposal: Proposal) -> list[str]:
    lines = ["features:"] + [
        f"  {_format_yaml(name)}:{_format_options(feature.options)}  # {feature.reason}"
        for name, feature in proposal.features.items()
    ]
    if any("weight" in feature.options for feature in proposal.features.values()):
        lines.append("# Categories and booleans have half weight, to favor numeric features.")
    return lines


def _format_excluded_fields(proposal: Proposal, config: Config) -> list[str]:
    used = [advice for feature in proposal.features.values() for advice in feature.inputs]
    time_field = proposal.time_field if _is_time_enabled(proposal, config) else None
    used += filter(None, [proposal.id_field, time_field])
    used_names = {advice.name for advice in used}
    lines = [
        f"#   {format_value(advice.name)}: {advice.reason}"
        + "; add it with an aggregate, such as mean"
        * (advice.role == "feature" and proposal.mode != "metrics")
        for advice in proposal.table.advice
        if advice.name not in used_names
    ]
    return ["# Left out:", *lines] if lines else []


def _format_correlations(proposal: Proposal) -> list[str]:
    features = [advice for feature in proposal.features.values() for advice in feature.inputs]
    lines = [
        f"#   {format_value(a)} and {format_value(b)}: r = {correlation:.2f}"
        for a, b, correlation in _find_correlated_pairs(features)
    ]
    title = "# Strongly correlated, so counted twice. Remove one, or halve both weights:"
    return [title, *lines] if lines else []


def _format_source(advice: FieldAdvice) -> str:
    return _format_yaml(advice.field.source_options if advice.field.expression else advice.name)


def _format_id(proposal: Proposal) -> list[str]:
    if (advice := proposal.id_field) is None:
        if proposal.mode == "metrics":
            return ["# No field looks like a host or a device, so each feature is one series."]
        return ["# No field looks like an id. Results carry each event's offset and row."]
    setting = f"id_field: {_format_source(advice)}"
    if proposal.mode != "events":
        return [f"{setting}  # {_describe_repeats(advice)}"]
    lines = [f"{setting}  # {advice.reason}; copied to each result"]
    entity_id = select_entity_id(proposal.table.advice, proposal.table.row_count)
    if entity_id and entity_id.role == "id" and has_repeats(entity_id):
        lines += [
            f"# The ids in {format_value(entity_id.name)} repeat: {_describe_repeats(entity_id)}.",
            "# To segment those entities instead of events, run `streamkm init --mode entities`.",
        ]
    return lines


def _format_model(proposal: Proposal) -> list[str]:
    if proposal.mode == "metrics":
        return ["model:", "  learn_from: events  # clusters label events; baselines open incidents"]
    return ["model:", "  k: auto  # or a number of segments; `streamkm suggest-k` compares them"]


def _format_expected_count(proposal: Proposal) -> list[str]:
    if proposal.mode != "metrics" or proposal.id_field is None:
        return []
    count = proposal.id_field.distinct_count
    return ["entities:", f"  expected_count: {count}  # more entities need a larger deviation"]


def _describe_repeats(advice: FieldAdvice) -> str:
    return f"{advice.distinct_count:,} entities have {advice.present_count:,} events"


def _is_time_enabled(proposal: Proposal, config: Config) -> bool:
    """Event time changes how a model of events ages, so there it is only suggested."""
    return proposal.mode != "events" or config.time_field is not None


def _format_time(proposal: Proposal, config: Config) -> list[str]:
    advice, has_entities = proposal.time_field, proposal.mode == "entities"
    if advice is None:
        return ["# No field looks like a time. Set time_field for recency."] * has_entities
    setting = f"time_field: {_format_source(advice)}"
    if _is_time_enabled(proposal, config):
        return [f"{setting}  # {advice.reason}"]
    return [f"# {setting}  # to age the model by this time"]


def _format_input(proposal: Proposal, config: Config) -> list[str]:
    """Return the settings that read and select the events, without credentials."""
    settings = {
        name: value
        for name, value in msgspec.structs.asdict(config.input).items()
        if name != "registry" and value != getattr(InputConfig(), name)
    }
    if url := config.input.registry.url:
        settings["registry"] = {"url": re.sub(r"//[^/]*@", "//", url)}
    if explode := proposal.table.explode:
        settings["explode"] = explode if explode[1:] else explode[0]
    if conditions := proposal.conditions:
        settings["where"] = f"({') AND ('.join(conditions)})" if conditions[1:] else conditions[0]
    comments = {"explode": "  # each element is an event", "where": "  # other events are filtered"}
    lines = [
        f"  {name}: {_format_yaml(value)}{comments.get(name, '')}"
        for name, value in settings.items()
    ]
    return ["input:", *lines] if lines else []


def _format_kafka(config: Config, topic: str | None, trial: Trial) -> list[str]:
    if topic is None:
        return ["# kafka: {bootstrap_servers: localhost:9092, topic: features}"]
    lines = [
        "kafka:  # add the security settings here, if the cluster has any",
        f"  bootstrap_servers: {_format_yaml(config.kafka.bootstrap_servers)}",
        f"  topic: {_format_yaml(topic)}",
    ]
    if trial.row_count < 2 * trial.message_count:
        lines.append("  client: confluent  # the faster client for one event in each message")
    elif config.kafka.client == "confluent":
        lines.append("  client: confluent")
    return lines


def _format_options(options: dict[str, Any]) -> str:
    return f" {_format_yaml(options)}" if options else ""


def _format_yaml(value: Any) -> str:
    """Return `value` as one line of YAML. Text is escaped, so it cannot be syntax or a variable."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_format_yaml, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if (
        re.fullmatch(r"\$key|[^\W\d][\w.-]*|[1-9]\d{0,8}", value)
        and value.lower() not in _YAML_WORDS
    ):
        return value
    text = json.dumps(value, ensure_ascii=False).replace("${", "\\x24{")
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _find_correlated_pairs(features: list[FieldAdvice]) -> list[tuple[str, str, float]]:
    compared = [field for field in features if field.numbers is not None][:_MAX_COMPARED]
    if len(compared) < 2:
        return []
    columns = np.array([field.numbers for field in compared])
    columns = np.nan_to_num(columns - np.nanmean(columns, axis=1, keepdims=True))
    columns /= np.linalg.norm(columns, axis=1, keepdims=True) + 1e-300
    correlation = np.triu(columns @ columns.T, 1)
    pairs = [
        (compared[a].name, compared[b].name, correlation[a, b])
        for a, b in np.argwhere(abs(correlation) >= _MIN_CORRELATION)
    ]
    return sorted(pairs, key=lambda pair: -abs(pair[2]))[:_MAX_PAIRS]
