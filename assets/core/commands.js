// The command registry. One entry serves a command's shortcut, its buttons, the palette and the help dialog.

import { $, createElement, replaceContent, showToast } from "./dom.js";
import { route } from "./route.js";

const KEY_LABELS = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", Escape: "Esc" };
const MOUSE_HELP = [
  ["Pan", "drag, or scroll"],
  ["Zoom", "Ctrl and scroll, or pinch"],
  ["Open or close a layer", "double-click"],
];
const FIELD_SELECTOR = "input, select, textarea";
const commands = new Map();

/** `definitions` maps an id to `{ title, key, action }`. The palette and the help omit commands without a title. */
export function defineCommands(group, definitions, isAvailable = () => true) {
  for (const [id, definition] of Object.entries(definitions)) {
    commands.set(id, { ...definition, id, group, isAvailable });
  }
}

export function getAvailableCommands() {
  return [...commands.values()].filter((command) => command.title && command.isAvailable());
}

export function createKeyLabel(key) {
  if (!key) return null;
  const labels = key.split(" ").map((name) => KEY_LABELS[name] ?? name);
  return createElement("kbd", {}, labels.join(" "));
}

/** Runs the command `id`, and shows its error, if any, as a toast. */
export async function executeCommand(id) {
  try {
    await commands.get(id).action();
  } catch (error) {
    showToast(error.message);
  }
}

function createHelpSection(title, entries) {
  const rows = entries.map(([description, input]) =>
    createElement("div", {}, createElement("span", {}, description), createElement("span", {}, input)),
  );
  return createElement("section", {}, createElement("h3", {}, title), rows);
}

export function showHelp() {
  const shortcuts = [...commands.values()].filter((command) => command.title && command.key);
  const sections = [];
  for (const [group, members] of Map.groupBy(shortcuts, (command) => command.group)) {
    const entries = members.map(({ title, key }) => [title, createKeyLabel(key)]);
    sections.push(createHelpSection(group, entries));
  }
  sections.push(createHelpSection("Mouse", MOUSE_HELP));
  const dialog = $("#help");
  replaceContent(dialog, createElement("h2", {}, "Keys"), createElement("div.blocks", {}, sections));
  dialog.showModal();
}

function getShortcut(event) {
  if (event.ctrlKey || event.metaKey) return `Ctrl ${event.key.toUpperCase()}`;
  return event.shiftKey && event.key.length > 1 ? `Shift ${event.key}` : event.key;
}

function handleClick({ target, detail: clickCount }) {
  const button = target.closest("[data-command]");
  if (button) executeCommand(button.dataset.command);
  if (target instanceof HTMLDialogElement && target.open) target.close();
  // After a mouse click, Enter must act on the graph instead of pressing the button again.
  if (clickCount && route.page === "stages") target.closest("button")?.blur();
}

function handleKeyDown(event) {
  if (!event.key || event.altKey || event.defaultPrevented || $("dialog[open]")) return;
  const { target } = event;
  const key = getShortcut(event);
  if (key === "Escape" && target.matches(FIELD_SELECTOR)) {
    target.blur();
    return;
  }
  const form = target.closest("[data-submit]");
  if (form && key === "Enter" && target.matches("input")) {
    executeCommand(form.dataset.submit);
    return;
  }
  const isHandledNatively = target.closest(key === "Enter" ? `${FIELD_SELECTOR}, button, a, summary` : FIELD_SELECTOR);
  if (isHandledNatively && !key.startsWith("Ctrl")) return;
  const command = commands.values().find((candidate) => candidate.key === key && candidate.isAvailable());
  if (!command) return;
  event.preventDefault();
  executeCommand(command.id);
}

export function installCommandHandlers() {
  document.addEventListener("click", handleClick);
  document.addEventListener("keydown", handleKeyDown);
}
