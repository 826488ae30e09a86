// The notice that covers a page while it is empty, loading, cancelled or failed.

import { $, createElement, replaceContent } from "../core/dom.js";
import { job } from "../core/job.js";
import { route } from "../core/route.js";
import { hasPage } from "./header.js";

let renderedKey;

function createHomeButton(label) {
  return createElement("button.button.primary", { "data-go": '{"page": "home"}' }, label);
}

function createActions(kind) {
  if (kind === "empty") return createHomeButton("Open a model");
  if (kind === "stopped") return createElement("button.button.primary", { "data-command": "reopen" }, "Start again");
  if (kind === "error") {
    const retryButton = createElement("button.button", { "data-command": "reopen" }, "Try again");
    return createElement("div.actions", {}, createHomeButton("Change the model or its options"), retryButton);
  }
  return job && !job.compiled ? createElement("button.button", { "data-command": "cancel" }, "Cancel") : null;
}

/** `kind` is "busy", "empty", "error" or "stopped". */
export function showNotice(kind, title, text) {
  const container = $("#notice");
  container.hidden = false;
  const key = [kind, title, text].join();
  if (key === renderedKey) return;
  renderedKey = key;
  const notice = createElement(
    `div.notice.${kind}`,
    {},
    kind === "busy" && createElement("div.spinner"),
    createElement("h2", {}, title),
    createElement("p", { role: kind === "error" ? "alert" : null }, text),
    createActions(kind),
  );
  replaceContent(container, notice);
}

export function hideNotice() {
  $("#notice").hidden = true;
  renderedKey = null;
}

/** Shows the reason why the current job has no data for the current page. */
export function showJobNotice() {
  if (!route.model) {
    showNotice("empty", "No model is open", "Open an ONNX file or a bundled example.");
  } else if (!hasPage(route.page)) {
    const text = `It holds CANN's ${job.settings[0]}. The pages that are not greyed out show it.`;
    showNotice("empty", `${job.name} has nothing for this page`, text);
  } else if (job?.is_cancelled) {
    showNotice("stopped", `${job.name} was cancelled`, "The completed stages can still be viewed.");
  } else if (job?.error) {
    showNotice("error", `${job.name ?? "The model"} cannot be ${job.stages.length ? "compiled" : "opened"}`, job.error);
  } else {
    const pendingStage = job?.stages.find((stage) => stage.nodes == null);
    const activity = job?.activity ?? "Compiling";
    showNotice("busy", `${activity} ${job?.name ?? "the model"}`, pendingStage?.title ?? "");
  }
}
