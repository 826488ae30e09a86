// Speeds up panning over many boxes: the viewport plus a margin is rasterized once, then copied at an offset.

import { getThemeToken } from "../core/theme.js";
import { paintScene } from "./paint.js";

const MAX_UNCACHED_BOXES = 400;
const MARGIN_PX = 320;

export class RasterCache {
  #cacheKey;
  #raster = null;
  #isDense = false;

  /** Paints `area` of `scene`, with its top left corner at the origin of `ctx`. */
  paint(ctx, scene, area, zoom, side, highlights) {
    const cacheKey = [scene, zoom, highlights, getThemeToken("board"), area.w, area.h];
    const isPanning = this.#cacheKey?.every((value, index) => value === cacheKey[index]);
    this.#cacheKey = cacheKey;
    if (!isPanning || !this.#isDense) {
      this.#raster = null;
      this.#paintArea(ctx, scene, area, zoom, side, highlights);
      return;
    }
    if (!this.#containsArea(area, zoom)) this.#rasterize(scene, area, zoom, side, highlights);
    const { bitmap } = this.#raster;
    const [x, y] = this.#getOffset(area, zoom).map(Math.round);
    ctx.drawImage(bitmap, x, y, bitmap.width / devicePixelRatio, bitmap.height / devicePixelRatio);
  }

  /** Returns the position of the raster relative to `area`, as `[x, y]` in pixels. */
  #getOffset(area, zoom) {
    return [(this.#raster.area.x - area.x) * zoom, (this.#raster.area.y - area.y) * zoom];
  }

  #containsArea(area, zoom) {
    if (!this.#raster) return false;
    return this.#getOffset(area, zoom).every((offset) => offset <= 0 && offset >= -2 * MARGIN_PX);
  }

  #rasterize(scene, area, zoom, side, highlights) {
    const margin = MARGIN_PX / zoom;
    const paddedArea = { x: area.x - margin, y: area.y - margin, w: area.w + 2 * margin, h: area.h + 2 * margin };
    const scale = zoom * devicePixelRatio;
    const canvas = new OffscreenCanvas(Math.ceil(paddedArea.w * scale), Math.ceil(paddedArea.h * scale));
    const ctx = canvas.getContext("2d", { willReadFrequently: true });
    ctx.scale(devicePixelRatio, devicePixelRatio);
    this.#paintArea(ctx, scene, paddedArea, zoom, side, highlights);
    this.#raster = { area: paddedArea, bitmap: canvas.transferToImageBitmap() };
  }

  #paintArea(ctx, scene, area, zoom, side, highlights) {
    ctx.transform(zoom, 0, 0, zoom, -area.x * zoom, -area.y * zoom);
    this.#isDense = paintScene(ctx, scene, area, zoom, side, highlights) > MAX_UNCACHED_BOXES;
  }
}
