// The Passes and What if pages: choosing a rule, editing the changes, and waiting for the changed model.

import { fetchJson } from "../core/api.js";
import { $, showToast } from "../core/dom.js";
import { addRouteListener, getSourceParams, navigate, route } from "../core/route.js";
import { discardDraft } from "../shell/drafts.js";

export function mountRules(list, signal) {
  const show = () => {
    for (const row of list.querySelectorAll("[data-rule]"))
      row.ariaCurrent = row.dataset.rule === route.rule ? "true" : null;
    for (const about of document.querySelectorAll("[data-about]"))
      about.classList.toggle("shown", about.dataset.about === route.rule);
    list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  };
  addRouteListener((changed) => changed("rule") && show(), signal);
  if (![...list.querySelectorAll("[data-rule]")].some((row) => row.dataset.rule === route.rule))
    navigate({ rule: list.dataset.first });
  show();
}

function tryChange(name, value, how = "append") {
  const changes = new URLSearchParams(route.try ?? "");
  changes[how](name, value);
  navigate({ try: changes.toString() });
}

const field = (name) => $(`.experiment [name=${name}]`).value.trim();

export function mountExperiment(form) {
  form.addEventListener("change", ({ target: { name, value, tagName, selectedIndex } }) => {
    if (tagName !== "SELECT" || name === "pin") return;
    if (name !== "rule_off") tryChange(name, value, "set");
    else if (selectedIndex) tryChange("optimization_switch", `${value}:off`);
  });
}

export function pinNode() {
  if (!field("pinned")) return showToast("Type the name of a node, or select one and use the inspector.");
  discardDraft("whatif", "pinned");
  tryChange(field("pin").includes("float") ? "pin_dtype" : "pin_format", `${field("pinned")}:${field("pin")}`);
}

export function tryFlag() {
  const [, name, value] = field("flag").match(/^-*([^=\s]+)\s*=\s*(.*)$/s) ?? [];
  if (!name) return showToast("Write the option as name=value.");
  discardDraft("whatif", "flag");
  tryChange(name, value);
}

const getVariantParams = (element) => Object.fromEntries(new URLSearchParams(element.dataset.query));

export async function runBoth() {
  const variant = getVariantParams($("[data-command=run-both]"));
  const started = await Promise.allSettled(
    [getSourceParams(), variant].map((values) => fetchJson("run", values, { method: "POST" })),
  );
  if (started.every((each) => each.reason)) throw started[0].reason;
}

export async function cancelVariant() {
  const variant = getVariantParams($("[data-widget=variant]"));
  await Promise.all([getSourceParams(), variant].map((values) => fetchJson("cancel", values, { method: "POST" })));
}

export const restartVariant = () =>
  fetchJson("open", getVariantParams($("[data-command=restart-variant]")), { method: "POST" });

/** Polling lets the compilation go on. `refresh` is called once the changed model has nothing more to do. */
export async function mountVariant(element, signal, refresh) {
  for (let status; !signal.aborted;) {
    status = await fetchJson("status", { ...getVariantParams(element), seen: status?.seen ?? "" }, { signal }).catch(
      () => null,
    );
    if (!status) return;
    if (status.error || (status.compiled && !status.run.progress)) return void setTimeout(refresh, 100);
  }
}
