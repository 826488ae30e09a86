// Indexing and hit testing of a scene, which is a graph that the server has laid out.

// These heights must match those in workbench/presenters/graph/scene.py.
export const NODE_HEADER_HEIGHT = 42;
export const ROW_HEIGHT = 17;
const LAYER_HEADER_HEIGHT = 28;
const FOLD_BUTTON_WIDTH = 28;

/** Adds lookup tables to `scene`, adjacency lists to its items, and bounding boxes to its routed edges. */
export function indexScene(scene) {
  scene.itemsByKey = new Map(scene.items.map((item) => [item.key, item]));
  scene.frames = scene.items.filter((item) => item.kind === "open");
  scene.boxes = scene.items.filter((item) => item.kind !== "open");
  scene.routedEdges = scene.edges.filter((edge) => edge.points);
  for (const item of scene.items) {
    item.incoming = [];
    item.outgoing = [];
  }
  for (const edge of scene.edges) {
    edge.source = scene.items[edge.from];
    edge.target = scene.items[edge.to];
    edge.source.outgoing.push(edge);
    edge.target.incoming.push(edge);
    if (edge.points) {
      Object.assign(edge, computeEdgeBounds(edge.points));
    } else {
      edge.source.unroutedOutgoing ??= [];
      edge.source.unroutedOutgoing.push(edge);
      edge.target.unroutedIncoming ??= [];
      edge.target.unroutedIncoming.push(edge);
    }
  }
  return scene;
}

/** `points` is `[x0, y0, x1, y1, ...]`, from top to bottom. */
function computeEdgeBounds(points) {
  let left = Infinity;
  let right = -Infinity;
  for (let index = 0; index < points.length; index += 2) {
    left = Math.min(left, points[index]);
    right = Math.max(right, points[index]);
  }
  return { x: left, y: points[1], w: right - left, h: points.at(-1) - points[1] };
}

export const isOverlapping = (a, b) => a.x <= b.x + b.w && b.x <= a.x + a.w && a.y <= b.y + b.h && b.y <= a.y + a.h;

export const isLayer = (item) => item.kind === "open" || item.kind === "closed";

export const getCenterX = (item) => item.x + item.w / 2;

/** Returns the item whose top center is nearest to `point`, or undefined if `items` is empty. */
export function findNearestItem(items, point) {
  const getDistance = (item) => Math.hypot(getCenterX(item) - point.x, item.y - point.y);
  return items.reduce((nearest, item) => (getDistance(item) < getDistance(nearest) ? item : nearest), items[0]);
}

/** `side` is "before" or "after" in the side-by-side mode, and otherwise null. `status` is a diff status. */
export function isVisibleOnSide(side, status) {
  if (side === "before") return status !== "added";
  if (side === "after") return status !== "removed";
  return true;
}

/** Returns the title, color and rows that `item` has on `side`. */
export const getAppearance = (side, item) => (side === "before" && item.was ? item.was : item);

/**
 * Returns the innermost `item` at a point, and whether the point `isOnFoldButton`. `rowId` is a number for the row of
 * a constant and a string for the row of a subgraph. Only the header of an open layer counts as a hit.
 */
export function hitTestScene(scene, side, x, y) {
  const point = { x, y, w: 0, h: 0 };
  const item =
    scene.boxes.find((box) => isOverlapping(box, point) && isVisibleOnSide(side, box.status)) ??
    scene.frames.findLast((frame) => isOverlapping({ ...frame, h: LAYER_HEADER_HEIGHT }, point));
  if (!item) return {};
  const row = getAppearance(side, item).rows?.[Math.floor((y - item.y - NODE_HEADER_HEIGHT + 2) / ROW_HEIGHT)];
  const isOnFoldButton = isLayer(item) && x - item.x < FOLD_BUTTON_WIDTH && y - item.y < LAYER_HEADER_HEIGHT + 4;
  return { item, rowId: row?.[0], isOnFoldButton };
}
