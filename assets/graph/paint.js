// Paints a scene in scene coordinates, on a canvas context or an SvgRecorder.

import { drawText, fillRectangle, fitText, getMonoFont, getSansFont } from "../core/canvas.js";
import { getThemeToken } from "../core/theme.js";
import { getAppearance, isOverlapping, isVisibleOnSide, NODE_HEADER_HEIGHT, ROW_HEIGHT } from "./scene.js";

export const STATUS_SYMBOLS = { added: "+", removed: "−", changed: "~" };
// Levels of detail.
const MIN_SHAPE_ZOOM = 0.14;
const MIN_TITLE_ZOOM = 0.26;
const MIN_LABEL_ZOOM = 0.5;
const MAX_BOXES_WITH_EDGES = 1500;
const MAX_UNROUTED_EDGES = 40;

/**
 * Paints the items in `area`, and returns the number of painted boxes. `highlights` can have the `selected` item,
 * the `selectedRowKey`, the items `related` to the current change, and `forceEdges` to ignore MAX_BOXES_WITH_EDGES.
 */
export function paintScene(ctx, scene, area, zoom, side, highlights = {}) {
  const { selected, selectedRowKey, related = [], forceEdges } = highlights;
  const cullingArea = { x: area.x - 160, y: area.y - 120, w: area.w + 200, h: area.h + 150 }; // labels exceed their boxes
  const isVisible = (item) => isOverlapping(item, cullingArea) && isVisibleOnSide(side, item.status);
  const frames = scene.frames.filter(isVisible);
  const boxes = scene.boxes.filter(isVisible);
  for (const frame of frames) paintFrame(ctx, frame, zoom);
  if (boxes.length < MAX_BOXES_WITH_EDGES || forceEdges) paintEdges(ctx, scene.routedEdges.filter(isVisible), zoom);
  if (selected) paintEdges(ctx, filterEdges([...selected.incoming, ...selected.outgoing], side), zoom, "accent");
  if (zoom < MIN_SHAPE_ZOOM) {
    paintBlocks(ctx, boxes, side, zoom, zoom);
  } else {
    for (const box of boxes) {
      if (box.kind === "closed") paintClosedLayer(ctx, box, zoom, side);
      else paintNode(ctx, box, zoom, side, selectedRowKey);
    }
  }
  if (zoom >= MIN_LABEL_ZOOM) {
    for (const box of boxes) {
      paintTensorLabel(ctx, box, side);
      paintEdgeStubs(ctx, box, side);
    }
  }
  for (const frame of frames) paintFrameTitle(ctx, frame, zoom, side);
  for (const item of related) {
    if (item !== selected && isVisible(item)) paintOutline(ctx, item, zoom, 0.4);
  }
  if (selected && isVisibleOnSide(side, selected.status)) paintOutline(ctx, selected, zoom, 1);
  return boxes.length;
}

function filterEdges(edges, side) {
  return edges?.filter((edge) => isVisibleOnSide(side, edge.status));
}

function paintRoundRect(ctx, { x, y, w, h }, radii, { fill, stroke, alpha = 1, lineWidth = 1, dash = [] }) {
  ctx.beginPath();
  ctx.roundRect(x, y, w, h, radii);
  ctx.globalAlpha = alpha;
  if (fill) {
    ctx.fillStyle = getThemeToken(fill);
    ctx.fill();
  }
  if (stroke) {
    ctx.strokeStyle = getThemeToken(stroke);
    ctx.lineWidth = lineWidth;
    ctx.setLineDash(dash);
    ctx.stroke();
  }
  ctx.globalAlpha = 1;
}

function paintOutline(ctx, { x, y, w, h }, zoom, alpha) {
  const gap = Math.max(4, 2 / zoom);
  const bounds = { x: x - gap, y: y - gap, w: w + 2 * gap, h: h + 2 * gap };
  paintRoundRect(ctx, bounds, 7 + gap, { stroke: "accent", lineWidth: Math.max(2.2, 1.6 / zoom), alpha });
}

function getBlockColor(box, side) {
  const color = box.status ?? getAppearance(side, box).colour;
  return color ?? Object.keys(box.counts ?? {}).find((status) => isVisibleOnSide(side, status)) ?? "grey";
}

/** Paints `boxes` as plain rectangles, with changed ones on top. Boxes that map to one pixel are painted once. */
export function paintBlocks(ctx, boxes, side, scaleX, scaleY) {
  const minWidth = 1.5 / scaleX;
  const minHeight = 1.5 / scaleY;
  const groups = [...Map.groupBy(boxes, (box) => getBlockColor(box, side))];
  groups.sort(([a], [b]) => Number(a in STATUS_SYMBOLS) - Number(b in STATUS_SYMBOLS));
  for (const [color, group] of groups) {
    const paintedPixels = new Set();
    ctx.fillStyle = getThemeToken(color);
    ctx.globalAlpha = color in STATUS_SYMBOLS ? 1 : 0.6;
    for (const { x, y, w, h } of group) {
      if (h < minHeight) {
        const pixelKey = Math.floor(y / minHeight) * 65536 + Math.floor(x / minWidth);
        if (paintedPixels.has(pixelKey)) continue;
        paintedPixels.add(pixelKey);
      }
      ctx.fillRect(x, y, Math.max(w, minWidth), Math.max(h, minHeight));
    }
  }
  ctx.globalAlpha = 1;
}

function getEdgeDash({ status, control, points }, zoom) {
  if (zoom < MIN_SHAPE_ZOOM) return [];
  if (control) return [1.5, 4];
  return status === "removed" || !points ? [5, 4] : [];
}

function paintEdges(ctx, edges, zoom, highlightColor) {
  const edgesByStyle = Map.groupBy(edges, (edge) => `${edge.status}${edge.control}${!edge.points}`);
  for (const group of edgesByStyle.values()) {
    const { status, control, points: isRouted } = group[0];
    const color = getThemeToken(highlightColor ?? status ?? (control ? "pink" : "edge"));
    ctx.strokeStyle = color;
    ctx.fillStyle = color;
    ctx.lineWidth = Math.max(highlightColor ? 2 : 1.25, 0.9 / zoom);
    ctx.setLineDash(getEdgeDash(group[0], zoom));
    // Each edge is a separate stroke: one path with thousands of curves rasterizes much more slowly.
    for (const edge of isRouted ? group : group.slice(0, MAX_UNROUTED_EDGES)) {
      const points = edge.points ?? getEndpoints(edge);
      strokeEdge(ctx, points);
      if (zoom >= MIN_TITLE_ZOOM) paintArrowhead(ctx, points.at(-2), points.at(-1));
    }
  }
  ctx.setLineDash([]);
}

const getEndpoints = ({ source, target }) => [source.x + 12, source.y + source.h, target.x + 12, target.y];

function strokeEdge(ctx, points) {
  ctx.beginPath();
  ctx.moveTo(points[0], points[1]);
  for (let index = 2; index < points.length; index += 2) {
    const previousX = points[index - 2];
    const x = points[index];
    const y = points[index + 1];
    const middleY = (points[index - 1] + y) / 2;
    if (x === previousX) ctx.lineTo(x, y);
    else ctx.bezierCurveTo(previousX, middleY, x, middleY, x, y);
  }
  ctx.stroke();
}

function paintArrowhead(ctx, x, y) {
  ctx.beginPath();
  ctx.moveTo(x, y);
  ctx.lineTo(x - 3.5, y - 6);
  ctx.lineTo(x + 3.5, y - 6);
  ctx.fill();
}

function paintTensorLabel(ctx, box, side) {
  const label = side === "before" ? box.wasLabel : box.label;
  if (!label) return;
  const left = box.x + box.w / 2 + 7;
  const top = box.y + box.h + (box.drop ?? 0) + 5;
  const style = { font: getMonoFont(9.5), color: "muted", maxWidth: box.w + 8 };
  const { width } = fitText(label, style.font, style.maxWidth);
  paintRoundRect(ctx, { x: left - 2, y: top, w: width + 4, h: 12 }, 3, { fill: "board", alpha: 0.8 });
  drawText(ctx, label, left, top + 9.5, style);
}

const getItemName = ({ kind, title, name }) => (kind === "op" ? name : title);

/** Paints a labeled stub for the edges of `box` that are too long to route. */
function paintEdgeStubs(ctx, box, side) {
  const incoming = filterEdges(box.unroutedIncoming, side);
  const outgoing = filterEdges(box.unroutedOutgoing, side);
  if (incoming?.length) {
    const label = incoming.length > 1 ? `from ${incoming.length} more` : getItemName(incoming[0].source);
    paintStub(ctx, box, label, box.y - 15, box.y - 5);
  }
  if (outgoing?.length) {
    const label = outgoing.length > 1 ? `to ${outgoing.length} more` : getItemName(outgoing[0].target);
    paintStub(ctx, box, label, box.y + box.h, box.y + box.h + 12);
  }
}

function paintStub(ctx, { x, w }, label, top, baseline) {
  fillRectangle(ctx, "violet", x + 11.4, top, 1.2, 10);
  paintArrowhead(ctx, x + 12, top + 15);
  drawText(ctx, label, x + 18, baseline, {
    font: getSansFont(9.5, 500),
    color: "violet",
    maxWidth: w / 2 - 22,
    keepEnd: true,
  });
}

function paintNode(ctx, item, zoom, side, selectedRowKey) {
  const { x, y, w, h, status } = item;
  const appearance = getAppearance(side, item);
  const color = status ?? appearance.colour;
  const isPill = item.kind === "io" && h === NODE_HEADER_HEIGHT;
  const radius = isPill ? 21 : 7;
  if (item.bodies) paintRoundRect(ctx, { x: x + 3, y: y + 3, w, h }, radius, { fill: "surface", stroke: "frame-line" });
  paintRoundRect(ctx, item, radius, { fill: "surface" });
  const headerStyle = { fill: color, alpha: zoom < MIN_TITLE_ZOOM ? 0.5 : 0.13 };
  if (h > NODE_HEADER_HEIGHT)
    paintRoundRect(ctx, { x, y, w, h: NODE_HEADER_HEIGHT - 3 }, [radius, radius, 0, 0], headerStyle);
  else paintRoundRect(ctx, item, radius, headerStyle);
  const dash = status === "removed" ? [5, 3] : [];
  paintRoundRect(ctx, item, radius, { stroke: color, alpha: status ? 1 : 0.55, lineWidth: status ? 1.6 : 1, dash });
  if (zoom < MIN_TITLE_ZOOM) return;
  if (!isPill) paintRoundRect(ctx, { x: x + 4, y: y + 7, w: 3, h: 26 }, 1.5, { fill: appearance.colour });
  if (status) paintStatusBadge(ctx, status, x + w - 2, y + 2);
  paintNodeHeader(ctx, item, appearance, x + (isPill ? 18 : 13), zoom);
  if (zoom >= MIN_LABEL_ZOOM && appearance.rows) paintNodeRows(ctx, item, appearance.rows, selectedRowKey);
}

function paintNodeHeader(ctx, { x, y, w, status }, appearance, left, zoom) {
  const right = x + w - 10;
  const maxWidth = right - left;
  const color = status === "removed" ? "muted" : "ink";
  if (zoom < MIN_LABEL_ZOOM) {
    drawText(ctx, appearance.title, left, y + 28, { font: getSansFont(21, 600), color, maxWidth });
    return;
  }
  const titleWidth = drawText(ctx, appearance.title, left, y + 18, { font: getSansFont(12.5, 600), color, maxWidth });
  if (status === "removed") ctx.fillRect(left, y + 13.5, titleWidth, 1); // strikethrough
  const badgeColor = appearance.colour.startsWith("heat") ? "ink" : appearance.colour;
  const badgeStyle = { font: getSansFont(10, 600), color: badgeColor, align: "right" };
  const badgeWidth = drawText(ctx, appearance.badge, right, y + 33, badgeStyle);
  const nameStyle = { font: getSansFont(10.5), color: "muted", maxWidth: maxWidth - badgeWidth - 5, keepEnd: true };
  drawText(ctx, appearance.name, left, y + 33, nameStyle);
}

function paintNodeRows(ctx, { x, y, w }, rows, selectedRowKey) {
  for (const [index, [id, text, status]] of rows.entries()) {
    const top = y + NODE_HEADER_HEIGHT - 2 + index * ROW_HEIGHT;
    if (String(id) === selectedRowKey) {
      paintRoundRect(ctx, { x: x + 2, y: top, w: w - 4, h: ROW_HEIGHT }, 4, { fill: "accent", alpha: 0.2 });
    }
    const style = { font: getMonoFont(9.5), color: status || "muted", maxWidth: w - 18 };
    drawText(ctx, STATUS_SYMBOLS[status], x + 4, top + 12, style);
    drawText(ctx, text, x + 13, top + 12, style);
  }
}

function paintStatusBadge(ctx, status, x, y) {
  paintRoundRect(ctx, { x: x - 8, y: y - 8, w: 16, h: 16 }, 8, { fill: status });
  drawText(ctx, STATUS_SYMBOLS[status], x, y + 4.2, { font: getSansFont(13, 700), color: "surface", align: "center" });
}

const getLayerTitleStyle = (size, color, maxWidth) => ({
  font: getSansFont(size, 600),
  color,
  maxWidth,
  keepEnd: true,
});

function paintClosedLayer(ctx, item, zoom, side) {
  const { x, y, w, h } = item;
  const appearance = getAppearance(side, item);
  paintRoundRect(ctx, { x: x + 4, y: y + 4, w, h }, 8, { fill: "surface", stroke: "frame-line" });
  paintRoundRect(ctx, item, 8, { fill: "surface", stroke: "edge" });
  if (appearance.mix) paintColorBar(ctx, appearance.mix, x + 10, y + h - 9, w - 20);
  if (zoom < MIN_TITLE_ZOOM) return;
  if (zoom < MIN_LABEL_ZOOM) {
    drawText(ctx, item.title, x + 10, y + 31, getLayerTitleStyle(21, "ink", w - 20));
    return;
  }
  paintFoldButton(ctx, x, y + 2, true);
  const badgeStyle = { font: getSansFont(10, 600), color: "ink", align: "right" };
  const badgeWidth = drawText(ctx, appearance.badge, x + w - 10, y + 20, badgeStyle);
  drawText(ctx, item.title, x + 28, y + 20, getLayerTitleStyle(12.5, "ink", w - 42 - badgeWidth));
  const countsWidth = paintStatusCounts(ctx, item, side, x + w - 10, y + 37);
  const nameStyle = { font: getSansFont(10.5), color: "muted", maxWidth: w - 22 - countsWidth };
  drawText(ctx, appearance.name, x + 10, y + 37, nameStyle);
}

/** Paints a stacked bar of `segments`, which are `[color, nodeCount]` pairs. */
function paintColorBar(ctx, segments, left, top, totalWidth) {
  const totalCount = segments.reduce((sum, [, count]) => sum + count, 0);
  let x = left;
  for (const [color, count] of segments) {
    const width = (totalWidth * count) / totalCount;
    fillRectangle(ctx, color, x, top, Math.max(width - 1, 0.5), 3);
    x += width;
  }
}

/** Paints a layer's node count for each diff status, right-aligned. Returns the total width. */
function paintStatusCounts(ctx, { counts }, side, right, baseline) {
  let width = 0;
  for (const status of ["changed", "removed", "added"]) {
    if (!counts?.[status] || !isVisibleOnSide(side, status)) continue;
    const style = { font: getSansFont(10.5, 600), color: status, align: "right" };
    width += 6 + drawText(ctx, STATUS_SYMBOLS[status] + counts[status], right - width, baseline, style);
  }
  return width;
}

function paintFoldButton(ctx, x, y, isClosed) {
  paintRoundRect(ctx, { x: x + 9, y: y + 7, w: 13, h: 13 }, 3, { fill: "surface", stroke: "edge" });
  fillRectangle(ctx, "muted", x + 12, y + 12.8, 7, 1.4);
  if (isClosed) fillRectangle(ctx, "muted", x + 14.8, y + 10, 1.4, 7);
}

function paintFrame(ctx, frame, zoom) {
  paintRoundRect(ctx, frame, 11, { fill: "grey", alpha: 0.028 });
  paintRoundRect(ctx, frame, 11, { stroke: "frame-line", lineWidth: Math.max(1, 0.7 / zoom) });
}

function paintFrameTitle(ctx, frame, zoom, side) {
  const { x, y, w, title } = frame;
  if (zoom < MIN_SHAPE_ZOOM) return;
  if (zoom < MIN_LABEL_ZOOM) {
    drawText(ctx, title, x + 10, y + 26, getLayerTitleStyle(22, "muted", w - 20));
    return;
  }
  paintFoldButton(ctx, x, y, false);
  const countsWidth = paintStatusCounts(ctx, frame, side, x + w - 10, y + 18);
  drawText(ctx, title, x + 28, y + 18, getLayerTitleStyle(11.5, "muted", w - 40 - countsWidth));
}
