// DOM helpers. Strings always become text nodes, so names from a model are never parsed as markup.

const TOAST_BASE_MS = 2500;
const TOAST_MS_PER_CHARACTER = 40;
let toastTimer;

export const $ = (selector) => document.querySelector(selector);

/** Example: `createElement("button.link", { onclick }, "text")`. Null and false attributes are omitted. */
export function createElement(selector, attributes = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  replaceContent(element, ...children);
  return element;
}

/** Replaces the children of `element`. Arrays are flattened; null, false and empty strings are omitted. */
export function replaceContent(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child != null && child !== false && child !== ""));
}

export function createCanvas(label) {
  return createElement("canvas", { role: "img", "aria-label": label });
}

export function createLegendEntry(color, text, countText) {
  const swatch = createElement("i", { style: `background: var(--${color})` });
  return createElement("span", {}, swatch, text, countText && createElement("small", {}, countText));
}

/** Returns a button, styled as a link, that applies `patch` to the route. */
export function createRouteButton(text, patch) {
  return createElement("button.link", { "data-go": JSON.stringify(patch) }, text);
}

export function showToast(text) {
  const toast = $("#toast");
  toast.textContent = text;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(
    () => {
      toast.hidden = true;
    },
    TOAST_BASE_MS + TOAST_MS_PER_CHARACTER * text.length,
  );
}

/** Shows the non-empty `lines` next to the pointer position of `event`. */
export function showTooltip(event, lines) {
  const tooltip = $("#tooltip");
  const rows = lines.filter(Boolean).map((line) => createElement("div", {}, line));
  tooltip.hidden = false;
  replaceContent(tooltip, rows);
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 8)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 8)}px`;
}

export function hideTooltip() {
  $("#tooltip").hidden = true;
}
