// Small functions that are independent of the application.

export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/** Returns the first index in `[start, end)` for which the monotonic `predicate` is true, or `end`. */
export function bisect(start, end, predicate) {
  let low = start;
  let high = end;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (predicate(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
