// The list of incidents, and the view of one. alerting/records.py defines their fields.

const CLOSE_TEXTS = {
  quiet: "The events returned to their baseline.",
  adopted: "The deviation lasted or recurred, and the model has learned it.",
  accepted: "It was accepted as normal.",
  end_of_input: "The input ended.",
  model_replaced: "The model was replaced.",
};
const DECISIONS = [
  ["accepted", "Accept", "This is normal: close the incident, and learn it."],
  ["rejected", "Reject", "This is a fault: never learn it, and open another if it repeats."],
];

/** Return the open incidents and then the closed ones, each newest first. */
function sortIncidents(incidents) {
  return incidents.toSorted((a, b) =>
    (b.state === "open") - (a.state === "open") || b.number - a.number);
}

function createIncidentTags({ state, severity, decision }) {
  return [
    createTag(state, state === "open" ? "critical" : ""),
    createTag(severity, severity),
    decision !== null && createTag(decision),
  ];
}

function describeDeviation({ feature, value, baseline }) {
  if (value === null) return feature;
  const text = `${feature} ${formatNumber(value)}`;
  return baseline === null ? text : `${text}, usually ${formatNumber(baseline)}`;
}

function formatChange({ value, baseline }) {
  if (typeof value !== "number" || typeof baseline !== "number") return MISSING_TEXT;
  if (baseline > 0 && value >= 2 * baseline) return `${formatNumber(value / baseline)}×`;
  return `${value >= baseline ? "+" : ""}${formatNumber(value - baseline)}`;
}

/** Create the text that tells which entity, such as a host, an incident concerns. */
function createFirstIdLabel(page, ids) {
  return ids.length > 0 && [" · ", createIdLabel(page, ids[0]), ids.length > 1 && " and others"];
}

function createIncidentListCard(page, incidents) {
  const items = incidents.map((incident) => createElement("li", { "data-key": incident.key },
    createElement("div", {},
      createElement("a", { href: `#/incidents/${incident.number}` }, `Incident ${incident.number}`),
      createIncidentTags(incident)),
    createElement("div", {}, incident.deviations.map(describeDeviation).join("; "),
      createFirstIdLabel(page, incident.example_ids)),
    createElement("small", {},
      `${formatTime(incident.start_time)} · ${formatCount(incident.count)} `
        + (incident.count === 1 ? "event" : "events"))));
  const hasMore = page.incidents.length > incidents.length;
  const subtitle = hasMore
    && createElement("a", { href: "#/incidents" }, `all ${page.incidents.length}`);
  const absentText = page.model.learns_from_entities
    ? "A model that learns from entities opens no incidents." : "There have been none.";
  return createCard({ title: "Incidents", subtitle, id: "incidents-card" },
    createElement("ul", { id: "incidents" }, items),
    !items.length && createNote(absentText));
}

function createDecisionCard(incident) {
  const rows = DECISIONS.map(([decision, label, explanation]) => {
    const onclick = () => submitEdit(
      "api/incidents/decision", { key: incident.key, decision }, `The incident is ${decision}.`);
    const disabled = viewState.edit?.isPending || incident.decision === decision;
    return createElement("div", { class: "decision" },
      createElement("button", { class: decision, onclick, disabled }, label), explanation);
  });
  return createCard({ title: "Decision", id: "decision-card" }, rows, createEditStatus());
}

function createExampleCard(page, { example_ids: ids, partition, offset, row }) {
  const position = `partition ${partition}, offset ${offset}${row ? `, row ${row}` : ""}`;
  const absentText = page.is_redacted
    ? "A report has ids only with --raw-rows." : "Its events have no ids.";
  return createCard({ title: "Example ids", span: 5, id: "examples-card" },
    createElement("ul", { id: "example-ids" },
      ids.map((id) => createElement("li", {}, createIdLabel(page, id)))),
    !ids.length && createNote(absentText),
    offset !== null && createNote(`Opened by the event at ${position}.`));
}

function createDeviationCard(page, { deviations }) {
  const header = ["Feature", "Value", ...(page.is_redacted ? [] : ["Baseline", "Change"])];
  const rows = deviations.map((deviation) =>
    createRow(deviation.feature, createFeatureLabel({ column: deviation.feature }, false),
      createElement("b", {}, formatNumber(deviation.value)),
      !page.is_redacted && [formatNumber(deviation.baseline), formatChange(deviation)]));
  return createCard({ title: "Deviations", span: 7, id: "deviations-card" },
    createTable("deviations", header, rows),
    page.is_redacted && createNote("A report has an event's values only with --raw-rows."));
}

function createIncidentView(page, numberText) {
  if (!numberText) return [createIncidentListCard(page, sortIncidents(page.incidents))];
  const incident = page.incidents.find(({ number }) => number === Number(numberText));
  if (!incident) return [createMessageCard(`There is no incident ${numberText} in the history.`)];
  const { start_time: startTime, end_time: endTime } = incident;
  return [
    createHeadingCard({
      heading: [`Incident ${incident.number}`, createIncidentTags(incident)],
      text: CLOSE_TEXTS[incident.reason] ?? (incident.state === "open" && "Its events continue."),
      figures: [
        ["Start", formatTime(startTime)],
        ["End", endTime === null ? "still open" : formatTime(endTime)],
        ["Duration", endTime !== null && formatDuration(Math.abs(endTime - startTime))],
        ["Events", formatCount(incident.count)],
      ],
    }),
    createDeviationCard(page, incident),
    createExampleCard(page, incident),
    page.can_edit && createDecisionCard(incident),
  ];
}
