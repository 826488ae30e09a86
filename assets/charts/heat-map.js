// Draws one plane of a tensor as a heat map, and the whole tensor as a histogram.

import {
  createRedrawScheduler,
  drawText,
  fillRectangle,
  getMonoFont,
  getSansFont,
  prepareCanvas,
  trackPointer,
} from "../core/canvas.js";
import { hideTooltip, showTooltip } from "../core/dom.js";
import { formatReal } from "../core/format.js";
import { navigate } from "../core/route.js";
import { getThemeToken } from "../core/theme.js";

const MARGIN_LEFT = 44;
const MARGIN_TOP = 18;
const MIN_CANVAS_SIZE = 50;

export const formatElement = (value) => (Number.isFinite(Number(value)) ? formatReal(value) : String(value));

/** Formats `index` in NumPy's syntax. Each entry is an integer or a `[start, stop]` range. */
export function formatSlice(index, shape) {
  const parts = index.map((entry, axis) => {
    if (!Array.isArray(entry)) return entry;
    const [start, stop] = entry;
    return stop - start < shape[axis] ? `${start}:${stop}` : ":";
  });
  return parts.join(", ");
}

function getThemeRgb(color) {
  const hex = getThemeToken(color);
  return [1, 3, 5].map((offset) => Number.parseInt(hex.slice(offset, offset + 2), 16));
}

/** Returns a canvas with one pixel per value. Zero is transparent, and `maxMagnitude` has the highest opacity. */
function renderPixels(values, columnCount, rowCount, maxMagnitude) {
  const [negativeRgb, positiveRgb, nonFiniteRgb] = ["blue", "orange", "pink"].map(getThemeRgb);
  const image = new ImageData(columnCount, rowCount);
  for (let index = 0; index < values.length; index++) {
    const value = values[index];
    if (Number.isFinite(value)) {
      image.data.set(value > 0 ? positiveRgb : negativeRgb, 4 * index);
      image.data[4 * index + 3] = 215 * Math.sqrt(Math.abs(value) / maxMagnitude);
    } else {
      image.data.set(nonFiniteRgb, 4 * index);
      image.data[4 * index + 3] = 255;
    }
  }
  const canvas = new OffscreenCanvas(columnCount, rowCount);
  canvas.getContext("2d", { willReadFrequently: true }).putImageData(image, 0, 0);
  return canvas;
}

function drawLegend(ctx, minimum, maximum, hasNonFinite, baseline) {
  const entries = [];
  if (minimum < 0) entries.push(["blue", `down to ${formatElement(minimum)}`]);
  if (maximum > 0) entries.push(["orange", `up to ${formatElement(maximum)}`]);
  if (hasNonFinite) entries.push(["pink", "NaN or inf"]);
  let x = MARGIN_LEFT;
  for (const [color, text] of entries)
    x += 18 + drawText(ctx, `■ ${text}`, x, baseline, { font: getSansFont(10.5), color });
}

function drawHistogram(canvas, { counts, minimum, maximum }) {
  const { ctx, width, height } = prepareCanvas(canvas);
  const maxLogCount = Math.log1p(Math.max(...counts));
  const binWidth = width / counts.length;
  for (const [index, count] of counts.entries()) {
    const barHeight = (Math.log1p(count) / maxLogCount) * (height - 30);
    fillRectangle(ctx, "blue", index * binWidth, height - 16, binWidth - 1, -barHeight);
  }
  const style = { font: getSansFont(10), color: "muted" };
  drawText(ctx, "Whole tensor, on a logarithmic scale", 0, 10, style);
  drawText(ctx, formatElement(minimum), 0, height - 3, style);
  drawText(ctx, formatElement(maximum), width, height - 3, { ...style, align: "right" });
}

export class HeatMap {
  data; // `data.sides` describes the rows and the columns; a side's `axis` is negative if the slice has no such axis
  values;
  #canvas;
  #cellWidth;
  #cellHeight;
  #requestRedraw;

  constructor(canvas, histogramCanvas, signal) {
    this.#canvas = canvas;
    const draw = () => {
      if (!this.data || Math.min(canvas.clientWidth, canvas.clientHeight) <= MIN_CANVAS_SIZE) return;
      this.#drawPlane();
      drawHistogram(histogramCanvas, this.data.statistics);
    };
    this.#requestRedraw = createRedrawScheduler(canvas, draw, signal);
    signal.addEventListener("abort", hideTooltip);
    trackPointer(canvas, {
      onClick: (event) => this.#zoomToCell(this.#findCell(event)),
      onHover: (event) => this.#handleHover(event),
      onHoverEnd: hideTooltip,
    });
  }

  setData(data) {
    this.data = data;
    this.values = new Float64Array(Uint8Array.from(atob(data.cells), (character) => character.charCodeAt(0)).buffer);
    this.#requestRedraw();
  }

  #findCell({ offsetX, offsetY }) {
    const [rows, columns] = this.data.sides;
    const row = Math.floor((offsetY - MARGIN_TOP) / this.#cellHeight);
    const column = Math.floor((offsetX - MARGIN_LEFT) / this.#cellWidth);
    const isInside = row >= 0 && row < rows.cells && column >= 0 && column < columns.cells;
    if (!isInside) return null;
    const elementIndex = [...this.data.index];
    if (rows.axis >= 0) elementIndex[rows.axis] = rows.start + row * rows.step;
    if (columns.axis >= 0) elementIndex[columns.axis] = columns.start + column * columns.step;
    return { elementIndex, value: this.values[row * columns.cells + column] };
  }

  #handleHover(event) {
    const cell = this.#findCell(event);
    if (!cell) {
      hideTooltip();
      return;
    }
    const lines = [formatElement(cell.value), `[${cell.elementIndex.join(", ")}]`];
    if (this.data.sides.some((side) => side.step > 1)) lines.push("the largest of its group; click to zoom in");
    showTooltip(event, lines);
  }

  #zoomToCell(cell) {
    if (!cell) return;
    const index = [...this.data.index];
    for (const { axis, cells, step } of this.data.sides) {
      if (axis < 0) continue;
      const radius = Math.max(Math.round((cells * step) / 16), 6);
      const center = cell.elementIndex[axis];
      const [start, stop] = index[axis];
      index[axis] = [Math.max(center - radius, start), Math.min(center + radius, stop)];
    }
    navigate({ slice: formatSlice(index, this.data.shape) });
  }

  #drawPlane() {
    const { ctx, width, height } = prepareCanvas(this.#canvas);
    const [rows, columns] = this.data.sides;
    this.#cellWidth = Math.min((width - MARGIN_LEFT - 4) / columns.cells, 72);
    this.#cellHeight = Math.min((height - MARGIN_TOP - 22) / rows.cells, 28);
    const finiteValues = this.values.filter(Number.isFinite);
    const minimum = finiteValues.reduce((a, b) => Math.min(a, b), 0);
    const maximum = finiteValues.reduce((a, b) => Math.max(a, b), 0);
    const planeHeight = this.#cellHeight * rows.cells;
    const rect = [MARGIN_LEFT, MARGIN_TOP, this.#cellWidth * columns.cells, planeHeight];
    ctx.imageSmoothingEnabled = false;
    ctx.drawImage(renderPixels(this.values, columns.cells, rows.cells, Math.max(-minimum, maximum)), ...rect);
    ctx.strokeStyle = getThemeToken("frame-line");
    ctx.strokeRect(...rect);
    this.#drawIndexLabels(ctx, rows, columns);
    if (this.#cellHeight > 12 && this.#cellWidth > 46) this.#drawValueLabels(ctx, columns.cells);
    drawLegend(ctx, minimum, maximum, finiteValues.length < this.values.length, MARGIN_TOP + planeHeight + 16);
  }

  #drawIndexLabels(ctx, rows, columns) {
    const style = { font: getMonoFont(10), color: "muted" };
    if (rows.axis >= 0) {
      for (let row = 0; row < rows.cells; row += Math.ceil(18 / this.#cellHeight)) {
        const y = MARGIN_TOP + (row + 0.5) * this.#cellHeight + 3;
        drawText(ctx, String(rows.start + row * rows.step), MARGIN_LEFT - 6, y, { ...style, align: "right" });
      }
    }
    if (columns.axis >= 0) {
      for (let column = 0; column < columns.cells; column += Math.ceil(48 / this.#cellWidth)) {
        const x = MARGIN_LEFT + (column + 0.5) * this.#cellWidth;
        drawText(ctx, String(columns.start + column * columns.step), x, MARGIN_TOP - 5, { ...style, align: "center" });
      }
    }
  }

  #drawValueLabels(ctx, columnCount) {
    const style = { font: getMonoFont(10), color: "ink", align: "center", maxWidth: this.#cellWidth - 2 };
    for (const [index, value] of this.values.entries()) {
      const isFractional = Number.isFinite(value) && !Number.isInteger(value);
      const text = isFractional ? formatReal(Number(value.toPrecision(3))) : String(value);
      const x = MARGIN_LEFT + ((index % columnCount) + 0.5) * this.#cellWidth;
      const y = MARGIN_TOP + (Math.floor(index / columnCount) + 0.5) * this.#cellHeight + 3.5;
      drawText(ctx, text, x, y, style);
    }
  }
}
