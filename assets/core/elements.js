// The custom elements through which JavaScript owns a part of a page that Dash renders.

/**
 * Defines `<stagescope-NAME>`. `mount(element, signal)` runs when an instance enters the document, and `signal` aborts
 * when it leaves.
 */
export function defineElement(name, mount) {
  customElements.define(
    `stagescope-${name}`,
    class extends HTMLElement {
      #controller;

      connectedCallback() {
        this.#controller = new AbortController();
        const { signal } = this.#controller;
        // React is still committing. `mount` may navigate, which would start another render inside that commit.
        queueMicrotask(() => {
          if (!signal.aborted) mount(this, signal);
        });
      }

      disconnectedCallback() {
        this.#controller.abort();
      }
    },
  );
}

// Dash finds a component by its namespace and type. This one is `CustomElement` in workbench/pages/custom_element.py.
window.stagescope = {
  CustomElement({ name, className, style, dataset, children }) {
    const attributes = Object.fromEntries(Object.entries(dataset ?? {}).map(([key, value]) => [`data-${key}`, value]));
    // The key replaces the element when its data changes, because an element reads its data only when it is mounted.
    const key = JSON.stringify(dataset);
    const props = { key, class: `custom-element ${className ?? ""}`.trim(), style, ...attributes };
    return window.React.createElement(`stagescope-${name}`, props, children);
  },
};
