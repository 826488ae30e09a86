// The graph canvas: its camera, its pointer input, and the anchoring of the camera when the scene changes.

import { createRedrawScheduler, fillRectangle, prepareCanvas, trackPointer } from "../core/canvas.js";
import { hideTooltip, showTooltip } from "../core/dom.js";
import { clamp } from "../core/util.js";
import { Minimap } from "./minimap.js";
import { RasterCache } from "./raster-cache.js";
import { findNearestItem, getAppearance, getCenterX, hitTestScene, isOverlapping } from "./scene.js";

const MARGIN_PX = 36;
const MAX_ZOOM = 3;
const MIN_READABLE_ZOOM = 0.6;
const ANIMATION_MS = 160;
const WHEEL_LINE_HEIGHT_PX = 32;

/** Returns the viewport of `camera` in scene coordinates. `w` and `h` are in pixels. */
function computeArea({ x, y, zoom }, { w, h }) {
  return { x: x - w / 2 / zoom, y: y - h / 2 / zoom, w: w / zoom, h: h / zoom };
}

export class GraphView {
  scene = null;
  camera = { x: 0, y: 0, zoom: 1 }; // `x` and `y` are the scene coordinates of the viewport's center
  highlights = {}; // see `paintScene`; replaced on each change, because RasterCache compares it by identity
  #canvas;
  #callbacks;
  #minimap;
  #requestRedraw;
  #rasterCaches = [new RasterCache(), new RasterCache()];
  #selectionKeys = [];
  #relatedKeys;
  #animation = null;
  #hasCameraMoved = false; // while false, each new scene resets the camera

  /** `callbacks` has `onSelect(key)`, `onActivate(item)`, `onEnterSubgraph(inside)` and `onCameraChange(camera)`. */
  constructor(canvas, minimapCanvas, callbacks) {
    this.#canvas = canvas;
    this.#callbacks = callbacks;
    this.#requestRedraw = createRedrawScheduler(canvas, () => this.#draw());
    this.#minimap = new Minimap(minimapCanvas, (point) => this.#moveCamera(point));
    trackPointer(canvas, {
      onClick: (event) => this.#handleClick(event),
      onDrag: (dx, dy) => this.#panBy(-dx, -dy),
      onHover: (event) => this.#showHover(this.#hitTest(event), event),
      onHoverEnd: () => this.#showHover({}),
    });
    canvas.ondblclick = (event) => this.#handleDoubleClick(event);
    canvas.onwheel = (event) => this.#handleWheel(event);
    canvas.view = this; // read by the browser tests
  }

  get sides() {
    return this.scene.sides ? ["before", "after"] : [null];
  }

  /** The viewport in scene coordinates. */
  get area() {
    return computeArea(this.camera, this.#sideSize);
  }

  get #sideSize() {
    return { w: this.#canvas.clientWidth / this.sides.length, h: this.#canvas.clientHeight };
  }

  /**
   * Shows `scene` and selects the first of `selectionKeys` that it contains. Unless `camera` or `resetCamera` is set,
   * one item keeps its position on the screen: `anchorKey`, the selection, or the box nearest to the center.
   */
  setScene(scene, selectionKeys, { camera, anchorKey, resetCamera } = {}) {
    const previous = this.scene && { scene: this.scene, selected: this.highlights.selected, area: this.area };
    this.scene = scene;
    this.#selectionKeys = selectionKeys;
    this.#updateHighlights();
    if (camera) {
      this.camera = camera;
      this.#hasCameraMoved = true;
    } else if (resetCamera || !previous) {
      this.#resetCamera();
    } else if (previous.scene !== scene) {
      const [oldItem, newItem] = this.#findAnchorPair(previous, anchorKey);
      if (newItem) {
        const x = this.camera.x + getCenterX(newItem) - getCenterX(oldItem);
        this.#moveCamera({ x, y: this.camera.y + newItem.y - oldItem.y });
      } else {
        this.#resetCamera();
      }
    }
    this.#draw();
  }

  setRelatedKeys(keys) {
    this.#relatedKeys = keys;
    if (this.scene) this.#updateHighlights();
    this.#requestRedraw();
  }

  zoomToFit() {
    this.#animateCamera(this.#computeFitCamera());
  }

  zoomToSelection() {
    if (this.highlights.selected) this.#animateCamera(this.#computeFitCamera(this.highlights.selected));
  }

  /** Multiplies the zoom by `factor`. The scene point `pivot` keeps its position on the screen. */
  zoomBy(factor, pivot = this.camera) {
    const { x, y, zoom: oldZoom } = this.camera;
    const zoom = clamp(oldZoom * factor, Math.min(this.#computeFitCamera().zoom / 2, oldZoom), MAX_ZOOM);
    const ratio = oldZoom / zoom;
    this.#moveCamera({ x: pivot.x + (x - pivot.x) * ratio, y: pivot.y + (y - pivot.y) * ratio, zoom });
  }

  /** Centers the selection, unless it is already near the center and readable. */
  revealSelection({ animate = true } = {}) {
    const { selected } = this.highlights;
    if (!selected) return;
    const { area, camera } = this;
    const x = getCenterX(selected);
    const y = selected.y + Math.min(selected.h, 60) / 2;
    const isNearCenter = Math.abs(x - camera.x) < area.w * 0.38 && Math.abs(y - camera.y) < area.h * 0.33;
    const isReadable = camera.zoom >= MIN_READABLE_ZOOM;
    if (isNearCenter && isReadable) return;
    const target = { x, y, zoom: isReadable ? camera.zoom : 0.9 };
    if (animate) this.#animateCamera(target);
    else this.#moveCamera(target);
  }

  #updateHighlights() {
    const findItems = (keys) => keys.map((key) => this.scene.itemsByKey.get(key)).filter(Boolean);
    this.highlights = {
      selected: findItems(this.#selectionKeys)[0],
      selectedRowKey: this.#selectionKeys[0],
      related: findItems(this.#relatedKeys ?? []),
    };
  }

  /** Returns `[item in the previous scene, item in the current scene]`. Either can be missing. */
  #findAnchorPair(previous, anchorKey) {
    const { itemsByKey } = this.scene;
    const { selected } = this.highlights;
    const anchor = previous.scene.itemsByKey.get(anchorKey);
    if (anchor) return [anchor, itemsByKey.get(anchorKey)];
    if (previous.selected && selected && isOverlapping(previous.selected, previous.area))
      return [previous.selected, selected];
    if (!this.#hasCameraMoved) return [];
    const commonBoxes = previous.scene.boxes.filter((box) => itemsByKey.has(box.key));
    const nearest = findNearestItem(commonBoxes, this.camera);
    return [nearest, itemsByKey.get(nearest?.key)];
  }

  /** Shows the whole scene if its text is readable at that zoom, and otherwise its top. */
  #resetCamera() {
    const fitCamera = this.#computeFitCamera();
    this.camera = fitCamera.zoom >= MIN_READABLE_ZOOM ? fitCamera : this.#computeTopCamera();
    this.#hasCameraMoved = false;
    this.#callbacks.onCameraChange(null);
    this.revealSelection({ animate: false });
  }

  #computeTopCamera() {
    const { w, h } = this.#sideSize;
    const { width, boxes } = this.scene;
    const zoom = clamp((w - 2 * MARGIN_PX) / width, 0.7, 0.9);
    const inputs = boxes.filter((box) => box.kind === "io" && box.y < h / zoom);
    const candidates = inputs.length ? inputs : boxes;
    const topBox = candidates.reduce((topmost, box) => (box.y < topmost.y ? box : topmost));
    const maxOffset = w / zoom / 5;
    const x = clamp(width / 2, getCenterX(topBox) - maxOffset, getCenterX(topBox) + maxOffset);
    return { x, y: (h - MARGIN_PX) / 2 / zoom, zoom };
  }

  #computeFitCamera(bounds = { x: 0, y: 0, w: this.scene.width, h: this.scene.height }) {
    const { w, h } = this.#sideSize;
    const zoom = Math.min((w - 2 * MARGIN_PX) / bounds.w, (h - 2 * MARGIN_PX) / bounds.h, 1.1);
    return { x: getCenterX(bounds), y: bounds.y + bounds.h / 2, zoom: Math.max(zoom, 1e-6) };
  }

  #panBy(dx, dy) {
    if (!this.scene) return;
    const { x, y, zoom } = this.camera;
    const { w, h } = this.area;
    this.#moveCamera({
      x: clamp(x + dx / zoom, -w * 0.4, this.scene.width + w * 0.4),
      y: clamp(y + dy / zoom, -h * 0.45, this.scene.height + h * 0.45),
    });
  }

  #moveCamera(patch) {
    this.camera = { ...this.camera, ...patch };
    this.#hasCameraMoved = true;
    this.#animation = null;
    this.#callbacks.onCameraChange(this.camera);
    this.#requestRedraw();
  }

  /** Sets `camera` to `target` immediately. Only the drawing is interpolated. */
  #animateCamera(target) {
    const startCamera = this.camera;
    this.#moveCamera(target);
    if (!matchMedia("(prefers-reduced-motion)").matches)
      this.#animation = { startCamera, startTime: performance.now() };
  }

  #getScenePoint({ offsetX, offsetY }) {
    const { w } = this.#sideSize;
    const { x, y } = this.area;
    const { zoom } = this.camera;
    return { x: x + (offsetX % w) / zoom, y: y + offsetY / zoom, side: this.sides[Math.floor(offsetX / w)] };
  }

  #hitTest(event) {
    if (!this.scene) return {};
    const { x, y, side } = this.#getScenePoint(event);
    return { ...hitTestScene(this.scene, side, x, y), side };
  }

  #handleClick(event) {
    const { item, rowId, isOnFoldButton } = this.#hitTest(event);
    if (isOnFoldButton) this.#callbacks.onActivate(item);
    else if (typeof rowId === "string") this.#callbacks.onEnterSubgraph(rowId);
    else this.#callbacks.onSelect(rowId ?? item?.key);
  }

  #handleDoubleClick(event) {
    const { item, rowId, isOnFoldButton } = this.#hitTest(event);
    if (item && !isOnFoldButton && rowId == null) this.#callbacks.onActivate(item);
  }

  #handleWheel(event) {
    event.preventDefault();
    const pixelsPerUnit = event.deltaMode ? WHEEL_LINE_HEIGHT_PX : 1;
    const dx = event.deltaX * pixelsPerUnit;
    const dy = event.deltaY * pixelsPerUnit;
    if (event.ctrlKey || event.metaKey) this.zoomBy(Math.exp(-clamp(dy, -30, 30) / 120), this.#getScenePoint(event));
    else if (event.shiftKey) this.#panBy(dx || dy, 0);
    else this.#panBy(dx, dy);
  }

  #showHover({ item, side }, event) {
    this.#canvas.style.cursor = item ? "pointer" : "";
    if (item && item.kind !== "open" && this.camera.zoom < MIN_READABLE_ZOOM) {
      const { title, name } = getAppearance(side, item);
      showTooltip(event, [title, name]);
    } else {
      hideTooltip();
    }
  }

  /** Returns the camera for the current frame. During an animation, it also requests the next frame. */
  #advanceAnimation() {
    if (!this.#animation) return this.camera;
    const { startCamera, startTime } = this.#animation;
    const progress = (performance.now() - startTime) / ANIMATION_MS;
    if (progress >= 1) return this.camera;
    this.#requestRedraw();
    const interpolate = (start, end) => start + (end - start) * (1 - (1 - progress) ** 3);
    return {
      x: interpolate(startCamera.x, this.camera.x),
      y: interpolate(startCamera.y, this.camera.y),
      zoom: 1 / interpolate(1 / startCamera.zoom, 1 / this.camera.zoom),
    };
  }

  #draw() {
    if (!this.scene || !this.#canvas.clientWidth) return;
    const camera = this.#advanceAnimation();
    const { ctx } = prepareCanvas(this.#canvas, "board");
    const { w, h } = this.#sideSize;
    const area = computeArea(camera, { w, h });
    for (const [index, side] of this.sides.entries()) {
      ctx.save();
      ctx.beginPath();
      ctx.rect(index * w, 0, w, h);
      ctx.clip();
      ctx.translate(index * w, 0);
      this.#rasterCaches[index].paint(ctx, this.scene, area, camera.zoom, side, this.highlights);
      ctx.restore();
    }
    if (this.scene.sides) fillRectangle(ctx, "frame-line", Math.round(w), 0, 1, h);
    this.#minimap.draw(this.scene, area, this.highlights.selected);
  }
}
