// Exports the whole scene as an SVG or PNG file.

import { fillRectangle } from "../core/canvas.js";
import { createElement } from "../core/dom.js";
import { paintScene } from "./paint.js";
import { SvgRecorder } from "./svg.js";

const MARGIN = 90;
// Browsers reject larger canvases.
const MAX_CANVAS_SIDE = 32000;
const MAX_CANVAS_PIXELS = 6e7;
const BLOB_LIFETIME_MS = 60000;

function getImageSize({ scene, sides }) {
  return { width: (scene.width + 2 * MARGIN) * sides.length, height: scene.height };
}

function paintImage(ctx, view, scale) {
  const { scene, sides } = view;
  const { width, height } = getImageSize(view);
  const area = { x: 0, y: 0, w: scene.width, h: scene.height };
  ctx.setTransform(scale, 0, 0, scale, 0, 0);
  fillRectangle(ctx, "board", 0, 0, width, height);
  for (const [index, side] of sides.entries()) {
    ctx.setTransform(scale, 0, 0, scale, scale * (MARGIN + index * (scene.width + 2 * MARGIN)), 0);
    paintScene(ctx, scene, area, Math.min(scale, 1), side, { forceEdges: true });
  }
}

export function downloadUrl(url, fileName = "") {
  createElement("a", { href: url, download: fileName }).click();
}

function downloadBlob(blob, fileName) {
  const url = URL.createObjectURL(blob);
  downloadUrl(url, fileName);
  setTimeout(() => URL.revokeObjectURL(url), BLOB_LIFETIME_MS);
}

export function exportSvg(view, baseName) {
  const { width, height } = getImageSize(view);
  const recorder = new SvgRecorder(width, height);
  paintImage(recorder, view, 1);
  downloadBlob(recorder.toBlob(), `${baseName}.svg`);
}

export async function exportPng(view, baseName) {
  const { width, height } = getImageSize(view);
  const scale = Math.min(2, MAX_CANVAS_SIDE / Math.max(width, height), Math.sqrt(MAX_CANVAS_PIXELS / (width * height)));
  const canvas = new OffscreenCanvas(Math.ceil(width * scale), Math.ceil(height * scale));
  paintImage(canvas.getContext("2d"), view, scale);
  downloadBlob(await canvas.convertToBlob(), `${baseName}.png`);
}
