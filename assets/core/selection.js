// Resolves the selected node at the current stage. All pages except Stages use the final graph.

import { fetchJson } from "./api.js";
import { getSourceParams, pickParams, route } from "./route.js";

export const COMPARISON_KEYS = ["stage", "base", "vs", "mode", "change", "replay", "inside", "flat", "around"];
const NO_LOCATION = { keys: [], layers: [] };
let cachedRequest = {};

export function getStageParams() {
  if (route.page === "stages") return { ...getSourceParams(), ...pickParams(COMPARISON_KEYS) };
  return { ...getSourceParams(), stage: "task_generation", mode: "result" };
}

/** Resolves with the selected node's location. Its `keys` are the items that can represent the node, best first. */
export function locateSelection() {
  if (!route.node || route.page === "op") return Promise.resolve(NO_LOCATION);
  const params = { ...getStageParams(), node: route.node };
  const key = JSON.stringify(params);
  if (cachedRequest.key !== key) cachedRequest = { key, promise: fetchJson("locate", params).catch(() => NO_LOCATION) };
  return cachedRequest.promise;
}
