// Range queries on the boxes and counter tracks of a timeline.

import { bisect } from "../core/util.js";

/** Returns one box per execution. `runs` is a flat list of `boxIndex, start, end` triples. */
export function expandRuns({ boxes, runs }) {
  return Array.from({ length: runs.length / 3 }, (_, index) => {
    const { node, title, name, y, colour, legend, critical } = boxes[runs[3 * index]];
    return { node, title, name, y, colour, legend, critical, x: [runs[3 * index + 1], runs[3 * index + 2]] };
  });
}

/** Boxes sorted within their lanes. The cost of a query depends on the pixel count, not on the box count. */
export class LaneIndex {
  #lanes;

  constructor(boxes) {
    this.#lanes = [...Map.groupBy(boxes, (box) => box.y[0]).values()];
    for (const lane of this.#lanes) lane.sort((a, b) => a.x[1] - b.x[1]);
  }

  /** Returns the boxes that overlap `[from, to]`, with about one per lane for each interval of length `resolution`. */
  findBoxes(from, to, resolution) {
    const boxes = [];
    for (const lane of this.#lanes) {
      let coveredEnd = from;
      const isUncovered = (index) => lane[index].x[1] > coveredEnd;
      let boxIndex = bisect(0, lane.length, isUncovered);
      while (boxIndex < lane.length && lane[boxIndex].x[0] < to) {
        boxes.push(lane[boxIndex]);
        coveredEnd = Math.max(lane[boxIndex].x[1], coveredEnd + resolution);
        boxIndex = bisect(boxIndex, lane.length, isUncovered);
      }
    }
    return boxes;
  }
}

/** Returns the index of the track's last sample at or before `time`, or -1. */
export function findSampleIndex({ times }, time) {
  return bisect(0, times.length, (index) => times[index] > time) - 1;
}

export const getTrackValue = (track, time) => track.values[findSampleIndex(track, time)] ?? 0;
