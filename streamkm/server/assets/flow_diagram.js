// A Sankey diagram of transitions, from the segments on its left to those on its right.

const MAX_DRAWN_FLOWS = 20; // the largest; a segment's view has its own
const MAX_LISTED_FLOWS = 100;
const MAX_BANDS_HEIGHT = 170; // pixels, of all bands together
const HEIGHT_PER_FLOW = 36; // so that one or two flows are bands, and not blocks
const MIN_BAND_HEIGHT = 1.5;
const MIN_NODE_HEIGHT = 26; // for the label
const NODE_GAP = 6;
const FLOWS_MAX_AGE_MS = 5000;
const NO_FLOWS_TEXT = "No entity has moved from one current segment to another.";

const getFlows = () => getResource("page/flows", { maxAgeMs: FLOWS_MAX_AGE_MS });
const sumFlows = (flows) => flows.reduce((sum, flow) => sum + flow.count, 0);

/** Return the flows whose two ends are current segments. */
function selectMoves(page, flows) {
  return flows.filter((flow) => findSegment(page, flow.from) && findSegment(page, flow.to));
}

/** Stack the nodes of one `side`, "from" or "to". Return them, and the top of each flow's band. */
function layOutSide(flows, side, getBandHeight) {
  const otherSide = side === "from" ? "to" : "from";
  const sorted = flows.toSorted((a, b) => a[side] - b[side] || a[otherSide] - b[otherSide]);
  const nodes = [], bandTops = new Map();
  let top = 0;
  for (const [cluster, nodeFlows] of Map.groupBy(sorted, (flow) => flow[side])) {
    const bandsHeight = nodeFlows.reduce((sum, flow) => sum + getBandHeight(flow), 0);
    const height = Math.max(bandsHeight, MIN_NODE_HEIGHT);
    let bandTop = top + (height - bandsHeight) / 2;
    for (const flow of nodeFlows) {
      bandTops.set(flow, bandTop);
      bandTop += getBandHeight(flow);
    }
    nodes.push({ cluster, height, count: sumFlows(nodeFlows) });
    top += height + NODE_GAP;
  }
  return { nodes, bandTops, height: top - NODE_GAP };
}

function createFlowNode(page, { cluster, height, count }) {
  const style = `height: ${height}px; ${getSegmentStyle(cluster)}`;
  return createElement("div", { "data-key": cluster, style },
    createSegmentLink(findSegment(page, cluster)), createElement("small", {}, formatCount(count)));
}

/** Create the diagram of `moves`, which are in descending order of count. */
function createFlowDiagram(page, moves, id) {
  if (!moves.length) return createNote(NO_FLOWS_TEXT, id);
  const flows = moves.slice(0, MAX_DRAWN_FLOWS);
  const scale = Math.min(MAX_BANDS_HEIGHT, HEIGHT_PER_FLOW * flows.length) / sumFlows(flows);
  const getBandHeight = (flow) => Math.max(scale * flow.count, MIN_BAND_HEIGHT);
  const sides = ["from", "to"].map((side) => layOutSide(flows, side, getBandHeight));
  const height = Math.max(...sides.map((side) => side.height));
  const bands = flows.map((flow) => {
    const [a, b] = sides.map((side) => side.bandTops.get(flow) + (height - side.height) / 2);
    const [c, d] = [a, b].map((top) => top + getBandHeight(flow));
    const names = [flow.from, flow.to].map((each) => getSegmentName(findSegment(page, each)));
    return createElement("path", {
      style: getSegmentStyle(flow.from),
      d: `M0 ${a}C50 ${a} 50 ${b} 100 ${b}V${d}C50 ${d} 50 ${c} 0 ${c}Z`,
    }, createElement("title", {}, `${names.join(" to ")}: ${formatCount(flow.count)}`));
  });
  const [sourceList, targetList] = sides.map(({ nodes }) =>
    createElement("div", { style: `gap: ${NODE_GAP}px` },
      nodes.map((node) => createFlowNode(page, node))));
  const svgAttributes = { viewBox: `0 0 100 ${height}`, preserveAspectRatio: "none", height };
  return [
    createElement("div", { class: "flow-diagram", id },
      sourceList, createElement("svg", svgAttributes, bands), targetList),
    moves.length > flows.length
      && createNote(`The ${flows.length} largest of ${formatCount(moves.length)} flows.`),
  ];
}

function createFlowCard(page) {
  const subtitle = "transitions from the segment on the left to the one on the right";
  return createCard({ title: "Flows", subtitle, id: "flows-card" },
    createResourceContent(getFlows(),
      (flows) => createFlowDiagram(page, selectMoves(page, flows), "flows"), NO_FLOWS_TEXT));
}

function createFlowsView(page) {
  const rows = selectMoves(page, getFlows().data ?? []).slice(0, MAX_LISTED_FLOWS).map((flow) => {
    const [source, target] = [flow.from, flow.to].map((each) =>
      createSegmentLink(findSegment(page, each)));
    return createRow(`${flow.from} ${flow.to}`, source,
      createElement("td", { class: "text" }, target), formatCount(flow.count));
  });
  const header = ["From", createElement("th", { class: "text" }, "To"), "Transitions"];
  return [
    createFlowCard(page),
    rows.length > 0 && createCard({ title: "Largest flows", id: "flow-table-card" },
      createTable("flow-table", header, rows)),
  ];
}
