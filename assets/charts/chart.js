// <stagescope-chart>: boxes on a zoomable axis, for the Streams, Memory and Timeline pages. This module handles input.

import "./chart-commands.js";

import { fetchJson } from "../core/api.js";
import { createRedrawScheduler, trackPointer } from "../core/canvas.js";
import {
  createCanvas,
  createElement,
  createLegendEntry,
  hideTooltip,
  replaceContent,
  showTooltip,
} from "../core/dom.js";
import { defineElement } from "../core/elements.js";
import { formatBytes, formatCount, formatPercent, formatTime } from "../core/format.js";
import { addRouteListener, getSourceParams, navigate, pickParams, route } from "../core/route.js";
import { locateSelection } from "../core/selection.js";
import { clamp } from "../core/util.js";
import { ChartAxes, MARGIN_TOP, OVERVIEW_HEIGHT, TRACK_HEIGHT } from "./chart-axes.js";
import { drawChart, MARK_STYLES } from "./chart-drawing.js";
import { expandRuns, getTrackValue, LaneIndex } from "./lanes.js";
import { addTimelineTools } from "./timeline.js";

const MIN_LANE_HEIGHT = 46;
const MIN_X_RANGE = 2;
const MIN_ADDRESS_RANGE = 1024;
const Y_HEADROOM_FACTOR = 1.08; // leaves space above the highest address for the peak's label
const WHEEL_ZOOM_DIVISOR = 400;
const mountedCharts = new Set(); // the charts of one page zoom together

/** Returns `[start, end]`, moved and extended to be at least `minLength` long and inside `[minimum, maximum]`. */
function clampRange(start, end, minLength, minimum, maximum) {
  const length = clamp(end - start, minLength, maximum - minimum);
  const clampedStart = clamp(start, minimum, maximum - length);
  return [clampedStart, clampedStart + length];
}

function createLegendEntries({ boxes, curve, arrows, marks }) {
  const colorsByLabel = new Map(boxes.map((box) => [box.legend, box.colour]));
  if (curve) colorsByLabel.set("Total live bytes", "line");
  if (boxes.some((box) => box.critical)) colorsByLabel.set("Critical path", "removed");
  if (arrows.some((arrow) => arrow.spare)) colorsByLabel.set("Redundant event", "muted");
  for (const { kind } of marks) colorsByLabel.set(MARK_STYLES[kind].label, MARK_STYLES[kind].color);
  return [...colorsByLabel].map(([label, color]) => createLegendEntry(color, label));
}

function formatBoxExtent({ x: [start, end], y: [bottom, top] }, { unit, basis }) {
  if (unit === "µs") return `${formatTime(end - start)} from ${formatTime(start)}, ${basis}`;
  if (unit === "step") return `step ${start}`;
  return `${formatBytes(top - bottom)} at offset ${formatCount(bottom)}, kernels ${start} to ${end - 1}`;
}

/** Only the memory chart has `data.curve`, and only a timeline has `data.runs`. */
class Chart {
  from; // the start of the visible x range
  to; // its end
  minY = 0;
  maxY;
  selectedBoxes = [];
  measuredRange = null;
  searchMatches = null; // a Set of boxes
  markerLabelRange = null; // in pixels
  // These LaneIndex objects exist only on a timeline.
  boxIndex;
  cpuBoxIndex;
  selectionIndex;
  searchIndex;
  measureRange; // set by `addTimelineTools`
  #dragStartValue;
  #isSecondary;

  constructor(element, data, signal) {
    const { name } = element.dataset;
    this.data = {
      ...data,
      start: data.start ?? 0,
      tracks: data.tracks ?? [],
      marks: data.marks ?? [],
      basis: data.basis ?? "modelled",
    };
    this.maxY = data.height * Y_HEADROOM_FACTOR;
    this.canvas = createCanvas(`${name} chart`);
    this.requestRedraw = createRedrawScheduler(this.canvas, () => drawChart(this), signal);
    this.#isSecondary = name === "other";
    this.#renderContent(element);
    if (data.runs) {
      this.data.boxes = expandRuns(data);
      this.boxIndex = new LaneIndex(this.data.boxes);
      this.cpuBoxIndex = new LaneIndex(this.data.boxes.filter((box) => box.legend === "AI CPU"));
    }
    this.#applyXRange(...this.#getInitialXRange());
    this.#addListeners(signal);
    if (name === "timeline" && route.page === "timeline") addTimelineTools(this, element, signal);
    this.#syncSelection();
  }

  getAxes() {
    return new ChartAxes(this);
  }

  /** Returns the boxes in the viewport. With a `laneIndex`, boxes that share a pixel are represented by one. */
  getVisibleBoxes(axes, laneIndex = this.boxIndex) {
    const { from, to, minY, maxY } = this;
    if (laneIndex) return laneIndex.findBoxes(from, to, 1 / axes.scale);
    return this.data.boxes.filter(({ x, y }) => x[1] > from && x[0] < to && y[1] > minY && y[0] < maxY);
  }

  /** Sets the visible x range, also in the URL and, except for a timeline, in the other charts. */
  setXRange(from, to) {
    this.#applyXRange(from, to);
    if (!this.data.runs) {
      for (const chart of mountedCharts) {
        chart.from = this.from;
        chart.to = this.to;
        chart.requestRedraw();
      }
    }
    if (!this.#isSecondary)
      navigate({ span: `${Number(this.from.toFixed(2))}_${Number(this.to.toFixed(2))}` }, { silent: true });
  }

  #applyXRange(from, to) {
    [this.from, this.to] = clampRange(from, to, MIN_X_RANGE, this.data.start, this.data.width);
    this.requestRedraw();
  }

  #getInitialXRange() {
    const [from, to] = route.span?.split("_").map(Number) ?? [];
    if (!this.#isSecondary && to > from) return [from, to];
    return this.data.span ?? [0, this.data.width];
  }

  #setYRange(minY, maxY) {
    const range = clampRange(minY, maxY, MIN_ADDRESS_RANGE, 0, this.data.height * Y_HEADROOM_FACTOR);
    for (const chart of mountedCharts) {
      [chart.minY, chart.maxY] = range;
      chart.requestRedraw();
    }
  }

  #centerOn(value) {
    const halfLength = (this.to - this.from) / 2;
    this.setXRange(value - halfLength, value + halfLength);
  }

  #resetZoom() {
    this.#setYRange(0, Infinity);
    this.setXRange(this.data.start, this.data.width);
  }

  #renderContent(element) {
    const { unit, height, tracks, curve } = this.data;
    if (unit === "µs")
      element.style.flex ||= `0 0 ${120 + Math.max(MIN_LANE_HEIGHT * height, 130) + TRACK_HEIGHT * tracks.length}px`;
    const hint = curve
      ? "Scroll or W S to zoom time, Shift and scroll for addresses"
      : "Scroll or W S to zoom, drag or A D to pan";
    const resetButton = createElement("button.link", { onclick: () => this.#resetZoom() }, "Show all");
    const legend = createElement(
      "div.legend",
      {},
      createLegendEntries(this.data),
      createElement("small", {}, hint),
      resetButton,
    );
    replaceContent(element, legend, this.canvas);
  }

  #addListeners(signal) {
    mountedCharts.add(this);
    signal.addEventListener("abort", () => {
      hideTooltip();
      mountedCharts.delete(this);
    });
    addRouteListener((hasChanged) => {
      if (hasChanged("node")) this.#syncSelection();
      else if (hasChanged("at")) this.requestRedraw();
    }, signal);
    trackPointer(this.canvas, {
      onClick: (event) => this.#handleClick(event),
      onDrag: (dx, dy, event) => this.#handleDrag(dx, dy, event),
      onHover: (event) => this.#handleHover(event),
      onHoverEnd: hideTooltip,
    });
    this.canvas.addEventListener("pointerdown", (event) => {
      this.#dragStartValue = this.getAxes().toValueX(event.offsetX);
    });
    this.canvas.onwheel = (event) => this.#handleWheel(event);
  }

  async #syncSelection() {
    const { keys } = await locateSelection();
    this.selectedBoxes = this.data.boxes.filter((box) => keys.includes(box.node));
    if (this.boxIndex) this.selectionIndex = new LaneIndex(this.selectedBoxes);
    const [start, end] = this.selectedBoxes[0]?.x ?? [];
    if (end <= this.from || start >= this.to) this.#centerOn((start + end) / 2);
    this.requestRedraw();
  }

  #isInOverview({ offsetY }) {
    return offsetY > this.canvas.clientHeight - OVERVIEW_HEIGHT;
  }

  #centerOnOverviewPoint({ offsetX }) {
    const axes = this.getAxes();
    const { start, width: end } = this.data;
    this.#centerOn(start + ((offsetX - axes.left) / axes.width) * (end - start));
  }

  #isOnPeakMarker({ offsetX, offsetY }) {
    const { curve, marker } = this.data;
    if (!curve || !marker) return false;
    if (Math.abs(offsetX - this.getAxes().toPixelX(marker.at + 0.5)) < 4) return true;
    const [labelStart, labelEnd] = this.markerLabelRange;
    return offsetY < MARGIN_TOP + 14 && offsetX > labelStart && offsetX < labelEnd;
  }

  /** Selects a box. In the memory chart, a click on the peak marker or between the boxes selects a kernel index. */
  #handleClick(event) {
    if (this.#isInOverview(event)) {
      this.#centerOnOverviewPoint(event);
      return;
    }
    if (route.page === "op") return;
    if (this.#isOnPeakMarker(event)) {
      navigate({ node: "", at: this.data.marker.at });
      return;
    }
    const box = this.#findBox(event);
    if (box || !this.data.curve) {
      navigate({ node: box?.node });
    } else {
      const kernelIndex = Math.floor(this.getAxes().toValueX(event.offsetX));
      navigate({ node: "", at: clamp(kernelIndex, 0, this.data.width - 1) });
    }
  }

  #handleDrag(dx, dy, event) {
    const axes = this.getAxes();
    if (event.shiftKey && this.measureRange) {
      this.measureRange(this.#dragStartValue, axes.toValueX(event.offsetX));
    } else if (this.#isInOverview(event)) {
      this.#centerOnOverviewPoint(event);
    } else {
      const shiftY = (dy / axes.height) * (this.maxY - this.minY);
      this.#setYRange(this.minY + shiftY, this.maxY + shiftY);
      this.#centerOn((this.from + this.to) / 2 - dx / axes.scale);
    }
  }

  #handleWheel(event) {
    event.preventDefault();
    const axes = this.getAxes();
    if (this.data.curve && (event.shiftKey || event.offsetX < axes.left)) {
      const pivot = this.maxY - ((event.offsetY - MARGIN_TOP) / axes.height) * (this.maxY - this.minY);
      const factor = Math.exp((event.deltaY || event.deltaX) / WHEEL_ZOOM_DIVISOR);
      this.#setYRange(pivot + (this.minY - pivot) * factor, pivot + (this.maxY - pivot) * factor);
    } else {
      const pivot = axes.toValueX(event.offsetX);
      const factor = Math.exp(event.deltaY / WHEEL_ZOOM_DIVISOR);
      const shiftedPivot = pivot + event.deltaX / axes.scale;
      this.setXRange(shiftedPivot + (this.from - pivot) * factor, shiftedPivot + (this.to - pivot) * factor);
    }
  }

  #handleHover(event) {
    const lines = this.#getTooltipLines(event);
    if (lines) showTooltip(event, lines);
    else hideTooltip();
  }

  #getTooltipLines({ offsetX, offsetY }) {
    const axes = this.getAxes();
    const track = this.data.tracks[Math.floor((offsetY - MARGIN_TOP - axes.height) / TRACK_HEIGHT)];
    if (track) {
      const value = getTrackValue(track, axes.toValueX(offsetX));
      return [track.title, track.unit === "bytes" ? formatBytes(value) : formatPercent(value)];
    }
    const marks = this.data.marks.filter(
      ({ x, y }) => Math.hypot(axes.toPixelX(x) - offsetX, axes.toPixelY(y) - 4 - offsetY) < 6,
    );
    if (marks.length) return [marks[0].name, ...marks.slice(0, 3).map((mark) => mark.text)];
    const box = this.#findBox({ offsetX, offsetY });
    return box ? [box.title, box.name, box.detail ?? formatBoxExtent(box, this.data)] : null;
  }

  /** Returns the box under the pointer, or else one within 3 pixels. */
  #findBox({ offsetX, offsetY }) {
    const axes = this.getAxes();
    function isHit(box, tolerance) {
      const [x, y, width, height] = axes.getBoxRect(box);
      return (
        Math.abs(offsetX - x - width / 2) <= width / 2 + tolerance &&
        Math.abs(offsetY - y - height / 2) <= height / 2 + tolerance
      );
    }
    const from = axes.toValueX(offsetX - 4);
    const to = axes.toValueX(offsetX + 4);
    const boxes = this.boxIndex?.findBoxes(from, to, 0) ?? this.getVisibleBoxes(axes);
    const candidates = boxes.filter((box) => box.x[1] >= from && box.x[0] <= to);
    return candidates.find((box) => isHit(box, 0)) ?? candidates.find((box) => isHit(box, 3));
  }
}

defineElement("chart", async (element, signal) => {
  const { name, content } = element.dataset;
  replaceContent(element, createElement("div.spinner"));
  try {
    const data =
      JSON.parse(content) ?? (await fetchJson(`${name}/chart`, { ...getSourceParams(), ...pickParams(["against"]) }));
    if (!signal.aborted) element.chart = new Chart(element, data, signal);
  } catch (error) {
    replaceContent(element, createElement("p.problem", {}, error.message));
  }
});
