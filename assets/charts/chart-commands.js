// The keyboard commands of the first chart on a page. The zoom and pan keys are those of Perfetto.

import { defineCommands } from "../core/commands.js";
import { $ } from "../core/dom.js";
import { navigate, route } from "../core/route.js";

const getActiveChart = () => (route.page === "stages" ? null : $(".chart")?.chart);

/** Moves the two ends of the visible range. One step is a sixth of its length. */
function shiftRange(startSteps, endSteps) {
  const chart = getActiveChart();
  const stepLength = (chart.to - chart.from) / 6;
  chart.setXRange(chart.from + startSteps * stepLength, chart.to + endSteps * stepLength);
}

function fitRange() {
  const chart = getActiveChart();
  const [from, to] = chart.measuredRange ?? chart.selectedBoxes[0]?.x ?? chart.data.span ?? [0, chart.data.width];
  chart.setXRange(from, to);
}

/** Moves the selection by `step` nodes, in the order of their first boxes. */
function stepSelection(step) {
  const { data, selectedBoxes } = getActiveChart();
  const boxes = data.boxes.filter((box) => box.node).sort((a, b) => a.x[0] - b.x[0]);
  const nodes = [...new Set(boxes.map((box) => box.node))];
  const index = nodes.indexOf(nodes.includes(route.node) ? route.node : selectedBoxes[0]?.node);
  navigate({ node: nodes[Math.max(index + step, 0)] ?? route.node });
}

function measureVisibleRange() {
  const chart = getActiveChart();
  chart.measureRange(chart.from, chart.to);
}

defineCommands(
  "Charts",
  {
    "chart-in": { title: "Zoom in", key: "w", action: () => shiftRange(1, -1) },
    "chart-out": { title: "Zoom out", key: "s", action: () => shiftRange(-1.5, 1.5) },
    "chart-left": { title: "Earlier", key: "a", action: () => shiftRange(-1, -1) },
    "chart-right": { title: "Later", key: "d", action: () => shiftRange(1, 1) },
    "chart-fit": { title: "Fit the range, the selection or the whole", key: "f", action: fitRange },
  },
  getActiveChart,
);
defineCommands(
  "Charts",
  {
    "chart-next": { title: "Select the next box", key: "n", action: () => stepSelection(1) },
    "chart-previous": { title: "Select the previous box", key: "p", action: () => stepSelection(-1) },
  },
  () => route.page !== "op" && getActiveChart(),
);
defineCommands(
  "Charts",
  { "time-measure": { title: "Total the time that is in view", key: "m", action: measureVisibleRange } },
  () => route.page === "timeline" && getActiveChart(),
);
