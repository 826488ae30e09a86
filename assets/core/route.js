// The router. The URL holds all view state, and every change of the view goes through `navigate`.

import { $ } from "./dom.js";

const VIEW_KEYS = JSON.parse($("#view-keys").textContent);
const HISTORY_KEYS = ["page", "stage", "inside", "around", "source"]; // a change of these adds a history entry
// A change of any of `keys` invalidates the values of `dependents`.
const KEY_DEPENDENCIES = [
  { keys: ["stage", "base", "vs"], dependents: ["change"] },
  { keys: ["page"], dependents: ["span", "at", "tensor", "address"] },
  { keys: ["node"], dependents: ["output", "dims", "format", "element", "byte", "tensor"] },
  { keys: ["node", "tensor", "stored"], dependents: ["slice"] },
];
const listeners = new Set();
let historyTimer;

/** The query parameters of the current URL, and its last path segment as `page`. */
export let route = parseRoute(new URL(location));

function parseRoute(url) {
  return { ...Object.fromEntries(url.searchParams), page: url.pathname.split("/").at(-1) };
}

/** Returns the non-empty entries of `params` for `keys`. */
export function pickParams(keys, params = route) {
  return Object.fromEntries(keys.filter((key) => params[key]).map((key) => [key, params[key]]));
}

/** Returns the entries of `params` that identify a job: the model, its options and its inputs. */
export function getSourceParams(params = route) {
  const sourceKeys = Object.keys(params).filter((key) => !VIEW_KEYS.includes(key));
  return pickParams(sourceKeys, params);
}

export const encodeQuery = (params) => new URLSearchParams(params).toString();

/** Returns the relative URL of the current route with `patch` applied. */
export function buildHref(patch = {}) {
  const { page, ...params } = { ...route, ...patch };
  const query = encodeQuery(pickParams(Object.keys(params), params));
  return query ? `${page}?${query}` : page;
}

/**
 * Calls `listener(hasChanged, options)` after each navigation, until `signal` aborts. `hasChanged(...keys)` tells
 * whether any of `keys` changed; the key "source" represents all source parameters.
 */
export function addRouteListener(listener, signal) {
  listeners.add(listener);
  signal?.addEventListener("abort", () => listeners.delete(listener));
}

/** Calls `listener()` after each navigation that changes any of `keys`, until `signal` aborts. */
export function watchParams(keys, listener, signal) {
  addRouteListener((hasChanged) => {
    if (hasChanged(...keys)) listener();
  }, signal);
}

/** Applies `patch` to the route; an empty value removes its key. `reveal` is an option that `data-go` can also set. */
export function navigate({ reveal, ...patch }, options = {}) {
  const params = Object.fromEntries(Object.entries(patch).map(([key, value]) => [key, String(value ?? "")]));
  const isChanged = (key) => key in params && params[key] !== (route[key] ?? "");
  const staleKeys = KEY_DEPENDENCIES.filter(({ keys }) => keys.some(isChanged)).flatMap(({ dependents }) => dependents);
  const cleared = Object.fromEntries(staleKeys.map((key) => [key, ""]));
  navigateToUrl(buildHref({ ...cleared, ...params }), { reveal, ...options });
}

/**
 * Replaces the route. The router reads three `options`, and passes all of them to the listeners:
 * `replace` adds no history entry, `restored` means that the browser already shows `url`, and `silent` calls no listener.
 */
export function navigateToUrl(url, options = {}) {
  const previousRoute = route;
  route = parseRoute(new URL(url, location));
  const getValue = (params, key) => (key === "source" ? encodeQuery(getSourceParams(params)) : params[key]);
  const hasChanged = (...keys) => keys.some((key) => getValue(route, key) !== getValue(previousRoute, key));
  if (!options.restored && !options.silent) {
    if (hasChanged(...HISTORY_KEYS) && !options.replace) history.pushState(null, "", buildHref());
    else history.replaceState(null, "", buildHref());
  }
  // History calls are slow and rate-limited. Silent updates are therefore debounced, and other updates repeated.
  clearTimeout(historyTimer);
  historyTimer = setTimeout(() => history.replaceState(null, "", buildHref()), options.silent ? 150 : 1000);
  if (options.silent) return;
  for (const listener of listeners) listener(hasChanged, options);
}

export function startRouting() {
  addEventListener("popstate", () => navigateToUrl(location.href, { restored: true }));
  document.addEventListener("click", (event) => {
    const link = event.target.closest("[data-go], a[data-route]");
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    if (link.dataset.go) navigate(JSON.parse(link.dataset.go));
    else navigateToUrl(link.href);
  });
  for (const listener of listeners) listener(() => true, { restored: true });
}
