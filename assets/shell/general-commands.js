// The commands that are available on every page, and those of the buttons that Dash renders.

import { postRequest } from "../core/api.js";
import { defineCommands, showHelp } from "../core/commands.js";
import { $, showToast } from "../core/dom.js";
import { buildHref, encodeQuery, getSourceParams, navigate, route } from "../core/route.js";
import { toggleTheme } from "../core/theme.js";
import { cancelVariant, pinNode, restartVariant, runBoth, tryFlag } from "../pages/experiment.js";
import { runOp } from "../pages/single-op.js";
import { refreshWhatIfPage } from "./dash-routes.js";
import { getDrafts } from "./drafts.js";
import { hasPage, PAGES } from "./header.js";
import { applyImageScale, chooseCannFiles, chooseFiles, openModel, reopenModel } from "./opening.js";
import { openPalette } from "./palette.js";

async function runModel() {
  const shapes = $("[name=shapes]")?.value ?? getDrafts("run").shapes ?? route.shapes ?? "";
  const tolerance = $("[name=tolerance]")?.value ?? route.tolerance ?? "";
  const device = route.page === "accuracy" ? ($("[name=device]")?.value ?? route.device ?? "") : "";
  if (!hasPage("run")) throw new Error("CANN's files cannot be run here. Open the source model for that.");
  if (route.page !== "accuracy") navigate({ page: "run" });
  await applyImageScale();
  await postRequest("run", { ...getSourceParams(), shapes, tolerance, device });
  navigate({ shapes, tolerance, ...(route.page === "accuracy" && { device }) });
}

function runWithDeviceDump(path) {
  $("[name=device]").value = path;
  return runModel();
}

async function compareWithProfile(path) {
  navigate({ against: encodeQuery(await postRequest("open", { model: path })) });
}

async function copyLink() {
  if (!navigator.clipboard) {
    showToast("The clipboard needs HTTPS or localhost. Copy the link from the address bar.");
    return;
  }
  await navigator.clipboard.writeText(new URL(buildHref(), location).href);
  showToast("Copied a link to this view");
}

export function defineGeneralCommands() {
  for (const [page, { title, key }] of Object.entries(PAGES)) {
    defineCommands("Pages", { [`page-${page}`]: { title: `Go to ${title}`, key, action: () => navigate({ page }) } });
  }
  defineCommands("General", {
    palette: { title: "Open the command palette", key: "Ctrl K", action: openPalette },
    "upload-model": { title: "Open a model file", key: "o", action: chooseFiles },
    theme: { title: "Switch between light and dark", key: "t", action: toggleTheme },
    help: { title: "Show the keys", key: "?", action: showHelp },
    "run-op": { action: runOp },
    "upload-ops": { action: () => chooseFiles(".json") },
    "open-model": { action: openModel },
  });
  const modelCommands = {
    search: { title: "Search for a node", key: "/", action: () => openPalette({ includeCommands: false }) },
    run: { title: "Run the model", key: "r", action: runModel },
    cancel: { title: "Cancel the compilation or the run", action: () => postRequest("cancel") },
    reopen: { title: "Open the model again", action: reopenModel },
    "upload-inputs": { title: "Choose inputs for the run", action: () => chooseFiles("") },
    "upload-device": { action: () => chooseCannFiles(runWithDeviceDump) },
    "upload-profile": { action: () => chooseCannFiles(compareWithProfile) },
    advice: { action: () => postRequest("advice") },
    fix: { action: () => postRequest("fix") },
    pin: { action: pinNode },
    "try-flag": { action: tryFlag },
    "run-both": { action: () => runBoth().then(refreshWhatIfPage) },
    "cancel-variant": { action: cancelVariant },
    "restart-variant": { action: () => restartVariant().then(refreshWhatIfPage) },
    "scale-images": { action: applyImageScale },
    link: { title: "Export a link to this view", key: "y", action: copyLink },
    deselect: { title: "Clear the selection", key: "Escape", action: () => navigate({ node: "", change: "" }) },
  };
  defineCommands("General", modelCommands, () => route.model);
}
