// The table of all centers: a row for each segment, sortable by any column.

const MAX_SHADED_DEVIATION = 2; // standard deviations
const MAX_UNWRAPPED_LENGTH = 14; // characters of a feature's name
const MAX_SHADE_OPACITY = 0.4; // keeps the contrast of the text above 4.5:1

/** Create a feature's name with the statistic of its values. The name can wrap at underscores. */
function createFeatureLabel(feature, hasStatistic = true) {
  const { column, statistic } = feature;
  const isLong = column.length > MAX_UNWRAPPED_LENGTH;
  return createElement("span", { class: isLong ? "feature long" : "feature" },
    isLong ? column.split(/(?<=[_.=])/).map((part) => [part, createElement("wbr")]) : column,
    hasStatistic && [" ", createElement("small", {}, statistic)]);
}

/** Create a td element, shaded in proportion to `deviation` (in standard deviations). */
function createShadedCell(text, deviation) {
  const opacity = MAX_SHADE_OPACITY * Math.min(Math.abs(deviation) / MAX_SHADED_DEVIATION, 1);
  const style = `background: rgb(var(--${deviation > 0 ? "high" : "low"}) / ${opacity})`;
  return createElement("td", { style }, text);
}

function createSortHeader(key, label, sort) {
  const isActive = sort.key === key;
  const isDescending = isActive ? !sort.isDescending : key !== "cluster";
  const onclick = () => updateViewState({ sort: { key, isDescending } });
  return createElement("th",
    { "aria-sort": isActive && (sort.isDescending ? "descending" : "ascending") },
    createElement("button", { onclick }, label));
}

function createFeatureTableCard({ model }) {
  const { features } = model;
  const sort = viewState.sort ?? { key: "cluster", isDescending: false };
  // The key is "cluster", "share", or the index of a feature.
  const getSortValue = (segment) => segment[sort.key] ?? segment.values[sort.key] ?? -Infinity;
  const segments = listLargestSegments(model).sort((a, b) =>
    (sort.isDescending ? -1 : 1) * (getSortValue(a) - getSortValue(b) || 0));
  const header = [
    createSortHeader("cluster", "Segment", sort),
    createSortHeader("share", "Share", sort),
    features.map((feature, index) => createSortHeader(index, createFeatureLabel(feature), sort)),
  ];
  const overallRow = createRow("all", createElement("b", {}, "All"), "",
    features.map((feature) => formatFeatureValue(feature, feature.overall)));
  const rows = segments.map((segment) =>
    createRow(segment.cluster, createSegmentLink(segment), formatPercent(segment.share),
      features.map((feature, index) => createShadedCell(
        formatFeatureValue(feature, segment.values[index]), segment.deviations[index]))));
  const subtitle = "orange is above All, and blue below; select a heading to sort";
  return createCard({ title: "Centers", subtitle, id: "centers-card" },
    createTable("centers", header.flat(), [overallRow, rows]),
    createNote(model.footnote));
}

/** Create the table of a report's `medoids`, whose rows are a name and a text for each segment. */
function createMedoidCard({ model, medoids }) {
  const rows = model.segments.map((segment, index) =>
    createRow(segment.cluster, createSegmentLink(segment), medoids.map((row) => row[index + 1])));
  const header = medoids.map(([column]) => createFeatureLabel({ column }, false));
  const subtitle = "the most typical real member of each segment";
  return createCard({ title: "Medoids", subtitle, id: "medoids-card" },
    createTable("medoids", ["Segment", ...header], rows));
}
