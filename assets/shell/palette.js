// The command palette, which runs commands and searches for nodes.

import { fetchJson } from "../core/api.js";
import { createKeyLabel, executeCommand, getAvailableCommands } from "../core/commands.js";
import { $, createElement, replaceContent } from "../core/dom.js";
import { formatCount } from "../core/format.js";
import { navigate, route } from "../core/route.js";
import { getStageParams } from "../core/selection.js";

const HINT = "Search by name, op, attribute, format or dtype, as in: op:conv format:nc1hwc0 attr:strides=[2,2]";
const dialog = $("#palette");
const input = $("#palette input");
const list = $("#palette ul");
const footer = $("#palette footer");
let entries = [];
let activeIndex = 0;
let showsCommands = true;
let pendingUpdate = Promise.resolve();
let searchQueue = Promise.resolve();

export function openPalette({ includeCommands = true, text = "" } = {}) {
  showsCommands = includeCommands;
  input.value = text;
  input.placeholder = includeCommands ? "Type a command, or search for a node" : "Search for a node";
  dialog.showModal();
  pendingUpdate = updateEntries();
}

function findCommandEntries(text) {
  const terms = text.toLowerCase().split(/\s+/);
  return getAvailableCommands()
    .filter(({ title }) => terms.every((term) => title.toLowerCase().includes(term)))
    .map(({ id, title, key }) => ({
      cells: [createElement("span", {}, title), createKeyLabel(key)],
      action: () => executeCommand(id),
    }));
}

/** Runs one search at a time. Resolves with null if the input has changed before this search starts. */
function searchNodes(text) {
  searchQueue = searchQueue.then(() => {
    if (text !== input.value) return null;
    return fetchJson("search", { ...getStageParams(), q: text }).catch((error) => ({ error }));
  });
  return searchQueue;
}

function createNodeEntry({ node, name, type, detail, removed }) {
  return {
    cells: [
      createElement("b", {}, type),
      createElement("span", {}, name),
      createElement("small", {}, removed ? "removed here" : detail),
    ],
    action: () => navigate({ node, reveal: true, page: ["home", "op"].includes(route.page) ? "stages" : route.page }),
  };
}

function formatSearchSummary({ total, results }) {
  if (!total) return `No node matches. ${HINT}`;
  const summary = `${formatCount(total)} matching ${total === 1 ? "node" : "nodes"}`;
  return total > results.length ? `The first ${results.length} of ${summary}` : summary;
}

async function updateEntries() {
  const text = input.value;
  const commandEntries = showsCommands ? findCommandEntries(text) : [];
  renderEntries(commandEntries, HINT);
  if (!text.trim() || !route.model) return;
  const response = await searchNodes(text);
  if (!response || text !== input.value) return;
  if (response.error) renderEntries(commandEntries, response.error.message);
  else renderEntries([...commandEntries, ...response.results.map(createNodeEntry)], formatSearchSummary(response));
}

function renderEntries(newEntries, footerText) {
  entries = newEntries;
  const items = entries.map((entry, index) =>
    createElement("li", { role: "option", onclick: () => runEntry(index) }, entry.cells),
  );
  replaceContent(list, items);
  footer.textContent = footerText;
  setActiveIndex(0);
}

function setActiveIndex(newIndex) {
  activeIndex = entries.length ? (newIndex + entries.length) % entries.length : 0;
  for (const [index, item] of [...list.children].entries()) item.setAttribute("aria-selected", index === activeIndex);
  list.children[activeIndex]?.scrollIntoView({ block: "nearest" });
}

function runEntry(index) {
  dialog.close();
  entries[index]?.action();
}

input.oninput = () => {
  pendingUpdate = updateEntries();
};
input.onkeydown = async (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    setActiveIndex(activeIndex + step);
  } else if (event.key === "Enter") {
    event.preventDefault();
    if (!entries.length) await pendingUpdate;
    runEntry(activeIndex);
  }
};
dialog.onclose = () => {
  if (!dialog.open) input.blur();
};
