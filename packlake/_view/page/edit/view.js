// Which rows are on show while they are edited, and which of them are marked.
//
// The page stays at its version while people work through it, so that no sample moves or slips to another page. What
// has changed since is laid over it. Another query, or a refresh, moves on to the newest version.

import { byId } from "../dom.js";
import { addressWith, follow, readState } from "../state.js";
import { holdKeys } from "./keys.js";
import { settled, store, viewQuery } from "./store.js";

/** What is on show. `page` is the grid's answer, and `editable` is false for a table or a version picked as old. */
export const view = { page: null, editable: false, isOld: false };
/** The versions that were the newest when the page came to them. */
const followed = new Set();
let shown = {};
let afterDrawing = [];

const queryText = () => JSON.stringify(viewQuery());
/** The samples of the page, as the server has described them for their tiles. */
export const cards = () => view.page?.samples ?? [];
/** The place of a sample of this page in the whole view, from 0. */
export const placeOf = (id) => view.page.first + cards().findIndex((card) => card.id === id);
/** Resolves after the page's next drawing. */
export const drawing = () => new Promise((resolve) => afterDrawing.push(resolve));

byId("version").addEventListener("change", ({ target }) => followed.delete(Number(target.value)), true);

/** Runs before each drawing, and may change the version in the address. */
export async function beforeDrawing({ version, page, id }) {
  if (!followed.has(Number(version))) return;
  if (queryText() === shown.query && Number(version) === store.version) {
    if (page !== shown.page) holdKeys(drawing().then(() => settled()));
    else if (id !== shown.id) holdKeys(drawing());
    return;
  }
  await settled({ saved: true }).catch(() => {}); // the status line tells of it
  if (readState().version !== version) return;
  followed.add(store.newest);
  history.replaceState(history.state, "", addressWith({ version: store.newest }));
}

/** Runs after each drawing. Marks do not outlast their query or their version. */
export function noteDrawn(state, lake, page) {
  if (lake.version === lake.newest) followed.add(lake.version);
  if (queryText() !== shown.query || lake.version !== shown.version) marks.clear();
  shown = { query: queryText(), version: lake.version, page: state.page, id: state.id };
  const isOld = !followed.has(Number(state.version)); // a tag or a subset stays as it was
  Object.assign(view, { page, isOld, editable: !isOld && Boolean(page?.samples) });
  afterDrawing.splice(0).forEach((resolve) => resolve());
}

/** Saves all edits, and shows the same query at the newest version. */
export async function refresh() {
  await settled({ saved: true });
  if (store.newest === store.version) return;
  followed.add(store.newest);
  const drawn = drawing();
  follow(store.newest);
  await drawn;
}

/** Runs of places in the view, so that marks may span pages and a million cost as much as one. */
export const marks = {
  runs: [],
  anchor: null,
  /** The runs from before the range that is being stretched. */
  fixed: [],
  has: (place) => marks.runs.some(({ start, stop }) => start <= place && place < stop),
  count: () => marks.runs.reduce((sum, { start, stop }) => sum + stop - start, 0),
  clear: () => Object.assign(marks, { runs: [], fixed: [], anchor: null }),
  set(start, stop, isMarked) {
    const around = (run) => [
      { start: run.start, stop: Math.min(run.stop, start) },
      { start: Math.max(run.start, stop), stop: run.stop },
    ];
    marks.runs = [...marks.runs.flatMap(around), ...(isMarked ? [{ start, stop }] : [])];
    marks.runs = marks.runs.filter((run) => run.start < run.stop);
  },
  setAnchor: (place) => Object.assign(marks, { anchor: place, fixed: marks.runs }),
  stretchTo(place) {
    marks.runs = marks.fixed;
    marks.set(Math.min(marks.anchor, place), Math.max(marks.anchor, place) + 1, true);
  },
  /** The marked samples as the server takes them, or else all of the view. */
  target: () => ({ query: viewQuery(), runs: marks.count() ? marks.runs : [{ start: 0, stop: view.page.count }] }),
};
