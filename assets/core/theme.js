// The light and dark themes, and access to their CSS variables from canvas code.

let tokenCache = {};

/** Returns the value of the CSS variable `--<name>`. */
export function getThemeToken(name) {
  tokenCache[name] ??= getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  return tokenCache[name];
}

export function toggleTheme() {
  const { dataset } = document.documentElement;
  dataset.theme = dataset.theme === "dark" ? "light" : "dark";
  tokenCache = {};
  dispatchEvent(new Event("theme"));
  try {
    localStorage.setItem("theme", dataset.theme);
  } catch {
    // A sandboxed iframe has no access to localStorage.
  }
}
