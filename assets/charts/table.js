// <stagescope-table>: loads the rows of a Dash AG Grid, and synchronizes its highlighted rows with the selection.

import { fetchJson } from "../core/api.js";
import { createRouteButton, replaceContent, showToast } from "../core/dom.js";
import { defineElement } from "../core/elements.js";
import {
  formatBytes,
  formatCount,
  formatError,
  formatPercent,
  formatReal,
  formatTime,
  formatTimeDelta,
} from "../core/format.js";
import { getSourceParams, navigate, pickParams, route, watchParams } from "../core/route.js";
import { locateSelection } from "../core/selection.js";
import { sleep } from "../core/util.js";
import { recompile } from "../shell/options.js";

const NUMBER_CLASS = "ag-right-aligned-cell number";
const OUTCOME_CLASSES = { refused: "removed", applied: "added" };
const STATE_CLASSES = { deleted: "removed", culprit: "removed", redundant: "muted", harmless: "muted" };

function createNumberColumn(formatValue, minWidth = 84) {
  return {
    flex: 1,
    minWidth,
    cellDataType: false,
    cellClass: NUMBER_CLASS,
    headerClass: "ag-right-aligned-header",
    valueFormatter({ value }) {
      if (value == null) return "";
      return Number.isFinite(value) ? formatValue(value) : "∞";
    },
  };
}

function getDeltaClass({ value }) {
  if (!value) return `${NUMBER_CLASS} muted`;
  return `${NUMBER_CLASS} ${value > 0 ? "removed" : "added"}`;
}

window.dashAgGridFunctions = {
  columnTypes: () => ({
    // Names are right-to-left in CSS, so that their start is truncated. U+200E keeps a leading slash on the left.
    name: {
      flex: 3,
      minWidth: 160,
      filter: true,
      cellClass: "path",
      valueFormatter: ({ value }) => `\u200e${value}\u200e`,
    },
    text: { flex: 1.8, minWidth: 110, filter: true },
    outcome: { width: 112, cellClass: ({ value }) => OUTCOME_CLASSES[value] },
    prose: { flex: 1, filter: true, wrapText: true, autoHeight: true, cellClass: "prose" },
    jump: { width: 84, sortable: false, cellClass: "jump", valueFormatter: ({ value }) => (value ? "In graph" : "") },
    action: { width: 84, sortable: false, cellClass: "jump" },
    state: { width: 92, tooltipField: "why", cellClass: ({ value }) => STATE_CLASSES[value] },
    wide: { flex: 3, minWidth: 160, filter: true },
    word: { flex: 1, minWidth: 84 },
    count: createNumberColumn(formatCount, 72),
    change: { ...createNumberColumn(formatTimeDelta), cellClass: getDeltaClass },
    error: createNumberColumn(formatError, 76),
    bytes: createNumberColumn(formatBytes),
    time: createNumberColumn(formatTime),
    real: createNumberColumn(formatReal),
    share: createNumberColumn(formatPercent),
  }),
};

async function fetchRows(tableName) {
  try {
    return await fetchJson(`${tableName}/rows`, { ...getSourceParams(), ...pickParams(["rule", "against"]) });
  } catch (error) {
    showToast(error.message);
    return [];
  }
}

/** Resolves with the grid's API, or with null if the grid is removed first. Dash loads AG Grid lazily. */
async function waitForGrid(gridId, signal) {
  while (!window.dash_ag_grid && !signal.aborted) await sleep(20);
  return signal.aborted ? null : window.dash_ag_grid.getApiAsync(gridId).catch(() => null);
}

function activateCell({ colDef, data: { stage, change, node, action, options } }) {
  if (colDef.type === "action" && action) recompile(options);
  if (colDef.type === "jump" && stage)
    navigate({ page: "stages", stage, change, node, base: "", vs: "", reveal: true });
}

function addCellListeners(grid) {
  grid.addEventListener("cellFocused", ({ rowIndex }) => {
    if (rowIndex == null) return;
    const row = grid.getDisplayedRowAtIndex(rowIndex)?.data;
    if (row?.node) navigate({ node: row.node, output: row.output || "", tensor: row.key });
  });
  grid.addEventListener("cellClicked", activateCell);
  grid.addEventListener("cellKeyDown", (cell) => {
    if (cell.event.key === "Enter") activateCell(cell);
  });
}

/** Highlights the selection with a row class, because Dash controls and resets AG Grid's own selection. */
function trackSelection(grid, signal) {
  let selectedRows = [];
  async function updateSelectedRows() {
    const { keys } = await locateSelection();
    if (signal.aborted) return;
    const previousRows = selectedRows;
    selectedRows = [];
    grid.forEachNode((row) => {
      const isSelected = route.tensor && row.data.key ? row.data.key === route.tensor : keys.includes(row.data.node);
      if (isSelected) selectedRows.push(row);
    });
    for (const row of [...previousRows, ...selectedRows]) row.updateData(row.data);
    const [firstRow] = selectedRows;
    if (firstRow && firstRow.rowIndex !== grid.getFocusedCell()?.rowIndex) grid.ensureNodeVisible(firstRow, "middle");
  }
  grid.updateGridOptions({ rowClassRules: { selected: ({ node }) => selectedRows.includes(node) } });
  watchParams(["node", "tensor"], updateSelectedRows, signal);
  updateSelectedRows();
}

/** While `route.at` is a kernel index, lists only the buffers that are live at that kernel, largest first. */
function trackLiveBuffers(element, grid, rows, signal) {
  function applyFilter() {
    const caption = element.parentElement.querySelector("h3 span");
    if (!route.at) {
      grid.updateGridOptions({ rowData: rows });
      replaceContent(caption);
      return;
    }
    const kernelIndex = Number(route.at);
    const liveRows = rows
      .filter((row) => row.first <= kernelIndex && kernelIndex <= row.last)
      .sort((a, b) => b.size - a.size);
    const totalBytes = liveRows.reduce((sum, row) => sum + row.size, 0);
    const summary = `${liveRows.length} alive at kernel ${route.at}, with ${formatBytes(totalBytes)}`;
    grid.updateGridOptions({ rowData: liveRows });
    replaceContent(caption, summary, createRouteButton("List all", { at: "" }));
  }
  watchParams(["at"], applyFilter, signal);
  if (route.at) applyFilter();
}

defineElement("table", async (element, signal) => {
  const { name, grid: gridId } = element.dataset;
  let latestRequest;
  function requestRows() {
    latestRequest = fetchRows(name);
  }
  requestRows();
  watchParams(["rule"], requestRows, signal);
  const grid = await waitForGrid(gridId, signal);
  const rows = await latestRequest;
  if (!grid || signal.aborted) return;

  async function showLatestRows() {
    // A disabled rule is compiled on demand. Meanwhile, the rows of the previous rule must not stay visible.
    const request = latestRequest;
    grid.updateGridOptions({ rowData: [], loading: true });
    const rowData = await request;
    if (request === latestRequest && !signal.aborted) grid.updateGridOptions({ rowData, loading: false });
  }

  grid.updateGridOptions({ rowData: rows });
  addCellListeners(grid);
  watchParams(["rule"], showLatestRows, signal);
  if (name === "reasons") showLatestRows();
  if (name === "buffers") trackLiveBuffers(element, grid, rows, signal);
  trackSelection(grid, signal);
});
