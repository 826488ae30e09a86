// The additional tools of the Timeline chart: kernel search and range measurement.

import { createElement } from "../core/dom.js";
import { formatCount, formatTime } from "../core/format.js";
import { navigate } from "../core/route.js";
import { LaneIndex } from "./lanes.js";

function sumDurations(boxes, from, to) {
  return boxes.reduce((sum, { x }) => sum + Math.min(x[1], to) - Math.max(x[0], from), 0);
}

/** Formats the total duration of `boxes` within `[from, to]`, and that of the three slowest op types. */
function formatTotals(boxes, from = 0, to = Infinity) {
  const summary = `${formatCount(boxes.length)} slices take ${formatTime(sumDurations(boxes, from, to))}`;
  if (!boxes.length) return summary;
  const slowestTypes = [...Map.groupBy(boxes, (box) => box.title)]
    .map(([type, group]) => ({ type, duration: sumDurations(group, from, to) }))
    .sort((a, b) => b.duration - a.duration)
    .slice(0, 3);
  return `${summary}: ${slowestTypes.map(({ type, duration }) => `${type} ${formatTime(duration)}`).join(", ")}`;
}

export function addTimelineTools(chart, element, signal) {
  const kernelBoxes = chart.data.boxes.filter((box) => box.node);
  const output = createElement("output");
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Find kernels",
    "aria-label": "Find kernels",
  });
  const hint = element.querySelector(".legend small");
  hint.textContent = "W S zoom, A D pan, F fit, M or Shift and drag to measure";
  hint.before(searchInput);
  chart.canvas.before(output);
  let nextMatchIndex = 0;

  function showResult(text, measuredRange = null) {
    output.textContent = text;
    chart.measuredRange = measuredRange;
    chart.requestRedraw();
  }

  searchInput.oninput = () => {
    const query = searchInput.value.trim().toLowerCase();
    const matches = kernelBoxes.filter((box) => `${box.title} ${box.name}`.toLowerCase().includes(query));
    nextMatchIndex = 0;
    chart.searchMatches = query ? new Set(matches) : null;
    chart.searchIndex = query ? new LaneIndex(matches) : null;
    showResult(query ? formatTotals(matches) : "");
  };
  searchInput.onkeydown = ({ key }) => {
    if (key !== "Enter" || !chart.searchMatches?.size) return;
    const matches = [...chart.searchMatches];
    navigate({ node: matches[nextMatchIndex].node });
    nextMatchIndex = (nextMatchIndex + 1) % matches.length;
  };
  chart.measureRange = (start, end) => {
    const from = Math.min(start, end);
    const to = Math.max(start, end);
    const boxes = kernelBoxes.filter(({ x }) => x[1] > from && x[0] < to);
    showResult(`In ${formatTime(to - from)}, ${formatTotals(boxes, from, to)}`, [from, to]);
  };
  function clearOnEscape({ key }) {
    if (key === "Escape") showResult("");
  }
  addEventListener("keydown", clearOnEscape, { signal });
}
