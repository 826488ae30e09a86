// The status of the current compilation and its run, updated by long polling.

import { fetchJson } from "./api.js";
import { getSourceParams } from "./route.js";
import { sleep } from "./util.js";

const RETRY_DELAY_MS = 2000;
const EMPTY_STATUS = { stages: [], settings: [], others: [], run: {} };
const listeners = new Set();
let pollingController;
let requestController;

/** The latest status. It is null while no model is open, and before the first response. */
export let job = null;

/** Calls `listener` after each change of `job`, until `signal` aborts. */
export function addJobListener(listener, signal) {
  listeners.add(listener);
  signal?.addEventListener("abort", () => listeners.delete(listener));
}

function setJob(status) {
  job = status;
  for (const listener of listeners) listener();
}

// All tabs of a browser share six connections per server, so a hidden tab with an idle job must not hold one.
const isPollingPaused = () => document.hidden && (job?.compiled || job?.error) && !job.run.progress;

document.addEventListener("visibilitychange", () => {
  if (isPollingPaused()) requestController?.abort();
});

async function updateStatus(params, pollingSignal) {
  requestController = new AbortController();
  const signal = AbortSignal.any([pollingSignal, requestController.signal]);
  let status;
  try {
    status = await fetchJson("status", { ...params, seen: job?.seen ?? "" }, { signal });
  } catch (error) {
    status = { ...EMPTY_STATUS, ...job, seen: "", error: error.message };
  }
  if (!signal.aborted && JSON.stringify(status) !== JSON.stringify(job)) setJob(status);
}

async function pollStatus(params, signal) {
  while (!signal.aborted) {
    if (!job.seen) await sleep(RETRY_DELAY_MS);
    while (isPollingPaused()) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    if (!signal.aborted) await updateStatus(params, signal);
  }
}

/**
 * Watches the job of the current route, and resolves after its first status. Polling resumes the compilation on the
 * server, so it starts only when the promise `ready` resolves.
 */
export async function watchJob(ready) {
  pollingController?.abort();
  pollingController = new AbortController();
  const { signal } = pollingController;
  const params = getSourceParams();
  setJob(null);
  if (!params.model) return;
  await updateStatus(params, signal);
  ready.then(() => pollStatus(params, signal));
}
