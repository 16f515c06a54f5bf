"use strict";

const PRINT_WIDTH = 670;
const axis = { automargin: true, title: { standoff: 8 }, exponentformat: "SI", minexponent: 4, minorloglabels: "complete" };
const template = {
  layout: {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "Inter, system-ui, sans-serif", size: 12 },
    colorway: ["#3987e5", "#d9822b", "#1a9e77", "#e0524d", "#9573d6", "#c99a06", "#d46aa6", "#8a919c"],
    margin: { l: 8, r: 16, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    showlegend: false,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger should scroll the page
    xaxis: axis,
    yaxis: axis,
  },
};
const charts = (within) => [...within.querySelectorAll(".chart")];

// Shortens the names on a chart's y axis on a phone, where a long one would leave no room for the plot.
// It keeps their ends, which say most, and never cuts an HTML entity, which would then show as markup.
function shorten(layout) {
  const cut = (text) => {
    const letters = text.match(/&\w+;|./gu) ?? [];
    return letters.length > 18 ? `…${letters.slice(-17).join("")}` : text;
  };
  if (innerWidth < 520 && layout.yaxis?.ticktext) layout.yaxis.ticktext = layout.yaxis.ticktext.map(cut);
  return layout;
}

function draw(within) {
  for (const chart of charts(within)) {
    const { data, layout } = JSON.parse(chart.dataset.figure);
    chart.style.height = `${layout.height}px`;
    Plotly.newPlot(chart, data, { template, ...shorten(layout) }, { responsive: true, displayModeBar: false });
  }
}

function replace(element, html) {
  charts(element).forEach((chart) => Plotly.purge(chart));
  element.innerHTML = html;
  draw(element);
}

// Lets the reader choose a run. The views of all runs come compressed, and only the chosen one is drawn.
function offerRuns(chooser) {
  const bytes = Uint8Array.from(atob(chooser.dataset.views), (letter) => letter.charCodeAt(0));
  const views = new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  chooser.selectedIndex = 0;
  chooser.onchange = async () => replace(document.getElementById("view"), (await views)[chooser.selectedIndex]);
}

// Fetches the live part of the dashboard every second, and keeps its tables scrolled as they were.
async function follow(live) {
  for (let shown = ""; ; ) {
    await new Promise((wake) => setTimeout(wake, 1000));
    if (document.hidden) continue;
    let html = '<p class="answer bad">The dashboard does not answer. Trying again.</p>';
    try {
      const response = await fetch(live.dataset.source, { signal: AbortSignal.timeout(20000) });
      if (response.ok) html = await response.text();
    } catch {}
    if (html === shown) continue;
    const scrolled = [...live.querySelectorAll(".scroll")].map((table) => [table.scrollLeft, table.scrollTop]);
    replace(live, (shown = html));
    live.querySelectorAll(".scroll").forEach((table, index) => table.scrollTo(...(scrolled[index] ?? [0, 0])));
  }
}

addEventListener("beforeprint", () => {
  document.querySelectorAll("details").forEach((details) => (details.open = true));
  charts(document).forEach((chart) => Plotly.relayout(chart, { width: PRINT_WIDTH }));
});
addEventListener("afterprint", () => charts(document).forEach((chart) => Plotly.relayout(chart, { width: null })));

draw(document);
document.querySelectorAll("#run").forEach(offerRuns);
document.querySelectorAll("#live").forEach(follow);
