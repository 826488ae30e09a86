// <stagescope-tensor>: the tensor viewer's slice controls and statistics. The server does the slicing.

import { fetchJson } from "../core/api.js";
import { createCanvas, createElement, createRouteButton, replaceContent } from "../core/dom.js";
import { defineElement } from "../core/elements.js";
import { formatCount } from "../core/format.js";
import { encodeQuery, navigate, pickParams, route, watchParams } from "../core/route.js";
import { getStageParams } from "../core/selection.js";
import { formatElement, formatSlice, HeatMap } from "./heat-map.js";

const ROUTE_KEYS = ["node", "output", "tensor", "stored", "slice"];

function renderTitle(header, tensor, params) {
  const activeIndex = route.stored ? 1 : 0; // the origin format, then the storage format
  const formatButtons = tensor.formats.map((name, index) =>
    createElement(
      "button",
      { "aria-pressed": String(index === activeIndex), "data-go": JSON.stringify({ stored: index || "" }) },
      name,
    ),
  );
  replaceContent(
    header,
    createElement("h2", {}, tensor.name),
    createElement("small", {}, tensor.tensor),
    formatButtons.length > 0 && createElement("div.segments", {}, formatButtons),
    createElement("a.link", { href: `api/tensor.npy?${encodeQuery(params)}`, download: "" }, "Download as .npy"),
  );
}

function renderStatistics(list, { minimum, maximum, mean, deviation, zeros, non_finite: nonFiniteCount, elements }) {
  const entries = [
    ["range", `${formatElement(minimum)} to ${formatElement(maximum)}`],
    ["mean", formatElement(mean)],
    ["deviation", formatElement(deviation)],
    ["zeros", `${formatCount(zeros)} of ${formatCount(elements)}`],
    ["NaN or inf", formatCount(nonFiniteCount)],
  ];
  list.replaceChildren(
    ...entries.flatMap(([name, text]) => [createElement("dt", {}, name), createElement("dd", {}, text)]),
  );
}

/** Renders a slider for each axis that the slice fixes to one index. */
function renderSliders(container, heatMap) {
  if (container.contains(document.activeElement)) return; // replacing a slider would end its drag
  const { index, shape } = heatMap.data;
  replaceContent(container);
  for (const [axis, value] of index.entries()) {
    if (Array.isArray(value) || shape[axis] <= 1) continue;
    const oninput = ({ target }) =>
      navigate({ slice: formatSlice(heatMap.data.index.with(axis, Number(target.value)), heatMap.data.shape) });
    const slider = createElement("input", { type: "range", min: 0, max: shape[axis] - 1, value, oninput });
    container.append(createElement("label", {}, `axis ${axis}`, slider));
  }
}

defineElement("tensor", (element, signal) => {
  const header = createElement("header");
  const errorLine = createElement("p.problem", { role: "alert" });
  const sliders = createElement("div.sliders");
  const statistics = createElement("dl");
  const sliceInput = createElement("input", {
    name: "slice",
    spellcheck: "false",
    "aria-label": "Slice",
    onchange: ({ target }) => navigate({ slice: target.value.trim() }),
  });
  const heatMapCanvas = createCanvas("heat map");
  const histogramCanvas = createCanvas("histogram");
  const content = [
    header,
    createElement("div.controls", {}, sliceInput, sliders),
    errorLine,
    createElement("div.pictures", {}, heatMapCanvas, createElement("div", {}, histogramCanvas, statistics)),
  ];
  const heatMap = new HeatMap(heatMapCanvas, histogramCanvas, signal);
  element.heatMap = heatMap; // read by the browser tests
  const isContentShown = () => element.contains(header);
  let latestRequest;

  function showError({ message }) {
    if (route.slice && isContentShown()) {
      errorLine.textContent = message;
    } else {
      const resetButton = route.slice && createRouteButton("Show all", { slice: "" });
      replaceContent(element, createElement("p.empty", {}, message, resetButton));
    }
  }

  function showTensor(tensor, params) {
    if (!isContentShown()) replaceContent(element, content);
    errorLine.textContent = "";
    sliceInput.value = formatSlice(tensor.index, tensor.shape);
    heatMap.setData(tensor);
    renderTitle(header, tensor, params);
    renderSliders(sliders, heatMap);
    renderStatistics(statistics, tensor.statistics);
  }

  async function loadTensor() {
    if (!route.tensor && (!route.node || route.page === "debug")) {
      latestRequest = null;
      replaceContent(element, createElement("p.empty", {}, "Select a tensor to see its values."));
      return;
    }
    if (!isContentShown()) replaceContent(element, createElement("div.spinner"));
    const params = { ...getStageParams(), ...pickParams(ROUTE_KEYS) };
    const request = fetchJson("tensor", params);
    latestRequest = request;
    const result = await request.catch((error) => error);
    if (request !== latestRequest) return;
    if (result instanceof Error) showError(result);
    else showTensor(result, params);
  }

  watchParams(ROUTE_KEYS, loadTensor, signal);
  addEventListener("stopped", loadTensor, { signal });
  loadTensor();
});
