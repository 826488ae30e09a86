// Opening a model or its inputs: from the form, from a file chooser, or dropped anywhere on the page.

import { fetchJson } from "../core/api.js";
import { $, createElement, replaceContent, showToast } from "../core/dom.js";
import { encodeQuery, getSourceParams, navigate, navigateToUrl, pickParams, route } from "../core/route.js";
import { discardDrafts, getDrafts } from "./drafts.js";

// Any other option may refer to the nodes, inputs or plan of one model.
const MODEL_INDEPENDENT_KEYS = ["soc_version", "precision_mode"];
const IMAGE_SCALE_KEYS = ["image_mean", "image_std"];
const KEYS_WITHOUT_FIELD = [...IMAGE_SCALE_KEYS, "part", "as_source", "recompile", "ignored"];
const PERSISTENT_VIEW_KEYS = ["tolerance", "device", "against", "try"]; // still valid after a change of options or inputs

/** The current job's source, with the values of the Home form if it is shown. */
function getFormValues() {
  const fields = [...document.querySelectorAll(".form [name]")];
  if (!fields.length) return getSourceParams();
  return { ...pickParams(KEYS_WITHOUT_FIELD), ...Object.fromEntries(fields.map((field) => [field.name, field.value])) };
}

const getEditedFormValues = () => (route.page === "home" ? getDrafts("home") : {});
const getEditedImageScale = () =>
  Object.fromEntries(Object.entries(getDrafts("run")).filter(([name]) => IMAGE_SCALE_KEYS.includes(name)));

/** A different model gets the values that the user has edited, and of the open model's only the model-independent ones. */
function getValuesForModel(model) {
  const values = getFormValues();
  if (!route.model || model.trim() === route.model) return { ...values, model };
  return { ...pickParams(MODEL_INDEPENDENT_KEYS, values), ...getEditedFormValues(), model };
}

/** Shows progress and failure in the form where there is one, and leaves what was typed as it is. */
async function attempt(work) {
  const tell = (text, isBusy) => {
    const line = $(".form-error");
    if (line) {
      replaceContent(line, text);
      line.classList.toggle("busy", isBusy);
    } else if (text) showToast(text);
  };
  try {
    await work((text) => tell(text, true));
  } catch (error) {
    tell(error.message, false);
  }
}

async function open(values, page, say) {
  say("Reading the model…");
  const opened = await fetchJson("open", getSourceParams(values), { method: "POST" });
  const isSameModel = opened.model === route.model;
  const resetKeys = Object.keys(getSourceParams()).filter((key) => route.model && !isSameModel && !(key in opened));
  discardDrafts("home");
  navigateToUrl(`${page}?${encodeQuery({ ...opened, ...(isSameModel && pickParams(PERSISTENT_VIEW_KEYS)) })}`, {
    reopened: true,
  });
  if (resetKeys.length) showToast(`Settings of the previous model were reset: ${resetKeys.join(", ")}.`);
}

/** Without `model`, it opens the path in the Home form. */
export function openModel(model = getFormValues().model) {
  return attempt((say) => open(getValuesForModel(model), "stages", say));
}

/** Reads its files anew, and stays on this view. */
export async function reopenModel() {
  await fetchJson("open", getSourceParams(), { method: "POST" });
  navigate({}, { reopened: true });
}

/** They land in one folder. Each answer says where, and what the file is. */
async function upload(files, say) {
  const stored = [];
  for (const file of files) {
    say(`Uploading ${file.name}…`);
    stored.push(
      await fetchJson("upload", { name: file.name, batch: stored[0]?.batch ?? "" }, { method: "PUT", body: file }),
    );
  }
  return stored;
}

const together = (stored) => (stored.length > 1 ? stored[0].folder : stored[0].path);

function openFiles(files) {
  return attempt(async (say) => {
    const stored = await upload(files, say);
    const named = (pattern) => stored.find(({ path }) => pattern.test(path));
    if (!named(/\.onnx$/i) && stored.some((each) => each.is_cann))
      return open({ ...getEditedFormValues(), model: together(stored) }, "stages", say);
    if (named(/\.json$/i) && files.length === 1)
      return navigate({ page: "op", op: JSON.stringify({ file: stored[0].path }) });
    const model = (named(/\.onnx$/i) ?? stored.find((each) => !each.is_input))?.path;
    // Beside a model, a .bin holds its weights, and a .cfg some of its options.
    const given = stored.filter(({ path, is_input }) => is_input && !(model && /\.(bin|cfg)$/i.test(path)));
    const inputs = given
      .map(({ path }) => path)
      .sort((a, b) => a.localeCompare(b, "en", { numeric: true }))
      .join("\n");
    if (!model)
      return open({ ...getValuesForModel(getFormValues().model ?? ""), ...getEditedImageScale(), inputs }, "run", say);
    return open({ ...getValuesForModel(model), ...(inputs && { inputs }) }, "stages", say);
  });
}

/** Lets the user pick files of CANN's to go with the open model. `use` gets their path on the server. */
export function chooseCannFiles(use) {
  chooseFiles("", (files) => attempt(async (say) => use(together(await upload(files, say)))));
}

/** Switches to the job with the typed image mean and std. It rejects, and changes nothing, if they are invalid. */
export async function applyImageScale() {
  const changes = Object.entries(getEditedImageScale()).filter(([name, value]) => value !== (route[name] ?? ""));
  if (!route.inputs || !changes.length) return;
  const patch = Object.fromEntries(changes);
  await fetchJson("open", getSourceParams({ ...route, ...patch }), { method: "POST" });
  navigate(patch);
}

export function chooseFiles(accept, take = openFiles) {
  const chooser = createElement("input", { type: "file", accept, multiple: true });
  chooser.onchange = () => chooser.files.length && take([...chooser.files]);
  chooser.click();
}

export function installOpenHandlers() {
  const mark = (isOver) => document.body.classList.toggle("dropping", isOver);
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    mark(true);
  });
  document.addEventListener("dragleave", () => mark(false));
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    mark(false);
    openFiles([...event.dataTransfer.files]);
  });
  document.addEventListener("click", (event) => {
    const example = event.target.closest("[data-example]");
    if (example) openModel(example.dataset.example);
  });
}
