// The list of a stage's changes, grouped by rule, and the stepper bar for the current change.

import { fetchJson } from "../../core/api.js";
import { $, createElement, replaceContent } from "../../core/dom.js";
import { formatCount } from "../../core/format.js";
import { encodeQuery, getSourceParams, navigate, pickParams, route } from "../../core/route.js";

let cachedRequest = {};
let renderedChanges = null;
let stepQueue = Promise.resolve();

/** Resolves with the changes for the current route, or with null if the request fails. */
function fetchChanges() {
  const params = { ...getSourceParams(), ...pickParams(["stage", "base", "vs", "change", "replay"]) };
  const key = encodeQuery(params);
  if (cachedRequest.key !== key) {
    const promise = fetchJson("changes", params).catch(() => {
      cachedRequest = {};
      return null;
    });
    cachedRequest = { key, promise };
  }
  return cachedRequest.promise;
}

function selectChange(entry) {
  if (entry) navigate({ change: entry.change, node: entry.node, reveal: true });
}

/** `direction` is "next" or "previous". Calls are queued, so that each starts from the result of the previous one. */
export function stepChange(direction) {
  stepQueue = stepQueue.then(fetchChanges).then((changes) => selectChange(changes?.[direction]));
  return stepQueue;
}

export async function toggleReplay() {
  navigate({ replay: route.replay ? "" : 1 });
  if (route.replay && !route.change) await stepChange("next");
}

/** Loads and renders the changes, and highlights the nodes of the current change in `view`. */
export async function showChanges(view) {
  const request = fetchChanges();
  const changes = await request;
  if (request !== cachedRequest.promise || changes === renderedChanges) return;
  view.setRelatedKeys(changes?.current?.nodes);
  renderChanges(changes);
}

export function clearChanges() {
  renderChanges(null);
}

function createArrowButton(command, symbol, title) {
  return createElement("button", { "data-command": command, title, "aria-label": title }, symbol);
}

function getEmptyMessage(changes) {
  if (route.vs)
    return changes.not_compared ? "The two graphs have the same structure." : "The two graphs are the same.";
  if (route.stage && route.stage !== "import") return "This stage changed nothing.";
  return "Press → to step through the compilation.";
}

function renderChanges(changes) {
  renderedChanges = changes;
  renderStepper(changes);
  const header = createElement("header", {}, createElement("h3", {}, "Changes"));
  const body = createElement("div.rules");
  if (changes?.total) {
    const previousButton = createArrowButton("previous-change", "↑", "Previous change (p)");
    const nextButton = createArrowButton("next-change", "↓", "Next change (n)");
    header.append(createElement("div.segments", {}, previousButton, nextButton));
    body.append(...changes.rules.map((rule) => createRuleGroup(rule, changes.current)));
  } else if (changes) {
    body.append(createElement("p", {}, getEmptyMessage(changes)));
  }
  if (changes?.not_compared) body.append(createElement("p", {}, changes.not_compared));
  const scrollTop = $("#changes .rules")?.scrollTop ?? 0;
  replaceContent($("#changes"), header, body);
  body.scrollTop = scrollTop;
  body.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
}

function createChangeButton(entry, isCurrent) {
  const attributes = {
    onclick: () => selectChange(entry),
    title: entry.reason,
    "aria-current": isCurrent ? "true" : null,
  };
  return createElement("button.entry", attributes, createElement("bdi", {}, entry.name));
}

function createRuleGroup({ rule, refusal, count, first, entries }, currentChange) {
  const isExpanded = entries.length > 0;
  const onclick = () => (isExpanded ? navigate({ change: "" }) : selectChange(first));
  const ruleButton = createElement(
    "button.rule",
    { onclick, title: rule, "aria-expanded": String(isExpanded) },
    createElement("span", {}, rule),
    refusal && createElement("em", {}, "declined"),
    createElement("small", {}, formatCount(count)),
  );
  const rows = entries.map((entry) => createChangeButton(entry, entry.change === currentChange.change));
  if (isExpanded && entries.length < count) {
    rows.push(createElement("p", {}, `${entries.length} of ${formatCount(count)}; the list follows your steps.`));
  }
  return createElement("div", {}, ruleButton, rows);
}

function renderStepper(changes) {
  const stepper = $("#stepper");
  stepper.hidden = !changes?.current;
  if (stepper.hidden) return;
  const { kind, rule, reason } = changes.current;
  const ruleLabel = kind === "refusal" ? `${rule} declined` : rule;
  const caption = `${formatCount(changes.place)} of ${formatCount(changes.total)} · ${ruleLabel}`;
  const replayAttributes = { "data-command": "replay", "aria-pressed": String(Boolean(route.replay)) };
  const previousButton = createElement("button", { "data-command": "previous-change" }, "Previous");
  const nextButton = createElement("button", { "data-command": "next-change" }, "Next");
  replaceContent(
    stepper,
    createElement("div", {}, createElement("small", {}, caption), createElement("p", {}, reason)),
    !route.vs && createElement("div.segments", {}, createElement("button", replayAttributes, "One at a time")),
    createElement("div.segments", {}, previousButton, nextButton),
  );
}
