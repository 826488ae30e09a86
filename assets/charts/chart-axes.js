// The geometry of a chart: its plot area, and conversions between data values and pixels.

export const MARGIN_TOP = 10;
export const OVERVIEW_HEIGHT = 22;
export const TRACK_HEIGHT = 26;
const MARGIN_RIGHT = 14;
const X_AXIS_HEIGHT = 24;

/** A snapshot of the size and the visible ranges of a chart. `left`, `width` and `height` describe the plot area. */
export class ChartAxes {
  constructor({ canvas, data, from, to, minY, maxY }) {
    this.from = from;
    this.left = data.lanes ? 128 : 72;
    this.width = canvas.clientWidth - this.left - MARGIN_RIGHT;
    this.height =
      canvas.clientHeight - MARGIN_TOP - X_AXIS_HEIGHT - OVERVIEW_HEIGHT - TRACK_HEIGHT * data.tracks.length;
    this.scale = this.width / (to - from); // pixels per x unit
    // Lane indices increase downward, and addresses upward.
    this.topValue = data.lanes ? 0 : maxY;
    this.bottomValue = data.lanes ? data.height : minY;
    this.boxInset = data.unit === "step" && this.scale > 20 ? 4 : 0;
  }

  toPixelX(value) {
    return this.left + (value - this.from) * this.scale;
  }

  toPixelY(value) {
    return MARGIN_TOP + this.height * ((value - this.topValue) / (this.bottomValue - this.topValue));
  }

  toValueX(pixelX) {
    return this.from + (pixelX - this.left) / this.scale;
  }

  /** Returns `[x, y, width, height]` in pixels. The left, top and bottom are clipped just outside the plot area. */
  getBoxRect(box) {
    const left = Math.max(this.toPixelX(box.x[0]) + this.boxInset, this.left - 4);
    const right = this.toPixelX(box.x[1]) - this.boxInset;
    const startY = this.toPixelY(box.y[0]);
    const endY = this.toPixelY(box.y[1]);
    const top = Math.max(Math.min(startY, endY), -4);
    const bottom = Math.min(Math.max(startY, endY), MARGIN_TOP + this.height + 4);
    return [left, top, Math.max(right - left, 0.6), Math.max(bottom - top, 1)];
  }
}
