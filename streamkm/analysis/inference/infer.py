"""The steps of `streamkm init`: sample, unwrap, propose, test and render."""

from collections import Counter

from streamkm.analysis.inference.envelope import EventTable, unwrap_events
from streamkm.analysis.inference.feature_options import MAX_REJECT_FRACTION
from streamkm.analysis.inference.proposal import Mode, Proposal, propose_config
from streamkm.analysis.inference.render import render_config
from streamkm.analysis.inference.sample import EventSource, Sample
from streamkm.analysis.inference.trial import Trial, run_trial
from streamkm.config import Config
from streamkm.errors import InputError
from streamkm.features.values import format_value

_MAX_TRIAL_COUNT = 10  # each decodes the whole sample
# The reject reasons that another choice of fields can avoid.
_VALUE_REASONS = ("bad_value", "not_finite", "bad_time", "bad_id")


def infer_config_text(
    source: EventSource,
    name: str,
    config: Config,
    *,
    mode: Mode = "events",
    topic: str | None = None,
) -> str:
    """Return a commented YAML configuration that accepts the ordinary rows of a sample.

    Args:
        source: The input.
        name: The name of the input, for errors.
        config: The settings with which the input is read.
        mode: Whether to cluster events or entities with aggregates, or to watch metrics.
        topic: The topic of the input, or None for a file.

    Raises:
        InputError: No such configuration was found. The message names the cause.
    """
    sample = Sample.from_events(source, name)
    table = unwrap_events(sample.events, config.input.explode_paths)
    _check_table(table, name)
    if sample.is_positional:  # every element of the array must be a feature
        for advice in table.advice:
            advice.role = "feature"
    for _ in range(_MAX_TRIAL_COUNT):
        proposal = propose_config(table, mode, config, name)
        trial = run_trial(render_config(proposal, config, topic), source)
        empty_count = sum(reject.reason == "no_features" for reject in trial.rejects)
        if empty_count > MAX_REJECT_FRACTION * trial.row_count and not sample.is_positional:
            proposal.conditions.append(_format_presence_condition(proposal))
            trial = run_trial(render_config(proposal, config, topic), source)
        if sample.is_positional or not _exclude_rejecting_fields(proposal, trial):
            break
    value_rejects = [reject for reject in trial.rejects if reject.reason in _VALUE_REASONS]
    if not trial.used_count or len(value_rejects) > max(MAX_REJECT_FRACTION * trial.row_count, 1):
        rejects = value_rejects or trial.rejects
        raise InputError(
            f"The inferred configuration uses only {trial.used_count:,} of the {trial.row_count:,} "
            f"rows of {name}. {rejects[0].detail if rejects else 'Check input.where.'}"
        )
    return render_config(proposal, config, topic, trial)


def _check_table(table: EventTable, name: str) -> None:
    """Raise InputError if the input was not split into rows and columns."""
    if not table.row_count:
        raise InputError(f"{name} has only deletes or empty arrays. Sample more events.")
    # The default JSON of pandas: {"spend": {"0": 1.5, "1": 2.5}}.
    row_labels = [path.partition(".")[2].rpartition(".")[2] for path in table.fields]
    if table.row_count == 1 and row_labels and all(map(str.isdecimal, row_labels)):
        raise InputError(
            f"{name} is one JSON object that holds a whole table. Save an object for each "
            "row, one to a line or in an array."
        )
    if len(table.fields) == 1:
        (field,) = table.fields.values()
        texts = [field.name, *field.cells.values()]
        if any(all(isinstance(t, str) and delimiter in t for t in texts) for delimiter in ",;\t| "):
            raise InputError(
                f"{name} reads as one column, {format_value(field.name)}. "
                "Name every column in the header, and set input.delimiter if it is a space."
            )


def _format_presence_condition(proposal: Proposal) -> str:
    """Return the SQL that filters the events of a type that has none of the features."""
    return " OR ".join(
        f"{advice.field.sql}{'::DOUBLE' * advice.is_number} IS NOT NULL"
        for feature in proposal.features.values()
        for advice in feature.inputs
    )


def _exclude_rejecting_fields(proposal: Proposal, trial: Trial) -> bool:
    """Mark the fields that reject too many rows as unused. Return whether there are any."""
    details = [reject.detail for reject in trial.rejects if reject.reason in _VALUE_REASONS]
    if len(details) <= max(MAX_REJECT_FRACTION * trial.row_count, 1):
        return False
    inputs = {f"features.{name}": feature.inputs for name, feature in proposal.features.items()}
    for setting in ("id_field", "time_field"):
        inputs[setting] = tuple(filter(None, [getattr(proposal, setting)]))
    # A detail starts with the setting whose SQL failed, or with the quoted source of a bad value.
    settings_by_prefix = {
        prefix: setting
        for setting, fields in inputs.items()
        for advice in fields
        for prefix in (
            f"{setting}.expression fails",
            f"{setting} fails",
            f"{format_value(advice.field.expression or advice.name)} is",
        )
    }
    matches = [
        (setting, detail)
        for detail, _ in Counter(details).most_common(_MAX_TRIAL_COUNT)
        for prefix, setting in settings_by_prefix.items()
        if detail.startswith(prefix)
    ]
    for setting, detail in matches[:1]:
        for advice in inputs[setting]:
            advice.role, advice.reason = "unused", f"a cause of rejects: {detail.rstrip('.')}"
    return bool(matches)
