// Which rows are on show while they are edited, which of them are marked, and keys that are pressed ahead of them.
//
// The page stays at its version while people work through it, so that no sample moves or slips to another page. What
// has changed since is laid over it. Another query, or a refresh, moves on to the newest version.

import { byId } from "../dom.js";
import { addressWith, follow, readState } from "../state.js";
import { settled, store, viewQuery } from "./store.js";

/** `page` is the server's answer for the grid. `editable` is false for a table, and for a version picked as an old one. */
export const view = { page: null, editable: false, isOld: false };
/** The versions that were the newest when the page came to them. */
const followed = new Set();
let shown = {};
let afterDrawing = [];

const queryText = () => JSON.stringify(viewQuery());
export const cards = () => view.page?.samples ?? [];
export const placeOf = (id) => view.page.first + cards().findIndex((card) => card.id === id);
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
  target: () => ({ query: viewQuery(), ranges: marks.count() ? marks.runs : [{ start: 0, stop: view.page.count }] }),
};

const LONGEST_HOLD_MS = 30_000;
const held = [];
let holds = 0;
let replaying = false;

/** Keeps the keys that are pressed until the promise ends, and then plays them. None lands on the wrong sample. */
export async function holdKeys(promise) {
  holds += 1;
  const tooLate = new Promise((resolve) => setTimeout(resolve, LONGEST_HOLD_MS, true));
  if (
    await Promise.race([
      promise.then(
        () => false,
        () => true,
      ),
      tooLate,
    ])
  )
    held.length = 0;
  while (holds === 1 && held.length) {
    play(held.shift());
    await new Promise((resolve) => setTimeout(resolve));
  }
  holds -= 1;
}

function play(pressed) {
  const target = document.activeElement;
  const { key, code, shiftKey, ctrlKey, altKey, metaKey } = pressed;
  const options = { key, code, shiftKey, ctrlKey, altKey, metaKey, bubbles: true, cancelable: true };
  replaying = true;
  const isPlain = target.dispatchEvent(new KeyboardEvent("keydown", options));
  replaying = false;
  if (!isPlain || metaKey || (ctrlKey && !altKey)) return;
  // Browsers act on real keys only.
  if (!target.matches("textarea, input")) {
    if (key === "Enter") target.click();
    if (key === "Escape") target.closest("dialog")?.close();
  } else if (key === "Backspace") document.execCommand("delete");
  else if ([...key].length === 1) document.execCommand("insertText", false, key);
}

function hold(event) {
  if (!holds || replaying || event.target.closest("header, #controls")) return;
  const isForBrowser = event.metaKey || (event.ctrlKey && !event.altKey) || /^F\d+$/.test(event.key);
  if (isForBrowser && !["Enter", "a", "s", "z", "Z"].includes(event.key)) return;
  event.preventDefault();
  event.stopImmediatePropagation();
  if (!event.repeat) held.push(event);
}

addEventListener("keydown", hold, true);
