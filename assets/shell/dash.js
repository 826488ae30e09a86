// Starting Dash once the first graph is on screen, and handing it the route.

import { $, createElement } from "../core/dom.js";
import { restoreDrafts } from "./drafts.js";

const sent = {};
const unsent = {};
let started;
let isReady = false;

export function startDash() {
  started ??= boot().catch(() => {
    started = null;
  });
  return started;
}

async function boot() {
  // Dash wants its absolute path, which behind a proxy only the browser knows.
  const text = (await (await fetch("dash/")).text()).replaceAll(
    /(\/|\\u002f)DASH-PATH\1/g,
    () => new URL("dash/", location).pathname,
  );
  const page = new DOMParser().parseFromString(text, "text/html");
  $("#dash").append(page.querySelector("#react-entry-point"), page.querySelector("#_dash-config"));
  const scripts = [...page.querySelectorAll("script")];
  const loads = scripts
    .filter((script) => script.src)
    .map(
      ({ src }) =>
        new Promise((onload) => {
          document.body.append(Object.assign(createElement("script", { src, onload }), { async: false }));
        }),
    );
  await Promise.all(loads);
  for (const inline of scripts.filter((script) => !script.src))
    document.body.append(createElement("script", {}, inline.text));
  while (!$("#page")) await new Promise((resolve) => setTimeout(resolve, 10));
  isReady = true;
  for (const [store, data] of Object.entries(unsent)) setStoreData(store, data);
}

/** Gives a store new data, which makes Dash render its part again. */
export function setStoreData(store, data) {
  if (!isReady) {
    unsent[store] = data;
    return;
  }
  if (sent[store] === JSON.stringify(data)) return;
  sent[store] = JSON.stringify(data);
  window.dash_clientside.set_props(store, { data });
}

// A page is rendered afresh when one of its controls is used. Someone who uses keys must not lose their place by that.
const CONTROLS = "#page :is(select, button)";
const identity = (control) => `${control.closest(".page")?.dataset.page} ${control.name || control.textContent}`;
let pressed;
addEventListener(
  "keydown",
  ({ target }) => {
    pressed = target.matches?.(CONTROLS) && identity(target);
  },
  true,
);
addEventListener(
  "pointerdown",
  () => {
    pressed = null;
  },
  true,
);

function restoreFocus() {
  if (pressed && document.activeElement === document.body)
    [...document.querySelectorAll(CONTROLS)].find((each) => identity(each) === pressed)?.focus();
}

/** Calls `widgets[kind](element, signal)` for each `data-widget` that Dash renders. The signal says when it is gone. */
export function mountWidgets(widgets) {
  const mounted = new Map();
  new MutationObserver(() => {
    restoreFocus();
    for (const [element, life] of mounted) {
      if (element.isConnected) continue;
      life.abort();
      mounted.delete(element);
    }
    for (const element of document.querySelectorAll("[data-widget]")) {
      if (mounted.has(element)) continue;
      mounted.set(element, new AbortController());
      widgets[element.dataset.widget](element, mounted.get(element).signal);
    }
    restoreDrafts();
  }).observe($("#dash"), { childList: true, subtree: true });
}
