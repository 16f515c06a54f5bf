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
// The address has the choice, so that Back and a link bring the same run, with its own figures.
function offerRuns(chooser) {
  const bytes = Uint8Array.from(atob(chooser.dataset.views), (letter) => letter.charCodeAt(0));
  const views = new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  const first = [...chooser.options].findIndex((option) => option.defaultSelected);
  let shown = first;
  async function showAddressed() {
    const all = await views;
    const addressed = [...chooser.options].findIndex((option) => `#${option.value}` === location.hash);
    chooser.selectedIndex = addressed < 0 ? first : addressed;
    if (shown !== chooser.selectedIndex) replace(document.getElementById("view"), all[(shown = chooser.selectedIndex)]);
  }
  chooser.onchange = () => location.replace(`#${chooser.value}`);
  for (const event of ["pageshow", "hashchange"]) addEventListener(event, showAddressed);
}

// Makes a node like a fresh one, and touches only what differs, so that focus, selection and scrolling stay.
// A child with a data-key is known by that wherever it has moved, and any other by its place.
function update(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    const isSelected = !getSelection().isCollapsed && getSelection().containsNode(node, true);
    if (node.data !== fresh.data && !isSelected) node.data = fresh.data;
    return;
  }
  for (const { name } of [...node.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const isSame = (one, other) => one.nodeName === other.nodeName && one.dataset?.key === other.dataset?.key;
  let next = node.firstChild;
  const removeUpTo = (end) => {
    for (let gone = next; gone !== end; gone = next) {
      next = gone.nextSibling;
      gone.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    let old = next;
    while (old && child.dataset?.key !== undefined && !isSame(old, child)) old = old.nextSibling;
    if (old && isSame(old, child)) {
      removeUpTo(old);
      update(old, child);
      next = old.nextSibling;
    } else node.insertBefore(child, next);
  }
  removeUpTo(null);
}

// Fetches the live part of a page every second. Once there is nothing more to follow, it loads the page anew.
async function follow(live) {
  for (;;) {
    await new Promise((wake) => setTimeout(wake, 1000));
    if (document.hidden) continue;
    const fresh = live.cloneNode();
    fresh.innerHTML = '<p class="answer bad">The dashboard does not answer. Trying again.</p>';
    try {
      const response = await fetch(live.dataset.source, { signal: AbortSignal.timeout(20000) });
      if (response.status === 204) return location.reload();
      if (response.ok) fresh.innerHTML = await response.text();
    } catch {}
    const focused = document.activeElement;
    const link = focused.getAttribute("href");
    update(live, fresh);
    // A job's link moves from the queue to the finished jobs.
    if (!focused.isConnected) [...live.querySelectorAll("a")].find((other) => other.getAttribute("href") === link)?.focus({ preventScroll: true });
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
