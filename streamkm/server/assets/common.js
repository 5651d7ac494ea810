"use strict";
// Helpers shared by the pages. server/page.py concatenates the scripts of a page, so they share one
// scope. User-supplied text enters the DOM only as text nodes and attribute values. It is never
// passed to Plotly, which parses markup in labels.

const SVG_TAGS = new Set(["svg", "path", "title"]);

const getElement = (id) => document.getElementById(id);
const getThemeColor = (name) =>
  getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

/** The JSON that a standalone HTML file contains, or null on the live page. */
const embeddedData = getElement("data") && JSON.parse(getElement("data").textContent);

/**
 * Create an element. A function in `attributes` is an event handler, and a value of false or null
 * is omitted. In `children`, strings become text nodes, arrays are flattened, and false and null
 * are skipped.
 */
function createElement(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

function isPresent(value) {
  return value !== false && value !== null && value !== undefined;
}

/** Call `draw` whenever the color scheme changes, since Plotly does not follow CSS variables. */
function onColorSchemeChange(draw) {
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

/** Draw or update the plot in the element `id`. The third argument overrides the default layout. */
function renderPlot(id, traces, { xaxis, yaxis, ...layout } = {}) {
  const axisDefaults = {
    gridcolor: getThemeColor("border"), zeroline: false, automargin: true, ticklabelstandoff: 5,
  };
  const fontFamily = getComputedStyle(document.body).fontFamily;
  return Plotly.react(id, traces, {
    margin: { l: 4, r: 8, t: 4, b: 4 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: fontFamily, size: 11, color: getThemeColor("muted") },
    hoverlabel: { bgcolor: getThemeColor("card"), font: { color: getThemeColor("text") } },
    showlegend: false,
    // On a touch screen, a swipe must scroll the page. With a mouse, a double click resets a zoom.
    dragmode: matchMedia("(any-pointer: coarse)").matches ? false : "zoom",
    uirevision: "constant", // Plotly preserves the zoom while this value is unchanged.
    xaxis: { ...axisDefaults, showgrid: false, ...xaxis },
    yaxis: { ...axisDefaults, ...yaxis },
    ...layout,
  }, { displayModeBar: false, responsive: true, showTips: false });
}

/** Create a Plotly shape: a dotted line with the given `coordinates`. */
function createReferenceLine(coordinates) {
  const line = { color: getThemeColor("muted"), width: 1, dash: "dot" };
  return { type: "line", line, ...coordinates };
}
