// Form values that were typed but not yet applied. Dash renders a page from scratch, which would discard them.

// Selects outside a form apply their value at once. The Single op page keeps its values in the URL.
const FIELDS = '.page:not([data-page="op"]) :is(input[id^="field-"], textarea[name], [data-submit] select[name])';
const renderedValues = new WeakMap(); // field element -> the value that the server rendered
const draftsByPage = new Map(); // page -> field name -> { value, renderedValue }

function getPageDrafts(page) {
  if (!draftsByPage.has(page)) draftsByPage.set(page, new Map());
  return draftsByPage.get(page);
}

const getFieldDrafts = (field) => getPageDrafts(field.closest(".page").dataset.page);

/** The edited fields of `page`, as an object from name to value. */
export const getDrafts = (page) =>
  Object.fromEntries([...getPageDrafts(page)].map(([name, { value }]) => [name, value]));

export const discardDraft = (page, name) => getPageDrafts(page).delete(name);
export const discardDrafts = (page) => draftsByPage.delete(page);
export const discardAllDrafts = () => draftsByPage.clear();

/** Fills newly rendered fields. A draft is obsolete once the server renders a different value for its field. */
export function restoreDrafts() {
  for (const field of document.querySelectorAll(FIELDS)) {
    if (renderedValues.has(field)) continue;
    renderedValues.set(field, field.value);
    const drafts = getFieldDrafts(field);
    const draft = drafts.get(field.name);
    if (draft?.renderedValue !== field.value) {
      drafts.delete(field.name);
      continue;
    }
    // React overrides the element's `value` setter, and ignores an input event after an assignment through it.
    Reflect.set(Object.getPrototypeOf(field), "value", draft.value, field);
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
}

addEventListener(
  "input",
  ({ target }) => {
    if (renderedValues.has(target))
      getFieldDrafts(target).set(target.name, { value: target.value, renderedValue: renderedValues.get(target) });
  },
  true,
);
