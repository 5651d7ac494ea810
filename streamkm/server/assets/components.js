// The elements that several views use. `page` is the object of server/page_data.py.

// Hues in OKLCH. views.css sets the lightness, which gives every badge the same contrast.
const SEGMENT_HUES = [262, 58, 155, 305, 215, 355, 118, 28, 185, 88, 283, 330];

const getSegmentStyle = (cluster) => `--hue: ${SEGMENT_HUES[cluster % SEGMENT_HUES.length]}`;
const getSegmentName = (segment) => segment.name ?? `Segment ${segment.cluster}`;
const getSegmentUrl = (cluster) => `#/segments/${cluster}`;
const getEntityUrl = (id) => `#/entities/${encodeURIComponent(id.toWellFormed())}`;

/** Return the segment of `cluster`, unless it has been removed or has another `generation`. */
function findSegment(page, cluster, generation) {
  const segment = page.model?.segments.find((each) => each.cluster === cluster);
  return generation === undefined || segment?.generation === generation ? segment : undefined;
}

/** Create a card that spans `span` of the 12 columns. */
function createCard({ title, subtitle, span = 12, id }, ...children) {
  return createElement("section", { id, style: `--span: ${span}` },
    title && createElement("h2", {}, title, subtitle && createElement("small", {}, subtitle)),
    children);
}

const createNote = (text, id) => createElement("p", { class: "note", id }, text);
const createTag = (text, tone) => createElement("span", { class: `tag ${tone ?? ""}` }, text);

function createBadge(cluster) {
  return createElement("span", { class: "badge", style: getSegmentStyle(cluster) }, cluster);
}

/** Create the tags of a segment's ongoing conditions. */
function createSegmentTags(segment) {
  return [
    segment.is_provisional && createTag("provisional", "warning"),
    segment.is_moving && createTag("moving", "warning"),
  ];
}

/** Create a link to `segment` with its badge and its name, or else its description. */
function createSegmentLink(segment) {
  const text = segment.name ?? segment.description;
  const attributes = { class: "segment-link", href: getSegmentUrl(segment.cluster), title: text };
  return createElement("a", attributes,
    createBadge(segment.cluster), createElement("span", {}, text));
}

/** Create the text of an id, as a link if the page can show that entity. */
function createIdLabel(page, id) {
  const isLink = page.model?.has_entities && (!embeddedData || findEmbeddedEntity(id));
  const href = isLink ? getEntityUrl(id) : null;
  return createElement(isLink ? "a" : "span", { class: "id", href }, id);
}

/** Create the items of a `dl` from [label, value] pairs. A pair without a value is skipped. */
function createFigures(pairs) {
  return pairs.filter(([, value]) => isPresent(value)).map(([label, value]) =>
    createElement("div", { "data-key": label },
      createElement("dt", {}, label), createElement("dd", {}, value)));
}

/** Create the card at the top of a view, with its heading, text and figures. */
function createHeadingCard({ heading, text, figures, controls }) {
  return createElement("section", { class: "heading", id: "heading" },
    createElement("div", {},
      createElement("h2", {}, heading), createElement("p", {}, text), controls),
    createElement("dl", { class: "figures" }, createFigures(figures)));
}

/** Create a table with a sticky header and first column. Each of `rows` is a `tr` element. */
function createTable(id, headerCells, rows) {
  const cells = headerCells.map((cell) =>
    (cell.nodeName === "TH" ? cell : createElement("th", {}, cell)));
  return createElement("div", { class: "table-scroll", tabindex: 0 },
    createElement("table", { id },
      createElement("thead", {}, createElement("tr", {}, cells)),
      createElement("tbody", {}, rows)));
}

/** Create a table row from its heading and its cells, which are `td` elements or their content. */
function createRow(key, heading, ...cells) {
  return createElement("tr", { "data-key": key },
    createElement("th", { scope: "row" }, heading),
    cells.flat().filter(isPresent).map((cell) =>
      (cell.nodeName === "TD" ? cell : createElement("td", {}, cell))));
}

/** Return `createContent(data)` for a loaded `resource`, or else a note on its state. */
function createResourceContent({ data, error }, createContent, absentText) {
  if (data === undefined) return createNote(error ?? "Loading…");
  const content = data === null || data.length === 0 ? createNote(absentText) : createContent(data);
  return [content, error ? createNote(`Not current. ${error}`) : null];
}

/** Create the line that reports the progress of `submitEdit`. */
function createEditStatus() {
  const { text = "", isError } = viewState.edit ?? {};
  const attributes = { id: "edit-status", role: "status", class: isError ? "error" : "note" };
  return createElement("p", attributes, text);
}
