// The view of one entity: its features against its segment's, and its recent transitions.

const ENTITY_MAX_AGE_MS = 2000;
const NO_TRANSITION_LOG_TEXT = "Only the live page of a model that learns from entities has them, "
  + "and a group needs outputs.transitions.";
const CAUSE_TEXTS = {
  first: "its first event", event: "an event", time: "time passed", model: "the model changed",
  expired: "expired or deleted",
};

/** Return the entity `id` if it is an example member in this report. */
function findEmbeddedEntity(id) {
  return Object.entries(embeddedData)
    .flatMap(([path, members]) => (path.endsWith("/members") ? members : []))
    .find((member) => member.id === id);
}

/** Return how far `value` is from `center`, in standard deviations of all members. */
function computeDeviation(feature, value, center) {
  const toModelUnits = feature.statistic === "geometric mean"
    ? (number) => Math.sign(number) * Math.log1p(Math.abs(number))
    : (number) => number;
  const isDefined = isPresent(value) && isPresent(center) && feature.scale > 0;
  return isDefined ? (toModelUnits(value) - toModelUnits(center)) / feature.scale : 0;
}

function createComparisonCard({ model }, entity, segment) {
  const rows = listCenterFeatures(model).map((feature) => {
    const value = entity.values[feature.column];
    const center = segment?.values[model.features.indexOf(feature)];
    return createRow(feature.column, createFeatureLabel(feature),
      createElement("b", {}, formatFeatureValue(feature, value)),
      formatFeatureValue(feature, center),
      formatFeatureValue(feature, feature.overall),
      createDeviationBar(computeDeviation(feature, value, center)));
  });
  const subtitle = "against the center of its segment";
  return createCard({ title: "Features", subtitle, span: 6, id: "comparison-card" },
    createTable("comparison", ["Feature", "Entity", "Segment", "All", "Difference"], rows));
}

/** Create the label of a past or current membership. `name` is the name at that time. */
function createMembershipLabel(page, cluster, generation, name) {
  if (cluster === null) return createElement("span", { class: "note" }, "no segment");
  const segment = findSegment(page, cluster, generation);
  return segment
    ? createSegmentLink(segment)
    : createElement("span", {}, `${name ?? `Segment ${cluster}`} (replaced)`);
}

function createTransitionCard(page, entity) {
  const createList = (transitions) => createElement("ul", { id: "transitions" },
    transitions.map((each) => createElement("li", { "data-key": each.time },
      createElement("small", {}, `${formatTime(each.time)} · ${CAUSE_TEXTS[each.cause]}`),
      createElement("div", {},
        createMembershipLabel(page, each.from_cluster, each.from_generation, each.from_name),
        "→",
        createMembershipLabel(page, each.to_cluster, each.to_generation, each.to_name)))));
  // The search reads the end of a topic, so it is repeated only after another transition.
  const version = `${entity.cluster} ${entity.generation} ${entity.since}`;
  const isComplete = (data) => !data?.length || data[0].to_cluster === entity.cluster;
  const path = `page/transitions?id=${encodeURIComponent(entity.id)}`;
  const transitions = getResource(path, { version, isComplete });
  const absentText = transitions.data === null
    ? NO_TRANSITION_LOG_TEXT : "It has none among the latest transitions.";
  return createCard({ title: "Recent transitions", span: 6, id: "transitions-card" },
    createResourceContent(transitions, createList, absentText));
}

function createEntityView(page, id) {
  const { data: entity, error } = embeddedData
    ? { data: findEmbeddedEntity(id) }
    : getResource(`page/entity?id=${encodeURIComponent(id)}`, { maxAgeMs: ENTITY_MAX_AGE_MS });
  if (error || !entity) {
    const absentText = embeddedData ? "This report does not contain that entity." : "Loading…";
    // An id can begin or end with a space, but a pasted one may do so by accident.
    const trimmedId = id.trim();
    const suggestion = trimmedId !== "" && trimmedId !== id
      && [" Without its outer spaces: ", createIdLabel(page, trimmedId)];
    return [createMessageCard([`${id}: ${error ?? absentText}`, suggestion])];
  }
  const { cluster, generation, name } = entity;
  return [
    createHeadingCard({
      heading: entity.id,
      text: createMembershipLabel(page, cluster, generation, name),
      figures: [
        ["In this segment since", entity.since && formatTime(entity.since)],
        ["Last event", entity.last_seen && formatTime(entity.last_seen)],
      ],
    }),
    createComparisonCard(page, entity, findSegment(page, cluster, generation)),
    createTransitionCard(page, entity),
  ];
}
