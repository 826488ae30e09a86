// The Stages page: loads, caches and shows the scene of the current route.

import { fetchJson } from "../../core/api.js";
import { $ } from "../../core/dom.js";
import { addJobListener, job } from "../../core/job.js";
import { encodeQuery, getSourceParams, navigate, pickParams, route } from "../../core/route.js";
import { locateSelection } from "../../core/selection.js";
import { indexScene } from "../../graph/scene.js";
import { GraphView } from "../../graph/view.js";
import { hasPage } from "../../shell/header.js";
import { hideNotice, showJobNotice, showNotice } from "../../shell/notice.js";
import { activateItem, buildFoldPatch, defineStageCommands } from "./actions.js";
import { clearChanges, showChanges } from "./changes.js";
import { renderOverlays, renderProblem, renderStageList, renderToolbar } from "./panels.js";

const SCENE_KEYS = ["stage", "base", "vs", "mode", "colour", "fold", "flat", "inside", "around", "hops", "against"];
const MAX_CACHED_SCENES = 30;
const MAX_CACHED_LARGE_SCENES = 3;
const LARGE_SCENE_BOX_COUNT = 4000;
const LOADING_NOTICE_DELAY_MS = 250;

const sceneCache = new Map(); // query string -> promise of a scene
let cachedJobVersion = {};
let latestRequestId = 0;
let isLoading = false;
let drawnScope; // identifies the subgraph or neighborhood on the canvas
let drawnStage;

const view = new GraphView($("#graph"), $("#minimap"), {
  onSelect: (node) => navigate({ node }),
  onActivate: activateItem,
  onEnterSubgraph: (inside) => navigate({ inside, around: "" }),
  onCameraChange: (camera) => navigate({ cam: camera && formatCamera(camera) }, { silent: true }),
});
defineStageCommands(view);

const isSceneLarge = () => view.scene?.boxes.length > LARGE_SCENE_BOX_COUNT;

function formatCamera({ x, y, zoom }) {
  return `${Math.round(x)}_${Math.round(y)}_${Number(zoom.toPrecision(3))}`;
}

function parseCamera(text = "") {
  const [x, y, zoom] = text.split("_").map(Number);
  return Number.isFinite(x + y + zoom) && zoom > 0 ? { x, y, zoom } : null;
}

function fetchScene(sceneRoute) {
  const keys = sceneRoute.replay && sceneRoute.change ? [...SCENE_KEYS, "replay", "change"] : SCENE_KEYS;
  const params = { ...getSourceParams(), ...pickParams(keys, sceneRoute) };
  const cacheKey = encodeQuery(params);
  if (!sceneCache.has(cacheKey)) {
    const capacity = isSceneLarge() ? MAX_CACHED_LARGE_SCENES : MAX_CACHED_SCENES;
    if (sceneCache.size >= capacity) sceneCache.delete(sceneCache.keys().next().value);
    const promise = fetchJson("scene", params).then(indexScene);
    promise.catch(() => sceneCache.delete(cacheKey));
    sceneCache.set(cacheKey, promise);
  }
  return sceneCache.get(cacheKey);
}

function prefetchAdjacentStages() {
  if (route.page !== "stages" || route.vs || isLoading || !job || !hasPage("stages") || isSceneLarge()) return;
  const index = Math.max(
    job.stages.findIndex((stage) => stage.name === route.stage),
    0,
  );
  for (const stage of [job.stages[index + 1], job.stages[index - 1]]) {
    if (stage?.nodes != null) fetchScene({ ...route, stage: stage.name, change: "" }).catch(() => {});
  }
}

/** Returns the route patch after which the selected node has its own box. */
async function buildRevealPatch() {
  const selection = await locateSelection();
  if (!selection.node) return {};
  if (!selection.isHere) return { inside: selection.inside, around: "" };
  if (!route.around) return buildFoldPatch(selection.layers, true);
  const { itemsByKey } = await fetchScene(route);
  return selection.keys.some((key) => itemsByKey.has(key)) ? {} : { around: selection.node };
}

export function clearScenes() {
  sceneCache.clear();
  view.scene = null;
  drawnScope = null;
  drawnStage = null;
}

/**
 * Resolves when the graph is painted or has failed. `firstStatus` is the promise of a new job's first status.
 * In the navigation `options`, `follow` centers the selection, `reveal` also opens its layers, and `anchorKey` names
 * the item that keeps its position on the screen.
 */
export async function showStage(options, firstStatus) {
  latestRequestId += 1;
  const requestId = latestRequestId;
  const isSuperseded = () => requestId !== latestRequestId;
  renderStageList();
  renderToolbar();
  if (!route.model) {
    showJobNotice();
    return;
  }
  isLoading = true;
  const noticeDelayMs = view.scene ? LOADING_NOTICE_DELAY_MS : 0;
  const noticeTimer = setTimeout(() => {
    if (!isSuperseded()) showLoadingNotice();
  }, noticeDelayMs);
  try {
    const patch = options.reveal ? await buildRevealPatch() : {};
    if (isSuperseded()) return;
    if (Object.entries(patch).some(([key, value]) => value !== (route[key] ?? ""))) {
      navigate(patch, options);
      return;
    }
    const [scene, selection] = await Promise.all([fetchScene(route), locateSelection(), firstStatus]);
    if (isSuperseded() || route.page !== "stages") return;
    isLoading = false;
    renderScene(scene, selection.keys, options);
    await waitForPaint();
    if (isSuperseded()) return;
    if (drawnStage !== scene.stage) performance.mark("graph-drawn", { detail: scene.stage });
    drawnStage = scene.stage;
    showChanges(view);
    prefetchAdjacentStages();
  } catch (error) {
    if (isSuperseded() || route.page !== "stages") return;
    isLoading = false;
    showErrorNotice(error);
    clearChanges();
  } finally {
    clearTimeout(noticeTimer);
  }
}

function waitForPaint() {
  return new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}

function showLoadingNotice() {
  if (!isLoading || route.page !== "stages") return;
  const isCompiled = job?.stages.find((stage) => stage.name === route.stage)?.nodes != null;
  if (!route.stage || isCompiled) showNotice("busy", view.scene ? "Laying out the graph" : "Opening the model", "");
  else showJobNotice();
}

function showErrorNotice(error) {
  if (job?.is_cancelled) showJobNotice();
  else if (job?.stages[0]?.nodes == null) showNotice("error", "The model cannot be opened", error.message);
  else showNotice("error", "This stage cannot be shown", error.message);
}

function renderScene(scene, selectionKeys, { restored, anchorKey, reveal, follow }) {
  const scope = [scene.trail.at(-1)?.inside, scene.around && route.around, route.hops].join();
  const camera = restored || !view.scene ? parseCamera(route.cam) : null;
  hideNotice();
  view.setScene(scene, selectionKeys, { camera, anchorKey, resetCamera: scope !== drawnScope });
  if (reveal || follow) view.revealSelection();
  renderOverlays(scene);
  drawnScope = scope;
}

addJobListener(() => {
  const previous = cachedJobVersion;
  const current = { token: job?.token, runCount: job?.run.done };
  const isStale =
    previous.token && current.token && (previous.token !== current.token || previous.runCount !== current.runCount);
  cachedJobVersion = current;
  if (isStale) sceneCache.clear();
  if (route.page !== "stages") return;
  renderStageList();
  renderToolbar();
  renderProblem();
  if (isStale) showStage({});
  else if (!$("#notice").hidden) showLoadingNotice();
  prefetchAdjacentStages();
});
