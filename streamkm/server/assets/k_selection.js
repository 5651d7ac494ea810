// The plots of `streamkm suggest-k --plot`. The id of each plot is a field of the candidates.

const MAX_TICKS = 12;
const { k, advice, candidates } = embeddedData;

function renderPlots() {
  for (const { id } of document.querySelectorAll(".plot")) {
    renderPlot(id, [{
      x: candidates.map((candidate) => candidate.k),
      y: candidates.map((candidate) => candidate[id]),
      mode: "lines+markers", line: { color: getThemeColor("accent") },
      hovertemplate: "k = %{x}: %{y:.4~g}<extra></extra>",
    }], {
      xaxis: { title: { text: "k", standoff: 4 }, dtick: Math.ceil(candidates.length / MAX_TICKS) },
      shapes: [createReferenceLine({ yref: "paper", y0: 0, y1: 1, x0: k, x1: k })],
    });
  }
}

getElement("recommendation").textContent = `Recommended: k = ${k}`;
getElement("advice").textContent = advice;
renderPlots();
onColorSchemeChange(renderPlots);
