// The first view: the map, the segments, the flows, the model's health, alerts and centers.

const MAX_LISTED_SEGMENTS = 64; // Every segment has a view, but lists show only the largest.
const MAX_NARROW_SEGMENTS = 10; // With more, the list is below the map, in several columns.
const MAX_OVERVIEW_INCIDENTS = 3;

const getMemberNoun = (model) => (model.learns_from_entities ? "entities" : "recent events");

/** Return the largest segments, in order of cluster number. */
function listLargestSegments({ segments }) {
  return segments
    .toSorted((a, b) => b.share - a.share)
    .slice(0, MAX_LISTED_SEGMENTS)
    .sort((a, b) => a.cluster - b.cluster);
}

function createSegmentListCard({ model }, span) {
  const segments = listLargestSegments(model);
  const maxShare = Math.max(...segments.map((segment) => segment.share));
  const items = segments.map(({ cluster, name, description, share, ...conditions }) =>
    createElement("li", { "data-key": cluster, style: getSegmentStyle(cluster) },
      createBadge(cluster),
      createElement("div", {},
        createElement("a", { href: getSegmentUrl(cluster) }, name ?? description),
        createSegmentTags(conditions),
        name !== null && createElement("small", {}, description)),
      createElement("div", { class: "share" }, formatPercent(share),
        createElement("div", { class: "bar" },
          createElement("div", { style: `width: ${100 * share / maxShare}%` })))));
  const unlistedCount = model.segments.length - segments.length;
  const subtitle = `and their shares of ${getMemberNoun(model)}`;
  return createCard({ title: "Segments", subtitle, span, id: "segments-card" },
    createElement("ul", { id: "segments" }, items),
    unlistedCount > 0 && createNote(`and ${formatCount(unlistedCount)} smaller ones`));
}

/** Return the parts of an alert's message, with links for the segments that still exist. */
function linkSegments(page, { kind, message, segments }) {
  const generations = new Map(segments);
  return message.split(/\b(cluster \d+)/i).map((part, index) => {
    const cluster = index % 2 ? Number(part.split(" ")[1]) : null;
    const segment = findSegment(page, cluster, generations.get(cluster) ?? null);
    if (!segment) return part;
    const text = kind === "name" ? part : segment.name ?? part; // That message has the name.
    return createElement("a", { href: getSegmentUrl(cluster) }, text);
  });
}

function createAlertCard(page, span) {
  // Incidents have their own list, except in a model file that stores only their messages.
  const alerts = page.alerts.filter(({ kind }) => kind !== "incident" || !page.incidents.length);
  const items = alerts.toReversed().map((alert) =>
    createElement("li", { "data-key": `${alert.time} ${alert.message}` },
      createElement("time", {}, formatDateTime(alert.time)),
      createElement("span", { class: "kind", "data-kind": alert.kind },
        alert.kind.replaceAll("_", " ")),
      linkSegments(page, alert),
      alert.id !== null && createElement("small", {}, "id ", createIdLabel(page, alert.id))));
  return createCard({ title: "Recent alerts", subtitle: "UTC", span, id: "alerts-card" },
    createElement("ul", { id: "alerts", tabindex: 0 }, items),
    !items.length && createNote("None are recorded."));
}

function createHealthCards({ samples }, [inertiaSpan, driftSpan]) {
  const driftSeries = Object.keys(samples.at(-1)?.drift ?? {}).map((signal) =>
    [signal, (sample) => sample.drift[signal]]);
  const driftText = "significant above 1";
  return [
    createCard({ title: "Inertia", subtitle: "lower is closer", span: inertiaSpan, id: "fit-card" },
      createChart("inertia", samples, { inertia: (sample) => sample.inertia })),
    createCard({ title: "Drift", subtitle: driftText, span: driftSpan, id: "drift-card" },
      createChart("drift", samples, Object.fromEntries(driftSeries), { threshold: 1 })),
  ];
}

function createOverview(page) {
  const { model } = page;
  const incidents = sortIncidents(page.incidents).slice(0, MAX_OVERVIEW_INCIDENTS);
  const incidentCard = incidents.length > 0 && createIncidentListCard(page, incidents);
  const hasOpenIncident = incidents[0]?.state === "open";
  const hasWideList = model.segments.length > MAX_NARROW_SEGMENTS;
  return [
    hasOpenIncident && incidentCard,
    createMapCard(page),
    hasWideList && createAlertCard(page, 5),
    createSegmentListCard(page, hasWideList ? 12 : 5),
    model.learns_from_entities && createFlowCard(page),
    !hasOpenIncident && incidentCard,
    ...createHealthCards(page, hasWideList ? [6, 6] : [3, 4]),
    !hasWideList && createAlertCard(page, 5),
    model.features.length > 0 && createFeatureTableCard(page),
    page.medoids?.length > 0 && createMedoidCard(page),
  ];
}
