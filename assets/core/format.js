// Number formats for charts and tables.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB"];

export const formatCount = (value) => value.toLocaleString("en-US");

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;

export function formatTime(timeUs) {
  return Math.abs(timeUs) < 1000 ? `${timeUs.toFixed(1)} µs` : `${Number((timeUs / 1000).toFixed(3))} ms`;
}

export function formatTimeDelta(deltaUs) {
  return deltaUs > 0 ? `+${formatTime(deltaUs)}` : formatTime(deltaUs);
}

export function formatReal(value) {
  return value && Math.abs(value) < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(5)));
}

/** Formats a numerical error with two significant digits. Values above 1e300 represent infinity. */
export function formatError(value) {
  return value > 1e300 ? "∞" : formatReal(Number(value.toPrecision(2)));
}

export function formatBytes(byteCount) {
  const exponent = Math.min(Math.floor(Math.log2(byteCount || 1) / 10), BYTE_UNITS.length - 1);
  return `${Number((byteCount / 1024 ** exponent).toFixed(1))} ${BYTE_UNITS[exponent]}`;
}
