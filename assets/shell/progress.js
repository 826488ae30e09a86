// <stagescope-progress>: the progress bar of the current run.

import { createElement, replaceContent } from "../core/dom.js";
import { defineElement } from "../core/elements.js";
import { addJobListener, job } from "../core/job.js";

defineElement("progress", (element, signal) => {
  const bar = createElement("progress");
  const label = createElement("p");
  function renderProgress() {
    if (!job?.run.progress) return;
    const [text, fraction] = job.run.progress;
    label.textContent = text;
    bar.value = fraction;
  }
  replaceContent(element, bar, label);
  addJobListener(renderProgress, signal);
  renderProgress();
});
