// The entry point: connects the route and the job to the header, the Stages page and Dash.

import "./charts/chart.js";
import "./charts/table.js";
import "./charts/tensor.js";
import "./pages/debugger.js";
import "./pages/layout.js";
import "./shell/progress.js";

import { installCommandHandlers } from "./core/commands.js";
import { addJobListener, job, watchJob } from "./core/job.js";
import { addRouteListener, buildHref, navigateToUrl, route, startRouting } from "./core/route.js";
import { mountExperiment, mountRules, mountVariant } from "./pages/experiment.js";
import { mountOpForm } from "./pages/single-op.js";
import { clearScenes, showStage } from "./pages/stages/page.js";
import { mountWidgets, startDash } from "./shell/dash.js";
import { refreshWhatIfPage, renderDash } from "./shell/dash-routes.js";
import { discardAllDrafts, discardDraft } from "./shell/drafts.js";
import { defineGeneralCommands } from "./shell/general-commands.js";
import { hasPage, renderHeader } from "./shell/header.js";
import { installOpenHandlers } from "./shell/opening.js";
import { mountOption, recompile } from "./shell/options.js";

const INSPECTOR_DEBOUNCE_MS = 120; // while an arrow key repeats, only the graph is updated

function handleRouteChange(hasChanged, options) {
  const firstPaint = Promise.withResolvers();
  let firstStatus = null;
  if (hasChanged("source") || options.reopened) {
    firstStatus = watchJob(firstPaint.promise);
    clearScenes();
  }
  if (hasChanged("model")) discardAllDrafts();
  if (hasChanged("source")) discardDraft("run", "shapes"); // the valid shapes depend on the options
  renderHeader();
  const stageShown = route.page === "stages" ? showStage(options, firstStatus) : Promise.resolve();
  stageShown.finally(() => {
    firstPaint.resolve();
    startDash();
  });
  renderDash(hasChanged("stage") ? INSPECTOR_DEBOUNCE_MS : 0);
}

function handleJobChange() {
  if (route.page === "stages" && !hasPage("stages")) {
    // A source without stages, such as a profile, redirects to its first page.
    navigateToUrl(buildHref({ page: job.pages[0] }), { replace: true });
    return;
  }
  renderHeader();
  renderDash();
}

function mountSelect(select) {
  const index = [...select.options].findIndex((option) => option.text === select.dataset.value);
  select.selectedIndex = Math.max(index, 0);
}

addRouteListener(handleRouteChange);
addJobListener(handleJobChange);
defineGeneralCommands();
mountWidgets({
  select: mountSelect,
  "op-form": mountOpForm,
  option: mountOption,
  recompile: (button) => button.addEventListener("click", () => recompile(JSON.parse(button.dataset.options))),
  rules: mountRules,
  experiment: mountExperiment,
  variant: (element, signal) => mountVariant(element, signal, refreshWhatIfPage),
});
installCommandHandlers();
installOpenHandlers();
startRouting();
