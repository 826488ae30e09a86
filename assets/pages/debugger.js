// <stagescope-debugger>: the current task, its operands and device memory. Also the commands of Dumps and Executor.

import { fetchJson, postRequest } from "../core/api.js";
import { defineCommands } from "../core/commands.js";
import { $, createElement, createRouteButton, replaceContent, showToast } from "../core/dom.js";
import { defineElement } from "../core/elements.js";
import { formatCount } from "../core/format.js";
import { getSourceParams, navigate, pickParams, route, watchParams } from "../core/route.js";
import { discardDrafts } from "../shell/drafts.js";
import { chooseFiles } from "../shell/opening.js";

let activeView;
let actionQueue = Promise.resolve();

function postBody(endpoint, body, headers = { "Content-Type": "application/json" }) {
  return postRequest(endpoint, { ...getSourceParams(), ...pickParams(["shapes", "tolerance"]) }, { body, headers });
}

const getFieldValue = (name) => $(`[name=${name}]`).value;

function serializeForm(selector) {
  const fields = [...document.querySelectorAll(`${selector} [name]`)];
  return JSON.stringify(Object.fromEntries(fields.map((field) => [field.name, field.value])));
}

/** Actions run in sequence, except "restart", which interrupts the current one. An empty `action` reads the state. */
function sendAction(action) {
  const body = JSON.stringify({
    action,
    nodes: getFieldValue("break-nodes"),
    address: getFieldValue("break-address"),
    overflow: getFieldValue("break-overflow") === "yes",
  });
  async function sendRequest() {
    $(".debugger")?.setAttribute("aria-busy", true);
    const state = await postBody("debug", body).finally(() => $(".debugger")?.removeAttribute("aria-busy"));
    activeView.setState(state, { hasMoved: Boolean(action) });
  }
  const request = action === "restart" ? sendRequest() : actionQueue.then(sendRequest);
  actionQueue = request.catch(() => {});
  return request;
}

async function dumpWithForm() {
  await postBody("dump", serializeForm(".dump-form"));
  navigate({ tensor: "" });
}

async function dumpWithAclFile(file) {
  await postBody("dump", file, { "X-File": "1" });
  discardDrafts("dumps");
  navigate({ tensor: "" });
}

function createOperandRow({ label, tensor, address }, index) {
  const tensorKey = `stop:${index}`;
  return createElement(
    "tr",
    {
      "aria-selected": String(route.tensor === tensorKey),
      "data-go": JSON.stringify({ tensor: tensorKey, address: "" }),
    },
    createElement("td", {}, createElement("button.link", {}, label)),
    [tensor, address].map((text) => createElement("td", { title: text }, text)),
  );
}

function createMemoryRow(texts) {
  const cells = texts.map((text) => createElement("td", {}, text));
  return createElement("tr", {}, cells);
}

/** Returns the route patch that selects the current task and its first output, or else its last operand. */
function getSelectionPatch({ task, values: operands }) {
  if (!task) return { tensor: "" };
  const outputIndex = operands.findIndex((operand) => operand.label === "output 0");
  return { node: task.node, tensor: `stop:${outputIndex < 0 ? operands.length - 1 : outputIndex}` };
}

class DebuggerView {
  #state = {};
  #taskCard = createElement("div.card.stand", {}, createElement("div.spinner"));
  #memoryRows = createElement("tbody");
  #ownerLabel = createElement("small");
  #addressInput = createElement("input", {
    name: "address",
    spellcheck: "false",
    placeholder: "feature:0x0",
    "aria-label": "Address",
    onchange: ({ target }) => navigate({ address: target.value.trim() }),
  });

  constructor(element, signal) {
    const header = createElement("header", {}, createElement("h3", {}, "Device memory"), this.#addressInput);
    const table = createElement("table", {}, this.#memoryRows);
    replaceContent(element, this.#taskCard, createElement("div.card.bytes", {}, header, this.#ownerLabel, table));
    watchParams(["tensor", "address"], () => this.#render(), signal);
  }

  setState(state, { hasMoved }) {
    this.#state = state;
    if (hasMoved || !route.tensor) navigate({ ...getSelectionPatch(state), slice: "" });
    dispatchEvent(new Event("stopped")); // reloads the tensor viewer
    this.#render();
  }

  showError(error) {
    replaceContent(this.#taskCard, createElement("p.problem", {}, error.message));
  }

  #render() {
    if (this.#state.task) {
      this.#renderTask();
    } else if (this.#state.has_ended) {
      this.#renderMessage(
        `The run has ended, after ${formatCount(this.#state.count)} tasks`,
        "Go back, or restart it.",
      );
    } else {
      this.#renderMessage("Before the first task", "Continue runs to a breakpoint. Step runs one task.");
    }
    this.#renderMemory();
  }

  #renderMessage(title, text) {
    replaceContent(this.#taskCard, createElement("h2", {}, title), createElement("p", {}, text));
  }

  #renderTask() {
    const { task, count, values: operands, running, sources, reason, has_failed: hasFailed } = this.#state;
    const concurrentTasks = running.map(({ stream, name, node }) =>
      createElement("span", {}, ` Stream ${stream} is running `, createRouteButton(name, { node }), "."),
    );
    const subtitle = createElement("small", {}, `${task.name}, on stream ${task.stream}`);
    const sourceText = sources.length ? ` In the source model it is ${sources.join(", ")}.` : "";
    replaceContent(
      this.#taskCard,
      createElement("h2", {}, `Task ${formatCount(count)}: ${task.type}`, subtitle),
      createElement(hasFailed ? "p.problem" : "p", { role: "status" }, reason, sourceText, concurrentTasks),
      createElement("table", {}, createElement("tbody", {}, operands.map(createOperandRow))),
    );
  }

  async #renderMemory() {
    const operandIndex = route.tensor?.split(":")[1];
    const address = route.address ?? this.#state.values?.[operandIndex]?.address ?? "";
    this.#addressInput.value = address;
    let memory = { owner: "Type an address, or take a step." };
    if (address) memory = await fetchJson("bytes", { ...getSourceParams(), address }).catch((error) => error);
    if (address !== this.#addressInput.value) return;
    replaceContent(this.#ownerLabel, memory.owner ?? memory.message);
    this.#ownerLabel.classList.toggle("problem", memory instanceof Error);
    replaceContent(this.#memoryRows, memory.rows?.map(createMemoryRow));
  }
}

defineCommands(
  "Debugger",
  {
    "debug-continue": { title: "Continue to a breakpoint", key: "c", action: () => sendAction("continue") },
    "debug-step": { title: "Run one task", key: "n", action: () => sendAction("step") },
    "debug-back": { title: "Go back one task", key: "p", action: () => sendAction("back") },
    "debug-restart": { title: "Restart the run", action: () => sendAction("restart") },
  },
  () => route.page === "debug" && $(".debugger"),
);

defineCommands("Dumps", {
  dump: { action: dumpWithForm },
  execute: { action: () => postBody("execute", serializeForm(".workload-form")) },
  "upload-acl": {
    action: () => chooseFiles(".json", ([file]) => dumpWithAclFile(file).catch((error) => showToast(error.message))),
  },
});

defineElement("debugger", (element, signal) => {
  const view = new DebuggerView(element, signal);
  activeView = view;
  sendAction("").catch((error) => view.showError(error));
});
