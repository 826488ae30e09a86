// Changing the open model's options from a page. The page stays as it is unless the model compiles with them.

import { fetchJson } from "../core/api.js";
import { createElement, showToast } from "../core/dom.js";
import { encodeQuery, getSourceParams, navigate } from "../core/route.js";

export async function recompile(options) {
  const before = encodeQuery(getSourceParams());
  const changed = getSourceParams({ ...getSourceParams(), ...options });
  const post = (path) => fetchJson(path, changed, { method: "POST" });
  const cancel = createElement("button.button", { onclick: () => post("cancel") }, "Cancel");
  const waiting = createElement(
    "div.compiling",
    { role: "status" },
    createElement("div.spinner"),
    "Compiling with the change",
    cancel,
  );
  document.body.append(waiting);
  try {
    await post("compile");
    if (before === encodeQuery(getSourceParams())) navigate(options);
  } catch (error) {
    showToast(error.message);
  } finally {
    waiting.remove();
  }
}

export function mountOption(element) {
  const apply = ({ target }) => {
    const [choices, value] = [JSON.parse(element.dataset.choices), target.value.trim()];
    const options = Object.entries(Object.hasOwn(choices, value) ? choices[value] : choices[""]);
    recompile(Object.fromEntries(options.map(([name, text]) => [name, text.replace(/\{\}$/, () => value)])));
  };
  element.addEventListener("change", (event) => event.target.matches("select") && apply(event));
  element.addEventListener(
    "keydown",
    (event) => event.key === "Enter" && event.target.matches("input") && apply(event),
  );
}
