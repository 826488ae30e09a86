// The minimap. Graphs are usually tall and narrow, so each axis has its own scale.

import { prepareCanvas, trackPointer } from "../core/canvas.js";
import { getThemeToken } from "../core/theme.js";
import { paintBlocks } from "./paint.js";

const PADDING = 6;
const MAX_SCALE = 0.08;

export class Minimap {
  #canvas;
  #cachedScene;
  #cachedImage;
  #transform;

  /** `onMove({ x, y })` receives the scene coordinates of a click or a drag. */
  constructor(canvas, onMove) {
    this.#canvas = canvas;
    const moveToPointer = ({ offsetX, offsetY }) => {
      const { left, top, scaleX, scaleY } = this.#transform;
      onMove({ x: (offsetX - left) / scaleX, y: (offsetY - top) / scaleY });
    };
    trackPointer(canvas, { onClick: moveToPointer, onDrag: (_dx, _dy, event) => moveToPointer(event) });
    addEventListener("theme", () => {
      this.#cachedScene = null;
    });
  }

  /** `area` is the viewport in scene coordinates. The minimap is hidden if it contains the whole scene. */
  draw(scene, area, selectedItem) {
    const isSceneVisible =
      area.x <= 0 && area.y <= 0 && area.x + area.w >= scene.width && area.y + area.h >= scene.height;
    this.#canvas.style.visibility = isSceneVisible ? "hidden" : "visible";
    if (isSceneVisible) return;
    const { ctx, width, height } = prepareCanvas(this.#canvas);
    if (scene !== this.#cachedScene) this.#renderImage(scene, width, height);
    ctx.drawImage(this.#cachedImage, 0, 0, width, height);
    ctx.strokeStyle = getThemeToken("accent");
    ctx.fillStyle = getThemeToken("accent");
    const viewportRect = this.#projectRect(area, width);
    ctx.strokeRect(...viewportRect);
    if (selectedItem) ctx.fillRect(...this.#projectRect({ ...selectedItem, h: Math.min(selectedItem.h, 60) }, width));
    ctx.globalAlpha = 0.12;
    ctx.fillRect(...viewportRect);
    ctx.globalAlpha = 1;
  }

  #projectRect({ x, y, w, h }, canvasWidth) {
    const { left, top, scaleX, scaleY } = this.#transform;
    const startX = Math.max(left + x * scaleX, 1);
    const endX = Math.min(left + (x + w) * scaleX, canvasWidth - 1);
    return [startX, top + y * scaleY, Math.max(endX - startX, 3), Math.max(h * scaleY, 3)];
  }

  #renderImage(scene, width, height) {
    const scaleX = Math.min((width - 2 * PADDING) / scene.width, MAX_SCALE);
    const scaleY = Math.min((height - 2 * PADDING) / scene.height, MAX_SCALE);
    const left = (width - scene.width * scaleX) / 2;
    const top = (height - scene.height * scaleY) / 2;
    this.#transform = { left, top, scaleX, scaleY };
    this.#cachedScene = scene;
    this.#cachedImage = new OffscreenCanvas(this.#canvas.width, this.#canvas.height);
    const ctx = this.#cachedImage.getContext("2d", { willReadFrequently: true });
    ctx.scale(devicePixelRatio, devicePixelRatio);
    ctx.transform(scaleX, 0, 0, scaleY, left, top);
    paintBlocks(ctx, scene.boxes, null, scaleX, scaleY);
  }
}
