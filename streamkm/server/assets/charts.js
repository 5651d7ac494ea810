// Line charts of samples that have `events` and `event_time`, and possibly the wall `time`.

const SERIES_COLORS = ["accent", "series-2", "series-3", "series-4", "series-5"];
const MIN_TIME_AXIS_SECONDS = 20; // A shorter history is plotted by event count.
const MIN_ORDERED_FRACTION = 0.8; // of the steps between samples; partitions interleave a little

/** Return whether `field` of `samples` is a time that advances with the stream. */
function isTimeAxis(samples, field) {
  const times = samples.map((sample) => sample[field]).filter(isPresent);
  const orderedCount = times.filter((time, index) => !index || time >= times[index - 1]).length;
  return times.at(-1) - times[0] >= MIN_TIME_AXIS_SECONDS
    && orderedCount >= MIN_ORDERED_FRACTION * samples.length;
}

/** Return the sorted samples, their x values and the axis: by time where that is meaningful. */
function chooseXAxis(samples) {
  const hasEventTimes = samples.some((sample) => isPresent(sample.event_time));
  const timeField = hasEventTimes ? "event_time" : "time";
  const field = isTimeAxis(samples, timeField) ? timeField : "events";
  const sorted = samples
    .filter((sample) => isPresent(sample[field]))
    .sort((a, b) => a[field] - b[field]);
  const title = { text: "events", standoff: 4 };
  return {
    sorted,
    x: sorted.map((sample) => (field === "events" ? sample.events : formatDateTime(sample[field]))),
    xaxis: field === "events"
      ? { type: "linear", nticks: 4, rangemode: "tozero", title }
      : { type: "date", nticks: 4 },
  };
}

/**
 * Create a chart, which `drawCharts` draws once it is in the document.
 * `series` maps each name to a function of a sample. A name must not be user-supplied text.
 */
function createChart(id, samples, series, { yaxis, threshold } = {}) {
  const ondraw = (element) => {
    const { sorted, x, xaxis } = chooseXAxis(samples);
    const traces = Object.entries(series).map(([name, getValue], index) => ({
      name, x, y: sorted.map((sample) => getValue(sample) ?? null),
      mode: sorted.length > 2 ? "lines" : "lines+markers",
      line: { color: getThemeColor(SERIES_COLORS[index % SERIES_COLORS.length]), width: 2 },
    }));
    const signature = JSON.stringify(traces);
    if (element.signature === signature) return;
    element.signature = signature;
    const line = { xref: "paper", x0: 0, x1: 1, y0: threshold, y1: threshold };
    renderPlot(id, traces, {
      xaxis,
      yaxis: { rangemode: "tozero", hoverformat: ".4~r", ...yaxis },
      hovermode: "x",
      showlegend: traces.length > 1,
      legend: { orientation: "h", y: 1, yanchor: "bottom", itemwidth: 30 },
      shapes: threshold ? [createReferenceLine(line)] : [],
    });
  };
  return createElement("div", { id, class: "plot", ondraw });
}

function drawCharts() {
  for (const element of document.querySelectorAll("main section > .plot")) element.ondraw(element);
}
