// Polls the worker, and renders the header and the view that the URL's fragment selects.

const POLL_INTERVAL_MS = 2000;
const VIEWS = new Map([
  ["", createOverview],
  ["segments", createSegmentView],
  ["flows", createFlowsView],
  ["entities", createEntityView],
  ["incidents", createIncidentView],
]);

let pageData = embeddedData?.["page.json"] ?? null;
let connectionError = null;
/** What the user has chosen in the current view, such as the sort order. */
let viewState = {};

function updateViewState(changes) {
  Object.assign(viewState, changes);
  renderPage();
}

/** Split "#/segments/2" into the name of the view and its argument. Either may be empty. */
function parseRoute() {
  const [, name = "", argument = ""] = location.hash.match(/^#\/([^/]*)\/?(.*)$/) ?? [];
  // Unlike decodeURIComponent, this accepts a malformed escape.
  const query = `argument=${argument.replace(/[+&]/g, encodeURIComponent)}`;
  return [name, new URLSearchParams(query).get("argument")];
}

function createMessageCard(content) {
  return createCard({ id: "message" }, createElement("p", {}, content));
}

/** Return the status's text and tone, and the cause of a problem. */
function describeStatus(page) {
  if (embeddedData) return { text: "Report" };
  if (connectionError) {
    const cause = `No response from the worker (${connectionError}). Retrying.`;
    return { text: "Disconnected", tone: "critical", cause };
  }
  if (!page) return { text: "Loading" };
  if (page.problem) return { text: "Not ready", tone: "critical", cause: page.problem };
  return page.model ? { text: "Live", tone: "live" } : { text: "Waiting for the first events" };
}

function listTotals(model) {
  const drift = Math.max(0, ...Object.values(model.drift));
  return [
    ["Entities", model.entity_count && formatCount(model.entity_count)],
    ["Events", formatCount(model.event_count)],
    ["Segments", formatCount(model.segments.length)],
    ["Outliers", formatPercent(model.outlier_count / Math.max(model.event_count, 1))],
    ["Inertia", formatNumber(model.inertia)],
    ["Drift", drift.toFixed(2)],
  ];
}

function createNavigation(page, currentName) {
  const openCount = page.incidents.filter(({ state }) => state === "open").length;
  const createLink = (name, ...content) => createElement("a",
    { href: `#/${name}`, "aria-current": name === currentName && "page" }, content);
  return [
    createLink("", "Overview"),
    page.model.has_entities && createLink("flows", "Flows"),
    createLink("incidents", "Incidents",
      openCount > 0 && createTag(`${openCount} open`, "critical")),
  ];
}

function renderHeader(page, viewName) {
  const { text, tone = "", cause } = describeStatus(page);
  const setText = (id, value) => patchChildren(getElement(id), [new Text(value)]);
  const lastEventText = isPresent(page?.last_event_time)
    && `last event ${formatTime(page.last_event_time)}`;
  const createdText = page?.created_time && `written ${formatTime(page.created_time)}`;
  getElement("status").className = `tag ${tone}`;
  setText("status", text);
  setText("source", [page?.source, lastEventText, createdText].filter(Boolean).join(" · "));
  setText("problem", [cause, lastEventText && `(${lastEventText})`].filter(Boolean).join(" "));
  getElement("problem").hidden = !cause;
  const model = page?.model;
  patchChildren(getElement("totals"), model ? createFigures(listTotals(model)) : []);
  patchChildren(getElement("links"), model ? createNavigation(page, viewName) : []);
  getElement("navigation").hidden = !model;
  getElement("search").hidden = !model?.has_entities || page.is_redacted;
}

function renderPage() {
  const [name, argument] = parseRoute();
  renderHeader(pageData, name);
  const createView = VIEWS.get(name) ?? createOverview;
  const cards = pageData?.model ? createView(pageData, argument) : [];
  // The key keeps typed text and plots from passing to another view.
  patchChildren(getElement("view"), [createElement("main", { "data-key": location.hash }, cards)]);
  document.title = name ? `${name} ${argument} · streamkm` : "streamkm";
  drawCharts();
}

function resetView() {
  viewState = {};
  resourceCache.clear();
}

async function pollPageData() {
  try {
    const previousModelId = pageData?.model_id;
    pageData = await fetchJson("page.json");
    connectionError = null;
    if (pageData.model_id !== previousModelId) resetView();
  } catch (error) {
    connectionError = error.message;
  }
  // A hidden tab receives no animation frames, so it stops polling.
  setTimeout(() => requestAnimationFrame(pollPageData), POLL_INTERVAL_MS);
  renderPage();
}

addEventListener("hashchange", () => {
  resetView();
  renderPage();
  scrollTo(0, 0);
});
addEventListener("resize", renderPage);
onColorSchemeChange(renderPage);
getElement("search").onsubmit = (event) => {
  event.preventDefault();
  location.hash = getEntityUrl(event.target.elements.entity.value);
};
renderPage();
if (!embeddedData) pollPageData();
