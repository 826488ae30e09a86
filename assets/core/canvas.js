// Canvas helpers: device-pixel scaling, redraw scheduling, pointer tracking and text truncation.

import { getThemeToken } from "./theme.js";

const DRAG_THRESHOLD_PX = 4;
const MAX_CACHED_TEXTS = 20000;
const ALIGNMENT_FACTORS = { left: 0, center: 0.5, right: 1 };
const measuringContext = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const fittedTextCache = new Map();

/** Resizes and clears `canvas`. Returns its size and a context, both in CSS pixels. */
export function prepareCanvas(canvas, background = "surface") {
  const { clientWidth: width, clientHeight: height } = canvas;
  const deviceWidth = Math.round(width * devicePixelRatio);
  const deviceHeight = Math.round(height * devicePixelRatio);
  if (canvas.width !== deviceWidth || canvas.height !== deviceHeight) {
    canvas.width = deviceWidth;
    canvas.height = deviceHeight;
  }
  // `willReadFrequently` selects CPU rendering. With an emulated GPU, as on most servers, the first frame takes 1 s.
  const ctx = canvas.getContext("2d", { alpha: false, willReadFrequently: true });
  ctx.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  ctx.fillStyle = getThemeToken(background);
  ctx.fillRect(0, 0, deviceWidth, deviceHeight);
  return { ctx, width, height };
}

/** Returns a function that schedules `draw` at most once per frame. A resize or a theme change schedules it too. */
export function createRedrawScheduler(canvas, draw, signal) {
  let isScheduled = false;
  function requestRedraw() {
    if (isScheduled) return;
    isScheduled = true;
    requestAnimationFrame(() => {
      isScheduled = false;
      draw();
    });
  }
  new ResizeObserver(requestRedraw).observe(canvas);
  addEventListener("theme", requestRedraw, { signal });
  return requestRedraw;
}

/** Distinguishes drags from clicks. `onDrag(dx, dy, event)` receives the offset since its previous call. */
export function trackPointer(canvas, { onClick, onDrag, onHover, onHoverEnd }) {
  let previousEvent = null; // null while no button is pressed
  let isDragging = false;
  canvas.onpointerdown = (event) => {
    if (event.button > 1) return;
    previousEvent = event;
    isDragging = false;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!previousEvent) {
      onHover?.(event);
      return;
    }
    const dx = event.clientX - previousEvent.clientX;
    const dy = event.clientY - previousEvent.clientY;
    if (!isDragging && Math.hypot(dx, dy) < DRAG_THRESHOLD_PX) return;
    previousEvent = event;
    isDragging = true;
    onHoverEnd?.();
    onDrag?.(dx, dy, event);
  };
  canvas.onpointerup = (event) => {
    if (previousEvent && !isDragging) onClick(event);
    previousEvent = null;
  };
  canvas.onpointercancel = () => {
    previousEvent = null;
  };
  canvas.onpointerleave = () => onHoverEnd?.();
}

export const getSansFont = (size, weight = 400) => `${weight} ${size}px ${getThemeToken("sans")}`;
export const getMonoFont = (size) => `400 ${size}px ${getThemeToken("mono")}`;

function truncateText(text, font, maxWidth, keepEnd) {
  measuringContext.font = font;
  let truncated = text;
  let width = measuringContext.measureText(text).width;
  let length = Math.min(text.length, Math.ceil(maxWidth / 3));
  while (truncated && width > maxWidth) {
    length = Math.min(length - 1, Math.ceil((length * maxWidth) / width) + 1);
    if (length < 2) truncated = "";
    else if (keepEnd) truncated = `…${text.slice(-length)}`;
    else truncated = `${text.slice(0, length)}…`;
    width = measuringContext.measureText(truncated).width;
  }
  return { text: truncated, width };
}

/** Returns `{ text, width }`, truncated to `maxWidth`. Use `keepEnd` for node names, which share prefixes. */
export function fitText(text, font, maxWidth, keepEnd = false) {
  const key = `${font}|${Math.round(maxWidth)}|${text}`;
  if (fittedTextCache.size > MAX_CACHED_TEXTS) fittedTextCache.clear();
  if (!fittedTextCache.has(key)) fittedTextCache.set(key, truncateText(text, font, maxWidth, keepEnd));
  return fittedTextCache.get(key);
}

/** Draws one line of text and returns its width. `color` is the name of a theme token. */
export function drawText(ctx, text, x, y, { font, color, maxWidth = 2000, align = "left", keepEnd = false }) {
  if (!text || maxWidth < 8) return 0;
  const fitted = fitText(text, font, maxWidth, keepEnd);
  ctx.font = font;
  ctx.fillStyle = getThemeToken(color);
  ctx.fillText(fitted.text, x - fitted.width * ALIGNMENT_FACTORS[align], y);
  return fitted.width;
}

/** Fills a rectangle with the theme token `color`. */
export function fillRectangle(ctx, color, x, y, width, height) {
  ctx.fillStyle = getThemeToken(color);
  ctx.fillRect(x, y, width, height);
}
