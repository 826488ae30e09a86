// The header bar: page links, the model's name, the part selector and the Run button.

import { $, createElement, replaceContent } from "../core/dom.js";
import { job } from "../core/job.js";
import { buildHref, navigate, route } from "../core/route.js";

export const PAGES = JSON.parse($("#site-map").textContent);
const MAX_INLINE_LINKS = 11;
const OVERFLOW_PAGES = Object.keys(PAGES).slice(MAX_INLINE_LINKS);

const linksByPage = new Map();
const overflowButton = createElement("button", { popovertarget: "more" }, "More");
const overflowMenu = createElement("div", { id: "more", popover: "", onclick: () => overflowMenu.hidePopover() });
const partSelect = createElement("select", { id: "parts", "aria-label": "Part", onchange: selectPart });
let renderedPartsKey;

const navigation = $("#top nav");
for (const [page, { title }] of Object.entries(PAGES)) {
  const link = createElement("a", { "data-go": JSON.stringify({ page }) }, title);
  const container = OVERFLOW_PAGES.includes(page) ? overflowMenu : navigation;
  container.append(link);
  linksByPage.set(page, link);
}
navigation.append(overflowButton, overflowMenu);
$("#model").after(partSelect);

/** Returns whether the current job has data for `page`. */
export const hasPage = (page) => job?.pages?.includes(page) ?? true;

function selectPart() {
  navigate({ page: "stages", part: partSelect.value, stage: "", base: "", node: "", fold: "", cam: "" });
}

function renderLinks() {
  for (const [page, link] of linksByPage) {
    link.href = buildHref({ page });
    link.classList.toggle("idle", !hasPage(page));
    link.ariaCurrent = page === route.page ? "page" : null;
  }
  const isOverflowPage = OVERFLOW_PAGES.includes(route.page);
  overflowButton.textContent = isOverflowPage ? PAGES[route.page].title : "More";
  overflowButton.ariaCurrent = isOverflowPage ? "page" : null;
}

function renderModelLabel() {
  const label = $("#model");
  label.hidden = !job?.name;
  if (label.hidden || label.textContent === job.name + job.settings.join("")) return;
  const settings = job.settings.map((text) => createElement("span", {}, text));
  replaceContent(label, createElement("strong", {}, job.name), settings);
}

function renderPartSelect() {
  const parts = job?.parts ?? [];
  if (renderedPartsKey !== parts.join()) {
    renderedPartsKey = parts.join();
    partSelect.replaceChildren(...parts.map((part) => createElement("option", {}, part)));
  }
  partSelect.hidden = parts.length < 2;
  partSelect.value = route.part ?? parts[0];
}

function renderRunButton() {
  const button = $("#run");
  const progress = job?.run.progress;
  button.hidden = !job || Boolean(job.error) || !hasPage("run");
  button.textContent = progress ? `${Math.round(100 * progress[1])}%` : "Run";
}

export function renderHeader() {
  document.body.dataset.page = route.page;
  document.body.classList.toggle("no-model", !route.model);
  document.title = [job?.name, PAGES[route.page].title, "stagescope"].filter(Boolean).join(" · ");
  renderLinks();
  renderModelLabel();
  renderPartSelect();
  renderRunButton();
}
