// The view of one segment: its name, profile, history, flows and example members.

const MAX_NAME_LENGTH = 80; // as in storage/segment_names.py
const TREND_MAX_AGE_MS = 5000;
const PROVISIONAL_TEXT =
  "Its center was added for a burst of outliers, which has not become normal yet.";
const MOVING_TEXT = "Its center is in continuous motion, and the model is following it.";
const FULL_BAR_DEVIATION = 3; // standard deviations

/** Return the features whose values are the model's own centers, not estimates from its sample. */
function listCenterFeatures({ features }) {
  return features.filter((feature, index) => features[index + 1]?.column !== feature.column);
}

/** Create a bar to the left or the right of a midline, for a `deviation` in standard deviations. */
function createDeviationBar(deviation) {
  const width = 50 * Math.min(Math.abs(deviation) / FULL_BAR_DEVIATION, 1);
  const style = `width: ${width}%; margin-left: ${deviation < 0 ? 50 - width : 50}%`;
  const title = `${deviation.toFixed(1)} standard deviations`;
  return createElement("div", { class: "deviation", title },
    createElement("div", { class: deviation > 0 ? "high" : "low", style }));
}

function createNameForm({ cluster, generation, name }) {
  const onsubmit = (event) => {
    event.preventDefault();
    const text = event.target.elements.name.value;
    const successText = text.trim() ? "The name is saved." : "The name is removed.";
    submitEdit(`api/segments/${cluster}/name`, { name: text, generation }, successText);
  };
  // The key discards the typed text if the cluster is reseeded meanwhile.
  return createElement("form", { onsubmit, "data-key": generation },
    createElement("input", {
      name: "name", value: name ?? "", maxlength: MAX_NAME_LENGTH, autocomplete: "off",
      placeholder: "Name this segment", "aria-label": "Segment name",
    }),
    createElement("button", { class: "primary", disabled: viewState.edit?.isPending }, "Save name"),
    createEditStatus());
}

function createProfileCard({ model }, segment) {
  const centerFeatures = new Set(listCenterFeatures(model));
  const rows = model.features.map((feature, index) =>
    createRow(index, createFeatureLabel(feature),
      createElement("b", {}, formatFeatureValue(feature, segment.values[index])),
      formatFeatureValue(feature, feature.overall),
      centerFeatures.has(feature) ? createDeviationBar(segment.deviations[index]) : ""));
  return createCard({ title: "Profile", span: 6, id: "profile-card" },
    createTable("profile", ["Feature", "Segment", "All", "Difference"], rows),
    createNote(model.footnote));
}

function createTrendCard({ model }, segment) {
  const path = `page/segments/${segment.cluster}/trend`;
  const trend = getResource(path, { maxAgeMs: TREND_MAX_AGE_MS, version: segment.generation });
  const createCharts = (points) => {
    const getDeviation = (feature) => Math.abs(segment.deviations[model.features.indexOf(feature)]);
    const features = listCenterFeatures(model).filter(({ column }) => column in points[0].center);
    viewState.column ??= features.toSorted((a, b) => getDeviation(b) - getDeviation(a))[0]?.column;
    const { column } = viewState;
    const onchange = (event) => updateViewState({ column: event.target.value });
    const options = features.map((each) => createElement("option",
      { value: each.column, selected: each.column === column },
      `${each.column} (${each.statistic})`));
    return [
      model.learns_from_entities
        ? createChart("size", points, { entities: (point) => Math.round(point.size) })
        : createChart("size", points, { share: (point) => point.share },
          { yaxis: { tickformat: ".1~%", hoverformat: ".1%" } }),
      features.length > 0 && [
        createElement("h2", { class: "with-control" }, "Center over time",
          createElement("select", { onchange, "aria-label": "Feature" }, options)),
        createChart("center", points, { center: (point) => point.center[column] },
          { yaxis: { rangemode: "normal" } }),
      ],
    ];
  };
  const subtitle = model.learns_from_entities ? "entities" : "share of recent events";
  return createCard({ title: "Size over time", subtitle, span: 6, id: "trend-card" },
    createResourceContent(trend, createCharts, "No history is recorded for this segment."));
}

function createSegmentFlowCards(page, { cluster }) {
  const createSide = (title, side, otherSide, boundaryText) => {
    const absentText = `No entity has moved ${otherSide} another current segment.`;
    const createContent = (allFlows) => {
      const flows = allFlows.filter((flow) => flow[side] === cluster);
      const moves = selectMoves(page, flows);
      const boundaryCount = sumFlows(flows.filter((flow) => flow[otherSide] === null));
      return [
        moves.length ? createFlowDiagram(page, moves, `flows-${side}`) : createNote(absentText),
        boundaryCount > 0 && createNote(`${boundaryText}: ${formatCount(boundaryCount)}`),
      ];
    };
    return createCard({ title, span: 6, id: `flows-${side}-card` },
      createResourceContent(getFlows(), createContent, absentText));
  };
  return [
    createSide("Flows in", "to", "from", "New entities"),
    createSide("Flows out", "from", "to", "Expired or deleted"),
  ];
}

function createMemberCard(page, { cluster, generation }) {
  const features = listCenterFeatures(page.model);
  const labels = features.map((feature) => createFeatureLabel(feature, false));
  const createMemberTable = (members) => createTable("members",
    [members[0].id === null ? "Example" : "Id", ...labels],
    members.map(({ id, values }, index) =>
      createRow(index, id === null ? String(index + 1) : createIdLabel(page, id),
        features.map((feature) => formatFeatureValue(feature, values[feature.column])))));
  const path = `page/segments/${cluster}/members`;
  // They are loaded once, so that they do not change while the user reads them.
  const members = getResource(path, { version: generation, isComplete: (data) => data.length > 0 });
  const absentText = page.is_redacted
    ? "A report has example members only with --raw-rows." : "None are available yet.";
  return createCard({ title: "Example members", id: "members-card" },
    createResourceContent(members, createMemberTable, absentText));
}

function createSegmentView(page, clusterText) {
  const { model } = page;
  const segment = findSegment(page, parseFloat(clusterText));
  if (!segment) return [createMessageCard(`There is no segment ${clusterText}.`)];
  return [
    createHeadingCard({
      heading: [createBadge(segment.cluster), getSegmentName(segment), createSegmentTags(segment)],
      text: [
        segment.description,
        segment.is_provisional && createElement("small", {}, PROVISIONAL_TEXT),
        segment.is_moving && createElement("small", {}, MOVING_TEXT),
      ],
      controls: page.can_edit && createNameForm(segment),
      figures: [
        ["Entities", model.entity_count && formatCount(segment.share * model.entity_count)],
        ["Share", formatPercent(segment.share)],
        ["Generation", segment.generation],
      ],
    }),
    createProfileCard(page, segment),
    createTrendCard(page, segment),
    ...(model.has_entities ? createSegmentFlowCards(page, segment) : []),
    createMemberCard(page, segment),
  ];
}
