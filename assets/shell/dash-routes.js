// Derives the data of the two Dash stores, `page-route` and `inspector-route`, from the route and the job.

import { job } from "../core/job.js";
import { getSourceParams, pickParams, route } from "../core/route.js";
import { COMPARISON_KEYS } from "../core/selection.js";
import { setStoreData } from "./dash.js";
import { hasPage, PAGES } from "./header.js";
import { hideNotice, showJobNotice } from "./notice.js";

const INSPECTOR_KEYS = [...COMPARISON_KEYS, "node", "try", "against"];
let inspectorTimer;
let whatIfRevision = 0;

/** Returns the parts of the job's status whose change must render the current page again. */
function getRenderKey() {
  const { shows: needsJob, follows_run: followsRun } = PAGES[route.page];
  if (!needsJob) return null;
  const runState = job && followsRun ? [job.run.done, job.tasks] : job?.run.done;
  return [job?.token, job?.compiled, runState, route.page === "whatif" && whatIfRevision];
}

function updateNotice() {
  const { page } = route;
  if (!PAGES[page].shows) hideNotice();
  else if (!hasPage(page)) showJobNotice();
  else if (page === "stages")
    return; // the Stages page controls the notice itself
  else if (job?.compiled && !job.error) hideNotice();
  else showJobNotice();
}

function updatePageStore() {
  const { page } = route;
  const { shows: needsJob, reads: pageKeys } = PAGES[page];
  if (page === "stages") {
    setStoreData("page-route", null);
    return;
  }
  // Keep the previous page until a new job's first status. A page rendered now would render twice and lose typed text.
  if (needsJob && route.model && !job) return;
  if (needsJob && !job?.compiled) {
    setStoreData("page-route", null);
    return;
  }
  const sourceParams = page === "op" ? {} : getSourceParams();
  setStoreData("page-route", { page, query: { ...sourceParams, ...pickParams(pageKeys) }, state: getRenderKey() });
}

function getInspectorData() {
  const { page } = route;
  if (!job || (page !== "stages" && !job.compiled)) return null;
  const query = { ...getSourceParams(), ...pickParams(INSPECTOR_KEYS) };
  return { page, query, state: [getRenderKey(), job.run.done] };
}

export function renderDash(inspectorDelayMs = 0) {
  updateNotice();
  updatePageStore();
  const inspectorData = getInspectorData();
  clearTimeout(inspectorTimer);
  inspectorTimer = setTimeout(() => setStoreData("inspector-route", inspectorData), inspectorDelayMs);
}

/** Renders the What if page again. It needs this because `job` does not cover its second job. */
export function refreshWhatIfPage() {
  whatIfRevision += 1;
  renderDash();
}
