// <stagescope-layout>: the form of the Layout page. The server computes all indices and offsets.

import { getByteOffset, LayoutDiagram } from "../charts/layout-diagram.js";
import { fetchJson } from "../core/api.js";
import { createCanvas, createElement, createLegendEntry, replaceContent } from "../core/dom.js";
import { defineElement } from "../core/elements.js";
import { formatBytes, formatCount, formatPercent } from "../core/format.js";
import { getSourceParams, navigate, pickParams, watchParams } from "../core/route.js";

const ROUTE_KEYS = ["node", "output", "dims", "format", "element", "byte"];
const FIELD_LABELS = { dims: "Shape", format: "Format", element: "Element", byte: "Byte" };

/** Returns an input for the route key `name`. A change also applies `resetPatch`. */
function createInput(name, resetPatch) {
  const onchange = ({ target }) => navigate({ ...resetPatch, [name]: target.value.trim() });
  return createElement("input", { name, spellcheck: "false", onchange });
}

function renderTitle(header, layout) {
  const sizeText = `${formatBytes(layout.bytes)}, of which ${formatPercent(layout.padding / layout.bytes)} is padding`;
  replaceContent(
    header,
    createElement("h2", {}, layout.name),
    createElement("small", {}, `${layout.tensor} · ${sizeText}. ${layout.note}`),
    createElement("div.legend", {}, createLegendEntry("blue", "Element"), createLegendEntry("line", "Padding")),
  );
}

function renderInputs(inputs, layout) {
  const options = layout.formats.map((name) => createElement("option", { selected: name === layout.format }, name));
  replaceContent(inputs.format, options);
  inputs.dims.value = layout.dims;
  inputs.element.value = layout.element?.join(",") ?? "";
  inputs.byte.value = getByteOffset(layout, layout.place);
}

function formatLocation(layout) {
  const subject = layout.element ? `Element [${layout.element}]` : "Padding";
  const byteOffset = formatCount(getByteOffset(layout, layout.place));
  const addressText = layout.address ? `, at ${layout.address}` : "";
  return `${subject} is stored at [${layout.stored}], which is byte ${byteOffset}${addressText}.`;
}

defineElement("layout", (element, signal) => {
  const inputs = {
    dims: createInput("dims", { element: "", byte: "" }),
    format: createElement("select", {
      name: "format",
      onchange: ({ target }) => navigate({ format: target.value, byte: "" }),
    }),
    element: createInput("element", { byte: "" }),
    byte: createInput("byte", { element: "" }),
  };
  const fields = Object.entries(FIELD_LABELS).map(([name, label]) =>
    createElement("label.field", {}, createElement("span", {}, label), inputs[name]),
  );
  const header = createElement("header", {}, createElement("div.spinner"));
  const statusLine = createElement("p.answer", { role: "status" });
  const canvas = createCanvas("layout picture");
  replaceContent(element, header, createElement("div.row", {}, fields), statusLine, canvas);
  const diagram = new LayoutDiagram(canvas, signal);
  let latestRequest;

  async function loadLayout() {
    const request = fetchJson("layout", { ...getSourceParams(), ...pickParams(ROUTE_KEYS) });
    latestRequest = request;
    const result = await request.catch((error) => error);
    if (request !== latestRequest) return;
    statusLine.classList.toggle("problem", result instanceof Error);
    if (result instanceof Error) {
      statusLine.textContent = result.message;
      header.querySelector(".spinner")?.remove();
      return;
    }
    renderTitle(header, result);
    renderInputs(inputs, result);
    statusLine.textContent = formatLocation(result);
    diagram.setLayout(result);
  }

  watchParams(ROUTE_KEYS, loadLayout, signal);
  loadLayout();
});
