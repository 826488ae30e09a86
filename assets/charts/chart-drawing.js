// Draws a chart: its axes, boxes, arrows, counter tracks and overview strip.

import { drawText, fillRectangle, getMonoFont, getSansFont, prepareCanvas } from "../core/canvas.js";
import { formatBytes, formatCount, formatTime } from "../core/format.js";
import { route } from "../core/route.js";
import { getThemeToken } from "../core/theme.js";
import { MARGIN_TOP, OVERVIEW_HEIGHT, TRACK_HEIGHT } from "./chart-axes.js";
import { findSampleIndex } from "./lanes.js";

// In order of decreasing priority.
export const MARK_STYLES = {
  overflow: { color: "removed", label: "Overflow" },
  dump: { color: "added", label: "Dumped" },
  print: { color: "changed", label: "Printed" },
};
const MAX_ARROWS = 400; // more would hide the boxes
const MAX_LABELED_ARROWS = 6;

export function drawChart(chart) {
  const { data } = chart;
  const { ctx } = prepareCanvas(chart.canvas);
  const axes = chart.getAxes();
  if (axes.width <= 0 || axes.height <= 0) return;
  drawXAxis(ctx, chart, axes);
  if (data.lanes) drawLaneLabels(ctx, data.lanes, axes);
  else drawYAxis(ctx, chart, axes);
  drawOverview(ctx, chart, axes);
  for (const [index, track] of data.tracks.entries()) {
    drawTrack(ctx, track, axes, MARGIN_TOP + axes.height + (index + 1) * TRACK_HEIGHT);
  }
  ctx.save();
  ctx.beginPath();
  ctx.rect(axes.left, 0, axes.width, MARGIN_TOP + axes.height + 1);
  ctx.clip();
  if (data.curve) drawLiveBytes(ctx, chart, axes);
  drawBoxes(ctx, chart, axes);
  drawArrows(ctx, chart, axes);
  drawMarks(ctx, chart, axes);
  if (chart.measuredRange) drawMeasuredRange(ctx, chart.measuredRange, axes);
  if (data.limit) drawLimit(ctx, data.limit, axes);
  if (data.marker) chart.markerLabelRange = drawMarker(ctx, data.marker, axes);
  drawSelection(ctx, chart, axes);
  ctx.restore();
}

/** Returns at most about `maxCount` round values between `from` and `to`. `base` is 10 or 2. */
function computeTicks(from, to, maxCount, base = 10) {
  const minStep = (to - from) / maxCount;
  const magnitude = base ** Math.floor(Math.log(minStep) / Math.log(base));
  const step = magnitude * (base === 2 ? 2 : [1, 2, 5, 10].find((factor) => factor * magnitude >= minStep));
  const firstMultiple = Math.ceil(from / step);
  return Array.from(
    { length: Math.floor(to / step) - firstMultiple + 1 },
    (_, index) => (firstMultiple + index) * step,
  );
}

const getLabelStyle = (overrides) => ({ font: getSansFont(10.5), color: "muted", ...overrides });

function drawXAxis(ctx, { from, to, data }, axes) {
  const isTime = data.unit === "µs";
  const gridHeight = axes.height + TRACK_HEIGHT * data.tracks.length;
  const baseline = MARGIN_TOP + gridHeight + 16;
  for (const tick of computeTicks(from, to, axes.width / 90)) {
    if (!isTime && !Number.isInteger(tick)) continue;
    const x = axes.toPixelX(tick);
    const align = x > axes.left + axes.width - 16 ? "right" : "center";
    fillRectangle(ctx, "line", Math.round(x), MARGIN_TOP, 1, gridHeight + 4);
    drawText(ctx, isTime ? formatTime(tick) : formatCount(tick), x, baseline, getLabelStyle({ align }));
  }
  drawText(ctx, isTime ? data.basis : data.unit, axes.left - 18, baseline, getLabelStyle({ align: "right" }));
}

function drawLaneLabels(ctx, lanes, axes) {
  for (const [index, [title, subtitle]] of lanes.entries()) {
    const centerY = axes.toPixelY(index + 0.5);
    fillRectangle(ctx, "line", 12, Math.round(axes.toPixelY(index + 1)), axes.left + axes.width - 12, 1);
    drawText(ctx, title, 14, centerY - 2, { font: getSansFont(12, 600), color: "ink" });
    drawText(ctx, subtitle, 14, centerY + 13, getLabelStyle({ maxWidth: axes.left - 18 }));
  }
}

function computeAddressTicks({ minY, maxY, data }, axes) {
  const formatAddress = maxY - minY < maxY / 16 ? formatCount : formatBytes;
  const gridHeight = axes.height + TRACK_HEIGHT * data.tracks.length;
  return computeTicks(minY, Math.min(maxY, data.height), gridHeight / 32, 2).map((tick) => [tick, formatAddress(tick)]);
}

function drawYAxis(ctx, chart, axes) {
  for (const [value, label] of chart.data.levels ?? computeAddressTicks(chart, axes)) {
    const y = axes.toPixelY(value);
    fillRectangle(ctx, "line", axes.left - 4, Math.round(y), axes.width + 4, 1);
    drawText(ctx, label, axes.left - 8, y + 3, getLabelStyle({ align: "right" }));
  }
}

/** Draws the strip that shows the full x range, the AI CPU tasks and the visible range. */
function drawOverview(ctx, chart, axes) {
  const { start, width: end } = chart.data;
  const top = chart.canvas.clientHeight - OVERVIEW_HEIGHT + 2;
  const unitsPerPixel = (end - start) / axes.width;
  function fillRange(color, from, to) {
    fillRectangle(
      ctx,
      color,
      axes.left + (from - start) / unitsPerPixel,
      top,
      Math.max((to - from) / unitsPerPixel, 3),
      10,
    );
  }
  fillRange("sunken", start, end);
  for (const box of chart.cpuBoxIndex?.findBoxes(start, end, 3 * unitsPerPixel) ?? []) fillRange("orange", ...box.x);
  ctx.globalAlpha = 0.35;
  fillRange("accent", chart.from, chart.to);
  ctx.globalAlpha = 1;
}

/** Draws a counter track. Each pixel column shows the maximum for bytes, and the mean for core utilization. */
function drawTrack(ctx, track, { left, width, from, scale }, bottom) {
  const { title, top: maxValue, times, values } = track;
  const isBytes = track.unit === "bytes";
  const subtitle = isBytes ? `up to ${formatBytes(maxValue)}` : "share of cores";
  drawText(ctx, title, 14, bottom - 13, { font: getSansFont(11, 550), color: "ink", maxWidth: left - 18 });
  drawText(ctx, subtitle, 14, bottom - 3, { font: getSansFont(9.5), color: "muted" });
  fillRectangle(ctx, "line", 12, bottom, left + width - 12, 1);
  ctx.fillStyle = getThemeToken(isBytes ? "teal" : "blue");
  ctx.globalAlpha = 0.5;
  ctx.beginPath();
  let index = findSampleIndex(track, from);
  for (let column = 0; column < width; column++) {
    const start = from + column / scale;
    const end = from + (column + 1) / scale;
    let columnValue = 0;
    while (true) {
      const value = values[index] ?? 0;
      const nextTime = times[index + 1] ?? Infinity;
      const weight = (Math.min(nextTime, end) - Math.max(times[index] ?? start, start)) * scale;
      columnValue = isBytes ? Math.max(columnValue, value) : columnValue + value * weight;
      if (nextTime > end) break;
      index += 1;
    }
    if (columnValue > 0) ctx.rect(left + column, bottom, 1, -Math.min(columnValue / maxValue, 1) * (TRACK_HEIGHT - 4));
  }
  ctx.fill();
  ctx.globalAlpha = 1;
}

function drawLiveBytes(ctx, { from, to, data: { curve } }, axes) {
  const step = Math.max(Math.floor(1 / axes.scale), 1);
  ctx.fillStyle = getThemeToken("line");
  for (let index = Math.floor(from); index < Math.min(to, curve.length); index += step) {
    const top = axes.toPixelY(Math.max(...curve.slice(index, index + step)));
    ctx.fillRect(Math.floor(axes.toPixelX(index)), top, Math.ceil(axes.scale * step), axes.toPixelY(0) - top);
  }
}

/** Narrow boxes that cover the same pixels are drawn once. Search matches come first, so they are never skipped. */
function drawBoxes(ctx, chart, axes) {
  const matches = chart.searchIndex ? chart.getVisibleBoxes(axes, chart.searchIndex) : [];
  const drawnPixels = new Set();
  for (const box of new Set([...matches, ...chart.getVisibleBoxes(axes)])) {
    const rect = axes.getBoxRect(box);
    const [x, y, width, height] = rect;
    if (width < 2) {
      const pixelKey = ((x + 8) << 18) + ((y + 8) << 8) + (height & 255);
      if (drawnPixels.has(pixelKey)) continue;
      drawnPixels.add(pixelKey);
    }
    drawBox(ctx, box, rect, chart.searchMatches);
  }
}

function drawBox(ctx, box, [x, y, width, height], searchMatches) {
  const hasTitle = width > 48 && height > 15;
  if (box.critical) fillRectangle(ctx, "removed", x, y + height, Math.max(width - 1, 0.6), 2.5);
  if (searchMatches) ctx.globalAlpha = searchMatches.has(box) ? 0.7 : 0.1;
  else ctx.globalAlpha = hasTitle ? 0.3 : 0.55;
  fillRectangle(ctx, box.colour, x, y, width > 3 ? width - 1 : width, height > 3 ? height - 1 : height);
  ctx.globalAlpha = 1;
  if (!hasTitle) return;
  ctx.lineWidth = 1;
  ctx.strokeStyle = getThemeToken(box.colour);
  ctx.strokeRect(x + 0.5, y + 0.5, width - 2, height - 2);
  const centerY = y + height / 2;
  const maxWidth = width - 11;
  const hasName = height > 32 && width > 70;
  drawText(ctx, box.title, x + 6, centerY + (hasName ? -3 : 3.5), {
    font: getSansFont(11, 600),
    color: "ink",
    maxWidth,
  });
  if (hasName)
    drawText(ctx, box.name, x + 6, centerY + 11, { font: getSansFont(10), color: "muted", maxWidth, keepEnd: true });
}

function drawArrows(ctx, { from, to, data }, axes) {
  const arrows = data.arrows.filter((arrow) => arrow.x[1] >= from && arrow.x[0] <= to);
  if (arrows.length > MAX_ARROWS) return;
  const inset = data.unit === "step" ? axes.scale * 0.25 : 0;
  ctx.lineWidth = 1.4;
  for (const arrow of arrows) {
    const startX = axes.toPixelX(arrow.x[0]) - inset;
    const endX = axes.toPixelX(arrow.x[1]) + inset;
    const [startY, endY] = arrow.y.map((value) => axes.toPixelY(value));
    const middleY = (startY + endY) / 2;
    const headOffset = 6 * Math.sign(startY - endY);
    const color = arrow.spare ? "muted" : "pink";
    ctx.strokeStyle = getThemeToken(color);
    ctx.fillStyle = getThemeToken(color);
    ctx.setLineDash(arrow.spare ? [4, 3] : []);
    ctx.stroke(new Path2D(`M${startX} ${startY}C${startX} ${middleY} ${endX} ${middleY} ${endX} ${endY + headOffset}`));
    ctx.fill(new Path2D(`M${endX} ${endY}l4 ${headOffset}h-8z`));
    if (arrows.length <= MAX_LABELED_ARROWS)
      drawText(ctx, arrow.label, endX + 8, endY + headOffset * 1.4 + 3, { font: getMonoFont(10), color });
  }
  ctx.setLineDash([]);
}

function drawMarks(ctx, { from, to, data }, axes) {
  for (const [kind, { color }] of Object.entries(MARK_STYLES).reverse()) {
    const marks = data.marks.filter((mark) => mark.kind === kind && mark.x >= from && mark.x <= to);
    const triangles = new Set(marks.map(({ x, y }) => `M${Math.round(axes.toPixelX(x))} ${axes.toPixelY(y)}l4 -7h-8z`));
    ctx.fillStyle = getThemeToken(color);
    ctx.fill(new Path2D([...triangles].join("")));
  }
}

function drawMeasuredRange(ctx, [start, end], axes) {
  ctx.globalAlpha = 0.15;
  fillRectangle(ctx, "accent", axes.toPixelX(start), MARGIN_TOP, (end - start) * axes.scale, axes.height);
  ctx.globalAlpha = 1;
}

function drawLimit(ctx, limit, axes) {
  const y = axes.toPixelY(limit.at);
  ctx.strokeStyle = getThemeToken("ink");
  ctx.lineWidth = 1;
  ctx.setLineDash([5, 4]);
  ctx.stroke(new Path2D(`M${axes.left} ${Math.round(y) + 0.5}h${axes.width}`));
  ctx.setLineDash([]);
  drawText(ctx, limit.label, axes.left + axes.width - 4, y + 13, getLabelStyle({ color: "ink", align: "right" }));
}

/** Draws `marker` and the selected kernel index. Returns the x range of the marker's label in pixels. */
function drawMarker(ctx, marker, axes) {
  const x = axes.toPixelX(marker.at + 0.5);
  const isLabelOnLeft = x > axes.left + axes.width / 2;
  const style = {
    font: getSansFont(11, 600),
    color: "removed",
    align: isLabelOnLeft ? "right" : "left",
    maxWidth: axes.width / 2,
  };
  fillRectangle(ctx, "removed", x - 0.75, MARGIN_TOP, 1.5, axes.height);
  const labelWidth = 6 + drawText(ctx, marker.label, isLabelOnLeft ? x - 6 : x + 6, MARGIN_TOP + 6, style);
  if (route.at) fillRectangle(ctx, "accent", axes.toPixelX(Number(route.at) + 0.5) - 1, MARGIN_TOP, 2, axes.height);
  return isLabelOnLeft ? [x - labelWidth, x] : [x, x + labelWidth];
}

function drawSelection(ctx, chart, axes) {
  const boxes = chart.selectionIndex ? chart.getVisibleBoxes(axes, chart.selectionIndex) : chart.selectedBoxes;
  ctx.strokeStyle = getThemeToken("ink");
  ctx.lineWidth = 2;
  for (const box of boxes) {
    const [x, y, width, height] = axes.getBoxRect(box);
    ctx.strokeRect(x - 1, y - 1, width + 2, height + 2);
  }
}
