// The form of the Single op page. Its values go into the URL as one JSON object.

import { $ } from "../core/dom.js";
import { navigate, route } from "../core/route.js";

const values = () => Object.fromEntries([...$(".op-form").querySelectorAll("[name]")].map((f) => [f.name, f.value]));

/** Each call gets a number, so that the same call twice shows what the stream has cached. */
export function runOp() {
  const { file, call = 0 } = JSON.parse(route.op ?? "{}");
  navigate({ op: JSON.stringify({ ...values(), file, call: call + 1 }) });
}

export function mountOpForm(form) {
  form.addEventListener("change", ({ target }) => {
    const { type, soc_version, precision_mode, stream } = values();
    if (target.name === "type") navigate({ op: JSON.stringify({ type, soc_version, precision_mode, stream }) });
    else if (target.matches("select")) runOp();
  });
}
