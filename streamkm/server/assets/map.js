// The map of analysis/projection.py. It has no gestures, so a swipe scrolls the page.

const MAP_HEIGHT = 350; // pixels, as in views.css
const MAP_ZOOMS = [1, 2, 4];
const MAX_NAMED_CENTERS = 12; // With more, a name is shown only as a tooltip.
const BADGE_SPACING = 25; // pixels
const SPREAD_ITERATIONS = 40;

/** Move the `points` (objects with x and y in pixels) until their badges do not overlap. */
function spreadPoints(points, width, height) {
  const clamp = (value, size) =>
    Math.min(Math.max(value, BADGE_SPACING / 2), size - BADGE_SPACING / 2);
  for (let iteration = 0; iteration < SPREAD_ITERATIONS; iteration++) {
    for (const [index, a] of points.entries()) {
      for (const b of points.slice(0, index)) {
        const distance = Math.hypot(a.x - b.x, a.y - b.y);
        if (distance >= BADGE_SPACING) continue;
        const angle = distance ? Math.atan2(a.y - b.y, a.x - b.x) : index;
        const shift = (BADGE_SPACING - distance) / 2;
        const [dx, dy] = [shift * Math.cos(angle), shift * Math.sin(angle)];
        Object.assign(a, { x: clamp(a.x + dx, width), y: clamp(a.y + dy, height) });
        Object.assign(b, { x: clamp(b.x - dx, width), y: clamp(b.y - dy, height) });
      }
    }
  }
}

function createCenterLinks(page, zoom) {
  const { grid, clouds } = page.model.projection;
  const width = zoom * (getElement("map")?.clientWidth ?? innerWidth / 2);
  const height = zoom * MAP_HEIGHT;
  const segments = new Map(listLargestSegments(page.model).map((each) => [each.cluster, each]));
  const points = clouds.filter((cloud) => segments.has(cloud.cluster)).map(({ cluster, centre }) =>
    ({ cluster, x: width * centre[0] / grid, y: height * (1 - centre[1] / grid) }));
  spreadPoints(points, width, height);
  return points.map(({ cluster, x, y }) => {
    const { name, description } = segments.get(cluster);
    const attributes = {
      "data-key": cluster, href: getSegmentUrl(cluster), title: name ?? description,
      style: `left: ${100 * x / width}%; top: ${100 * y / height}%`,
    };
    const hasLabel = name !== null && points.length <= MAX_NAMED_CENTERS * zoom;
    return createElement("a", attributes,
      createBadge(cluster), hasLabel && createElement("b", {}, name));
  });
}

/** Create one path for all the points of a cloud. A zero-length line with round caps is a dot. */
function createCloudPath({ cluster, x, y }, grid) {
  return createElement("path", {
    class: cluster === null ? "outliers" : "cloud",
    style: cluster !== null && getSegmentStyle(cluster),
    d: x.map((value, index) => `M${value} ${grid - y[index]}h0`).join(""),
  });
}

function setMapZoom(zoom) {
  const map = getElement("map");
  const centerX = (map.scrollLeft + map.clientWidth / 2) / map.scrollWidth;
  const centerY = (map.scrollTop + map.clientHeight / 2) / map.scrollHeight;
  updateViewState({ zoom });
  map.scrollTo(
    centerX * map.scrollWidth - map.clientWidth / 2,
    centerY * map.scrollHeight - map.clientHeight / 2);
}

function createMapCard(page) {
  const { grid, axes, clouds } = page.model.projection;
  const zoom = viewState.zoom ?? 1;
  const axisText = ["→", "↑"]
    .flatMap((arrow, index) => (axes[index] ? [`${arrow} ${axes[index]}`] : []))
    .join("\n");
  const zoomButtons = MAP_ZOOMS.map((each) => createElement("button",
    { "aria-pressed": String(each === zoom), onclick: () => setMapZoom(each) }, `${each}×`));
  const subtitle = `a sample of ${getMemberNoun(page.model)}, with outliers as red squares`;
  return createCard({ title: "Map", subtitle, span: 7, id: "map-card" },
    createElement("div", { id: "map", class: zoom > 1 && "zoomed" },
      createElement("div", { style: `width: ${100 * zoom}%; height: ${100 * zoom}%` },
        createElement("svg", { viewBox: `0 0 ${grid} ${grid}`, preserveAspectRatio: "none" },
          clouds.map((cloud) => createCloudPath(cloud, grid))),
        createCenterLinks(page, zoom))),
    createElement("div", { class: "map-footer" },
      createNote(axisText, "axes"),
      createElement("div", { role: "group", "aria-label": "Zoom" }, zoomButtons)));
}
