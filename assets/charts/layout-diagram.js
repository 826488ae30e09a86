// Draws a slice of a tensor by index, next to the memory strips that store it.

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
import { formatCount } from "../core/format.js";
import { navigate } from "../core/route.js";
import { getThemeToken } from "../core/theme.js";
import { clamp } from "../core/util.js";

const BLOCK_COLORS = ["blue", "orange", "cyan", "pink"];
const OUTSIDE_SLICE_STYLE = { color: "muted", alpha: 0.6 };
const PADDING_STYLE = { color: "line", alpha: 1 };
const MARGIN_LEFT = 104;
const MARGIN_TOP = 46;
const PANEL_GAP = 44;
const STRIP_GAP = 22;

/** Converts `offset`, in stored elements, to bytes. */
export const getByteOffset = (layout, offset) => Math.floor((offset * layout.bits) / 8);

/** Returns the cells of both panels. An element has the same color (column block) and alpha (row) in both. */
function arrangeCells({ cells: offsets, rows, columns, strips, width: lineLength }, width, height) {
  const rowCount = Math.max(rows.length, ...strips.map((strip) => Math.ceil(strip.elements.length / lineLength)));
  const columnCount = columns.length + lineLength * strips.length;
  const availableWidth = width - MARGIN_LEFT - PANEL_GAP - STRIP_GAP * strips.length;
  const availableHeight = height - MARGIN_TOP - 10;
  const cellSize = clamp(Math.floor(Math.min(availableWidth / columnCount, availableHeight / rowCount)), 3, 22);
  const stylesByOffset = new Map();
  const cells = [];
  for (const [row, rowOffsets] of offsets.entries()) {
    for (const [column, offset] of rowOffsets.entries()) {
      const color = BLOCK_COLORS[Math.floor(columns[column] / lineLength) % BLOCK_COLORS.length];
      const style = { color, alpha: 0.85 - 0.15 * (row % 4) };
      const element = rows[row].replace("*", columns[column]);
      stylesByOffset.set(offset, style);
      cells.push({ x: MARGIN_LEFT + column * cellSize, y: MARGIN_TOP + row * cellSize, offset, element, ...style });
    }
  }
  const memoryLeft = MARGIN_LEFT + Math.max(columns.length * cellSize, 56) + PANEL_GAP;
  const stripLefts = strips.map((_, index) => memoryLeft + index * (lineLength * cellSize + STRIP_GAP));
  for (const [stripIndex, { start, elements }] of strips.entries()) {
    for (const [index, element] of elements.entries()) {
      const x = stripLefts[stripIndex] + (index % lineLength) * cellSize;
      const y = MARGIN_TOP + Math.floor(index / lineLength) * cellSize;
      const style = stylesByOffset.get(start + index) ?? (element ? OUTSIDE_SLICE_STYLE : PADDING_STYLE);
      cells.push({ x, y, offset: start + index, element: element?.join(","), ...style });
    }
  }
  return { cells, cellSize, stripLefts };
}

function drawLabels(ctx, layout, { cellSize, stripLefts }) {
  const labelStyle = { font: getMonoFont(10), color: "muted" };
  const titleStyle = { font: getSansFont(11.5, 600), color: "ink" };
  drawText(ctx, "By index", MARGIN_LEFT, 18, titleStyle);
  drawText(ctx, `In memory, ${layout.width} elements per row`, stripLefts[0], 18, titleStyle);
  const rowStyle = { ...labelStyle, align: "right", maxWidth: MARGIN_LEFT - 14 };
  for (let row = 0; row < layout.rows.length; row += Math.ceil(13 / cellSize)) {
    drawText(ctx, layout.rows[row], MARGIN_LEFT - 8, MARGIN_TOP + (row + 0.5) * cellSize + 3, rowStyle);
  }
  for (let column = 0; column < layout.columns.length; column += 16) {
    drawText(ctx, `*=${layout.columns[column]}`, MARGIN_LEFT + column * cellSize, MARGIN_TOP - 7, labelStyle);
  }
  const stripStyle = { ...labelStyle, maxWidth: layout.width * cellSize + STRIP_GAP - 4 };
  for (const [index, { start }] of layout.strips.entries()) {
    drawText(ctx, `byte ${formatCount(getByteOffset(layout, start))}`, stripLefts[index], MARGIN_TOP - 7, stripStyle);
  }
}

export class LayoutDiagram {
  #canvas;
  #layout;
  #geometry = { cells: [] };
  #hoveredOffset;
  #requestRedraw;

  constructor(canvas, signal) {
    this.#canvas = canvas;
    this.#requestRedraw = createRedrawScheduler(canvas, () => this.#draw(), signal);
    signal.addEventListener("abort", hideTooltip);
    trackPointer(canvas, {
      onClick: (event) => this.#selectCell(this.#findCell(event)),
      onHover: (event) => this.#setHoveredCell(this.#findCell(event), event),
      onHoverEnd: () => this.#setHoveredCell(null),
    });
  }

  setLayout(layout) {
    this.#layout = layout;
    this.#requestRedraw();
  }

  #findCell({ offsetX, offsetY }) {
    const { cells, cellSize } = this.#geometry;
    return cells.find(({ x, y }) => offsetX >= x && offsetX < x + cellSize && offsetY >= y && offsetY < y + cellSize);
  }

  #selectCell(cell) {
    if (!cell) return;
    if (cell.element) navigate({ element: cell.element, byte: "" });
    else navigate({ element: "", byte: getByteOffset(this.#layout, cell.offset) });
  }

  #setHoveredCell(cell, event) {
    if (cell) {
      const title = cell.element ? `[${cell.element}]` : "Padding";
      showTooltip(event, [title, `byte ${formatCount(getByteOffset(this.#layout, cell.offset))}`]);
    } else {
      hideTooltip();
    }
    this.#hoveredOffset = cell?.offset;
    this.#requestRedraw();
  }

  #draw() {
    if (!this.#layout) return;
    const { ctx, width, height } = prepareCanvas(this.#canvas);
    this.#geometry = arrangeCells(this.#layout, width, height);
    const { cells, cellSize } = this.#geometry;
    for (const { x, y, color, alpha } of cells) {
      ctx.globalAlpha = alpha;
      fillRectangle(ctx, color, x, y, cellSize - 1, cellSize - 1);
    }
    ctx.globalAlpha = 1;
    ctx.lineWidth = 2;
    for (const { x, y, offset } of cells) {
      const isSelected = offset === this.#layout.place;
      if (!isSelected && offset !== this.#hoveredOffset) continue;
      ctx.strokeStyle = getThemeToken(isSelected ? "ink" : "removed");
      ctx.strokeRect(x - 1, y - 1, cellSize + 1, cellSize + 1);
    }
    drawLabels(ctx, this.#layout, this.#geometry);
  }
}
