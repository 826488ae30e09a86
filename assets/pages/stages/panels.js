// The controls around the graph canvas: the stage list, the toolbar, the legend and the breadcrumbs.

import { $, createElement, createLegendEntry, replaceContent } from "../../core/dom.js";
import { formatCount } from "../../core/format.js";
import { job } from "../../core/job.js";
import { navigate, route } from "../../core/route.js";
import { STATUS_SYMBOLS } from "../../graph/paint.js";

export const COLOR_MODES = {
  "": "by stage",
  class: "op class",
  engine: "engine",
  format: "format",
  dtype: "dtype",
  stream: "stream",
  time: "time",
  memory: "memory",
  error: "error",
};
const DEFAULT_HOP_COUNT = 2;
const optionKeysBySelect = new Map();
let renderedStageNames;
let scrolledStageIndex;

export function getStageIndex() {
  if (!job) return 0;
  return Math.max(job.folded?.[route.stage] ?? job.stages.findIndex((stage) => stage.name === route.stage), 0);
}

export const getHopCount = () => Number(route.hops) || DEFAULT_HOP_COUNT;

function createStageRow({ name, title }) {
  const cells = [createElement("span", { title }, title), createElement("b"), createElement("small")];
  const button = createElement("button", { onclick: () => navigate({ stage: name }) }, cells);
  return createElement("li", { "data-stage": name }, button);
}

function updateStageButton(button, stage, hasFailed) {
  const [, changeCountLabel, nodeCountLabel] = button.children;
  changeCountLabel.textContent = stage.changes ? formatCount(stage.changes) : "";
  if (stage.nodes == null) {
    button.className = hasFailed ? "failed" : "pending";
    button.title = "";
    nodeCountLabel.textContent = hasFailed ? "failed" : "";
  } else {
    button.className = "done";
    button.title = `${formatCount(stage.changes)} changes, leaving ${formatCount(stage.nodes)} nodes`;
    nodeCountLabel.textContent = formatCount(stage.nodes);
  }
}

export function renderStageList() {
  const list = $("#stage-list");
  const stages = job?.stages ?? [];
  const failedStage = job?.error && stages.find((stage) => stage.nodes == null);
  const currentIndex = getStageIndex();
  // The buttons are reused, so that a status update between pointerdown and pointerup does not lose the click.
  const stageNames = stages.map(({ name }) => name).join();
  if (stageNames !== renderedStageNames) replaceContent(list, stages.map(createStageRow));
  renderedStageNames = stageNames;
  for (const [index, stage] of stages.entries()) {
    const button = list.children[index].firstChild;
    updateStageButton(button, stage, stage === failedStage);
    button.ariaCurrent = index === currentIndex ? "step" : null;
  }
  if (stages.length && currentIndex !== scrolledStageIndex) {
    scrolledStageIndex = currentIndex;
    list.children[currentIndex].scrollIntoView({ block: "nearest" });
  }
}

/** `options` are `[value, label]` pairs. An unknown `selectedValue` selects the empty value. */
function renderSelect(select, options, selectedValue) {
  const key = JSON.stringify(options);
  if (optionKeysBySelect.get(select) !== key) {
    optionKeysBySelect.set(select, key);
    select.replaceChildren(...options.map(([value, label]) => createElement("option", { value }, label)));
  }
  select.value = options.some(([value]) => value === selectedValue) ? selectedValue : "";
}

/** Returns the options of the diff base: earlier stages as `base:<name>`, and other models as `vs:<query>`. */
function getBaseOptions() {
  const stageIndex = getStageIndex();
  const options = new Map([["", stageIndex ? "previous" : "nothing"]]);
  for (const { name, title } of job?.stages.slice(0, stageIndex) ?? []) options.set(`base:${name}`, title);
  if (route.vs) options.set(`vs:${route.vs}`, "another model");
  for (const { query, label } of job?.others ?? []) options.set(`vs:${query}`, label);
  return [...options];
}

export function renderToolbar() {
  renderSelect($("#base"), getBaseOptions(), route.vs ? `vs:${route.vs}` : `base:${route.base}`);
  renderSelect($("#colour"), Object.entries(COLOR_MODES), route.colour);
  for (const button of $("#modes").children) button.ariaPressed = button.value === (route.mode ?? "");
  $("#flat").ariaPressed = Boolean(route.flat);
}

function renderLegend(scene) {
  const statusEntries = [];
  for (const [status, symbol] of Object.entries(STATUS_SYMBOLS)) {
    if (!scene.counts[status]) continue;
    const countLabel = createElement("small", {}, formatCount(scene.counts[status]));
    statusEntries.push(createElement(`span.${status}`, {}, createElement("i", {}, symbol), status, countLabel));
  }
  const colorEntries = scene.legend.map(([color, text, ...nodeCounts]) =>
    createLegendEntry(color, text, nodeCounts.map(formatCount).join(" | ")),
  );
  const title = createElement("h3", {}, COLOR_MODES[scene.colouring]);
  replaceContent(
    $("#legend"),
    statusEntries.length > 0 && createElement("div.statuses", {}, statusEntries),
    createElement("div", {}, title, scene.note && createElement("p", {}, scene.note), colorEntries),
  );
}

function createBreadcrumb({ label, inside }) {
  return createElement("button.link", { onclick: () => navigate({ around: "", inside }) }, label);
}

function renderBreadcrumbs({ trail, around }) {
  const children = trail.map(createBreadcrumb);
  if (trail.length || around) children.unshift(createBreadcrumb({ label: "Whole graph", inside: "" }));
  if (around) {
    const hopCount = getHopCount();
    const narrowButton = createElement("button", { "data-command": "narrow" }, "Fewer");
    const widenButton = createElement("button", { "data-command": "widen" }, "More");
    children.push(
      createElement("span", {}, `Within ${hopCount} ${hopCount > 1 ? "steps" : "step"} of ${around}`),
      createElement("div.segments", {}, narrowButton, widenButton),
    );
  }
  replaceContent($("#trail"), children);
}

export function renderOverlays(scene) {
  const sideTitles = scene.sides ? scene.titles : [];
  $("#sides").replaceChildren(...sideTitles.map((title) => createElement("div", {}, createElement("span", {}, title))));
  renderLegend(scene);
  renderBreadcrumbs(scene);
  renderProblem();
}

export function renderProblem() {
  const banner = $("#problem");
  banner.hidden = !job?.error && !job?.unsupported;
  if (job?.error)
    replaceContent(banner, createElement("strong", {}, job.seen ? "The compilation stopped. " : ""), job.error);
  else if (job?.unsupported) replaceContent(banner, job.unsupported);
}

$("#base").onchange = ({ target }) => {
  const [key, ...valueParts] = target.value.split(":");
  const patch = { base: "", vs: "" };
  if (key) patch[key] = valueParts.join(":");
  navigate(patch);
  target.blur();
};
$("#colour").onchange = ({ target }) => {
  navigate({ colour: target.value });
  target.blur();
};
