// The commands of the Stages page.

import { defineCommands } from "../../core/commands.js";
import { showToast } from "../../core/dom.js";
import { job } from "../../core/job.js";
import { encodeQuery, navigate, pickParams, route } from "../../core/route.js";
import { downloadUrl, exportPng, exportSvg } from "../../graph/export.js";
import { findNearestItem, getCenterX, isLayer } from "../../graph/scene.js";
import { openPalette } from "../../shell/palette.js";
import { stepChange, toggleReplay } from "./changes.js";
import { COLOR_MODES, getHopCount, getStageIndex } from "./panels.js";

const DIFF_MODES = ["", "side", "result"];
const ZOOM_FACTOR = 1.4;
let branchCandidates = []; // the alternatives to the target of the last producer or consumer step

const isStagesPage = () => route.page === "stages" && route.model;
const getNextValue = (values, value) => values[(values.indexOf(value ?? "") + 1) % values.length];
const sortUniqueItems = (items) => [...new Set(items)].sort((a, b) => a.x - b.x || a.y - b.y);

/** Returns the route patch that opens or closes `layers`. `fold` lists the layers that differ from their default. */
export function buildFoldPatch(layers, isOpen) {
  const toggledKeys = new Set(route.fold?.split("."));
  for (const { key, startsOpen } of layers) {
    if (isOpen === Boolean(startsOpen)) toggledKeys.delete(key);
    else toggledKeys.add(key);
  }
  return { fold: [...toggledKeys].join(".") };
}

/** Toggles a layer, or enters the first subgraph of a node. */
export function activateItem(item) {
  if (!item) return;
  if (isLayer(item)) navigate(buildFoldPatch([item], item.kind === "closed"), { anchorKey: item.key });
  else if (item.bodies) navigate({ inside: `${item.key}:${item.bodies[0]}`, around: "" });
}

function stepStage(step) {
  const stage = job?.stages[getStageIndex() + step];
  if (stage) navigate({ stage: stage.name });
}

function selectItem(item) {
  if (item) navigate({ node: item.key }, { follow: true });
}

const getProducers = (item) => item.incoming.map((edge) => edge.source);
const getConsumers = (item) => item.outgoing.map((edge) => edge.target);

function selectNeighbor({ scene, camera, highlights: { selected } }, getNeighbors) {
  if (!selected) {
    selectItem(findNearestItem(scene.boxes, camera));
    return;
  }
  const neighbors =
    selected.kind === "open" ? scene.items.filter((item) => item.parent === selected.key) : getNeighbors(selected);
  branchCandidates = sortUniqueItems(neighbors);
  selectItem(findNearestItem(branchCandidates, { x: getCenterX(selected), y: selected.y }));
}

function selectBranch({ highlights: { selected } }, step) {
  if (!selected) return;
  if (!branchCandidates.includes(selected))
    branchCandidates = sortUniqueItems(getProducers(selected).flatMap(getConsumers));
  selectItem(branchCandidates.at((branchCandidates.indexOf(selected) + step) % branchCandidates.length));
}

/** Leaves the innermost of: the isolated neighborhood, the selection's layer, the current subgraph. */
function leaveScope({ scene: { trail, itemsByKey }, highlights: { selected } }) {
  const parent = itemsByKey.get(selected?.parent);
  if (route.around) navigate({ around: "" });
  else if (parent) navigate({ ...buildFoldPatch([parent], false), node: parent.key }, { anchorKey: parent.key });
  else if (trail.length) navigate({ inside: trail.at(-2)?.inside, node: trail.at(-1).inside.split(":")[0] });
}

function toggleIsolation(view) {
  const isNodeSelected = view.highlights.selected && !route.node.startsWith("g"); // layer keys start with "g"
  if (isNodeSelected && route.around !== route.node) navigate({ around: route.node });
  else if (route.around) navigate({ around: "" });
  else showToast("Select a node to isolate its neighbourhood.");
}

function changeHopCount(step) {
  if (route.around) navigate({ hops: Math.max(getHopCount() + step, 1) });
}

function buildColorCommands() {
  const commands = {};
  for (const [mode, label] of Object.entries(COLOR_MODES)) {
    if (mode) commands[`colour-${mode}`] = { title: `Colour by ${label}`, action: () => navigate({ colour: mode }) };
  }
  return commands;
}

const getExportName = (view) => `${job.name.replace(/\.onnx$/i, "")}.${view.scene.stage}`;
const exportDot = () => downloadUrl(`api/graph.dot?${encodeQuery(pickParams(Object.keys(route)))}`);
const cycleDiffMode = () => navigate({ mode: getNextValue(DIFF_MODES, route.mode) });
const cycleColorMode = () => navigate({ colour: getNextValue(Object.keys(COLOR_MODES), route.colour) });

export function defineStageCommands(view) {
  const stageCommands = {
    "next-stage": { title: "Next stage", key: "ArrowRight", action: () => stepStage(1) },
    "previous-stage": { title: "Previous stage", key: "ArrowLeft", action: () => stepStage(-1) },
    "next-change": { title: "Next change", key: "n", action: () => stepChange("next") },
    "previous-change": { title: "Previous change", key: "p", action: () => stepChange("previous") },
    replay: { title: "Show one change at a time", key: "s", action: toggleReplay },
    mode: { title: "Overlay, side by side or result", key: "d", action: cycleDiffMode },
  };
  const navigationCommands = {
    producer: { title: "Go to a producer", key: "ArrowUp", action: () => selectNeighbor(view, getProducers) },
    consumer: { title: "Go to a consumer", key: "ArrowDown", action: () => selectNeighbor(view, getConsumers) },
    "branch-right": { title: "Take the next branch", key: "Shift ArrowRight", action: () => selectBranch(view, 1) },
    "branch-left": { title: "Take the previous branch", key: "Shift ArrowLeft", action: () => selectBranch(view, -1) },
    enter: {
      title: "Open the layer, kernel or subgraph",
      key: "Enter",
      action: () => activateItem(view.highlights.selected),
    },
    leave: { title: "Close or leave it", key: "Backspace", action: () => leaveScope(view) },
    isolate: { title: "Isolate the node's neighbourhood", key: "i", action: () => toggleIsolation(view) },
    widen: { title: "Widen the neighbourhood", key: "]", action: () => changeHopCount(1) },
    narrow: { title: "Narrow the neighbourhood", key: "[", action: () => changeHopCount(-1) },
  };
  const viewCommands = {
    fit: { title: "Fit the graph", key: "f", action: () => view.zoomToFit() },
    "zoom-selection": { title: "Zoom to the selection", key: "z", action: () => view.zoomToSelection() },
    "zoom-in": { title: "Zoom in", key: "+", action: () => view.zoomBy(ZOOM_FACTOR) },
    "zoom-in-unshifted": { key: "=", action: () => view.zoomBy(ZOOM_FACTOR) },
    "zoom-out": { title: "Zoom out", key: "-", action: () => view.zoomBy(1 / ZOOM_FACTOR) },
    flat: { title: "Flat, or folded into layers", key: "l", action: () => navigate({ flat: route.flat ? "" : 1 }) },
    refold: { title: "Reset the folding of layers", action: () => navigate({ fold: "", flat: "" }) },
    colour: { title: "Next colouring", key: "c", action: cycleColorMode },
    ...buildColorCommands(),
    export: { key: "e", action: () => openPalette({ text: "Export " }) },
    "export-svg": { title: "Export the graph as SVG", action: () => exportSvg(view, getExportName(view)) },
    "export-png": { title: "Export the graph as PNG", action: () => exportPng(view, getExportName(view)) },
    "export-dot": { title: "Export the graph as DOT", action: exportDot },
  };
  const isGraphVisible = () => isStagesPage() && view.scene;
  defineCommands("Stages and changes", stageCommands, isStagesPage);
  defineCommands("Walking the graph", navigationCommands, isGraphVisible);
  defineCommands("View", viewCommands, isGraphVisible);
}
