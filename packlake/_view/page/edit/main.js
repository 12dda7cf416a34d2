// Editing: the keys and buttons, rejecting and marking, and the tiles as they are with all edits.

import { copyAsPython } from "../controls.js";
import { byId, counted, fill, make, number } from "../dom.js";
import { focusSample, moveFocus } from "../grid.js";
import { hooks } from "../hooks.js";
import { go, readState } from "../state.js";
import { loadTags } from "./completion.js";
import { askToReject, openHistory, openSubset } from "./dialogs.js";
import { openDuplicates } from "./duplicates.js";
import { hideRepeats, showFields, startTyping, stepOn } from "./fields.js";
import { holdKeys } from "./keys.js";
import { followRecipe } from "./recipe.js";
import { openRetag } from "./retag.js";
import { messageActionFor, saveNow, say, statusLine } from "./status.js";
import { begin, edit, isRejected, listeners, sampleOf, store, undo, unsavedCount, unsavedIds, watch } from "./store.js";
import { beforeDrawing, cards, drawing, marks, noteDrawn, placeOf, refresh, view } from "./view.js";
import { firstCaption, keyButton } from "./widgets.js";

const KEYS = [
  ["x", "Reject the sample and go on, or bring it back. With marks, reject those"],
  ["e", "Edit the caption. Enter saves it and goes on to the next; Tab completes a tag"],
  ["Space", "Mark a sample. Shift with arrows or a click marks a range"],
  ["a", "Mark the whole view, on all its pages. Esc clears the marks"],
  ["t", "Add, remove or replace tags in the marked samples, or in the whole view"],
  ["d", "Choose among duplicates"],
  ["n", "Save the view as a named subset"],
  ["u U", "Undo and redo; also Ctrl-Z and Ctrl-Shift-Z"],
  ["h", "List all edits, to undo any"],
  ["r", "Refresh: hide what is rejected, and count again"],
];
const BEHIND_DIALOG_MS = 300;
const results = byId("results");
const toolbar = make("div.toolbar", { id: "toolbar" });
const marked = make("span.marked-count", { role: "status" });
const buttons = {
  reject: keyButton("Reject", "x", () => reject(focusedId())),
  edit: keyButton("Edit", "e", () => editCaption(focusedId())),
  all: keyButton("Mark all", "a", markAll),
  tags: keyButton("Tags", "t", () => retag()),
  duplicates: keyButton("Duplicates", "d", openDuplicates),
  subset: keyButton("Subset", "n", openSubset),
  undo: keyButton("Undo", "u", () => takeBack(false)),
  history: keyButton("History", "h", openHistory),
};
const refreshButton = keyButton("Refresh", "r", update);
const oldNote = make("span.faint", {}, "An old version cannot be edited.");
const detailButton = keyButton("Reject", "x", () => reject(readState().id));
let tilesTimer;

const tiles = () => [...results.querySelectorAll(".tile")];
const focusedId = () => tiles().find((tile) => tile.tabIndex === 0)?.dataset.id;
const isOpen = () => byId("detail").open;

/** Behind an open sample the tiles wait for a pause, since repainting them would hold up the next sample. */
function showTilesSoon() {
  clearTimeout(tilesTimer);
  if (isOpen()) tilesTimer = setTimeout(showTiles, BEHIND_DIALOG_MS);
  else showTiles();
}

function showTiles() {
  const unsaved = unsavedIds();
  const isComputed = store.columns.some(({ name, caption }) => caption && view.page?.computed?.includes(name));
  tiles().forEach((tile, at) => {
    const card = cards()[at];
    if (card?.id !== tile.dataset.id) return;
    const sample = view.editable ? sampleOf(card.id) : undefined;
    tile.classList.toggle("rejected", sample === null);
    tile.classList.toggle("marked", marks.has(view.page.first + at));
    tile.classList.toggle("unsaved", unsaved.has(card.id));
    tile.classList.toggle("unchecked", view.editable && sample === undefined && store.newest > store.version);
    const caption = sample && !isComputed ? [...firstCaption(sample, store.columns)].slice(0, 400).join("") : null;
    if (caption !== null && caption !== (tile.shownCaption ?? card.caption)) {
      tile.shownCaption = caption;
      fill(tile.querySelector("p"), caption || card.id).className = caption ? "" : "faint name";
    }
    const [badge, sorted] = [tile.querySelector(".badge.upper"), sample?.get(readState().sort)];
    if (badge && sorted !== undefined && Number(sorted?.[0]) !== Number(badge.textContent))
      fill(badge, sorted ?? "NULL");
  });
}

function showToolbar() {
  const count = marks.count();
  marked.textContent = count ? `${number(count)} marked` : "";
  buttons.all.firstChild.data = count && count === view.page.count ? "Mark none" : "Mark all";
  for (const button of Object.values(buttons)) button.disabled = !view.editable;
  refreshButton.hidden = view.isOld || (store.newest === store.version && !unsavedCount());
  document.body.classList.toggle("edited", !refreshButton.hidden);
  oldNote.hidden = !view.isOld;
  detailButton.hidden = !view.editable;
  detailButton.firstChild.data = isRejected(readState().id) ? "Bring back" : "Reject";
}

function show() {
  showTilesSoon();
  showToolbar();
  showFields(readState().id, reject);
}

/** Moves the focus to the next or previous tile, also on another page. */
function advance(id, step) {
  const { page, pages } = view.page;
  const next = cards()[placeOf(id) - view.page.first + step];
  if (next) return focusSample(next.id);
  if (page + step < 1 || page + step > pages) return focusSample(id);
  const turned = drawing().then(() => focusSample(cards().at(step > 0 ? 0 : -1)?.id));
  go({ page: page + step });
  return turned;
}

/** Rejects the marked samples, or else this one, or brings it back. `column` is the one being typed in, if any. */
function reject(id, column) {
  if (marks.count() && !isOpen()) return rejectMarked();
  if (id === undefined) return null;
  if (isRejected(id)) return edit(`Bring back ${id}`, [{ kind: "back", id }], new Map([[id, undefined]]), { id });
  edit(`Reject ${id}`, [{ kind: "reject", ids: [id] }], new Map([[id, null]]), { id });
  return isOpen() ? stepOn(1, column) : advance(id, 1);
}

function rejectMarked() {
  const count = marks.count();
  const shown = cards().filter((_, at) => marks.has(view.page.first + at));
  const words = counted(count, "sample");
  const rejectThem = () => {
    const action = { kind: "reject", ...marks.target() };
    marks.clear();
    edit(`Reject ${words}`, [action], new Map(shown.map(({ id }) => [id, null])), { id: shown[0]?.id });
    say(`${words} rejected. u undoes it.`);
  };
  if (count > shown.length || count === view.page.total)
    askToReject(`${count === view.page.total ? "all " : ""}${words}`, rejectThem);
  else rejectThem();
}

function editCaption(id) {
  if (id === undefined) return;
  if (isOpen()) return startTyping();
  holdKeys(drawing().then(() => startTyping({ fromGrid: true })));
  go({ id });
}

function retag(id) {
  const count = marks.count();
  if (isOpen()) openRetag({ ids: [id] }, id);
  else
    openRetag(
      marks.target(),
      count ? counted(count, "marked sample") : `all ${counted(view.page.count, "sample")} of this view`,
    );
}

function markAll() {
  const isAll = marks.count() === view.page.count;
  marks.clear();
  marks.set(0, view.page.count, !isAll);
  show();
}

function mark(id) {
  marks.set(placeOf(id), placeOf(id) + 1, !marks.has(placeOf(id)));
  marks.setAnchor(placeOf(id));
  show();
}

async function stretch(id, key) {
  if (marks.anchor === null) marks.setAnchor(placeOf(id));
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  const turning = step ? advance(id, step) : moveFocus(key);
  if (turning) await turning;
  marks.stretchTo(placeOf(focusedId()));
  show();
}

function takeBack(redo) {
  const last = undo(redo);
  if (!last) return redo ? say("Nothing to redo.") : openHistory();
  say(`${redo ? "Redone" : "Undone"}: ${last.title}`);
  const { id } = last.place;
  if (!cards().some((card) => card.id === id)) return null;
  return isOpen() ? go({ id }, { replace: true }) : focusSample(id);
}

function update() {
  return refresh().catch((error) => say(error.message));
}

/** The code names a version, which has to be one with the edits. */
const copyUpdated = () => update().then(copyAsPython);

function actionFor(event, { id: focused, inDetail }) {
  const { key, shiftKey, ctrlKey, metaKey, altKey, repeat } = event;
  const id = readState().id ?? focused ?? focusedId();
  if (altKey) return messageActionFor(event);
  // While another query is on its way, the tiles are not the rows that the address names.
  if (!view.editable || document.body.classList.contains("busy")) return null;
  if (ctrlKey || metaKey) return { z: () => takeBack(shiftKey), a: !inDetail && markAll }[key.toLowerCase()];
  const everywhere = {
    x: () => (focused === undefined && !marks.count() ? focusSample(id) : !(repeat && isRejected(id)) && reject(id)),
    e: () => editCaption(id),
    t: () => retag(id),
    u: () => takeBack(false),
    U: () => takeBack(true),
    h: openHistory,
    r: update,
  };
  const action = messageActionFor(event) || everywhere[key === "Delete" ? "x" : key];
  if (action || inDetail) return action;
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (focused !== undefined && key.startsWith("Arrow")) {
    if (shiftKey) return () => stretch(id, key);
    marks.anchor = null;
    return step && (() => advance(id, step));
  }
  return {
    " ": focused !== undefined && (() => mark(id)),
    a: markAll,
    Escape: marks.count() && (() => (marks.clear(), show())),
    d: openDuplicates,
    n: openSubset,
    c: !refreshButton.hidden && copyUpdated,
  }[key];
}

results.addEventListener("click", (event) => {
  const id = event.target.closest(".tile")?.dataset.id;
  if (!view.editable || id === undefined || !(event.shiftKey || event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (event.shiftKey && marks.anchor !== null) marks.stretchTo(placeOf(id));
  else mark(id);
  focusSample(id);
  show();
});
const beforeCopying = (event) => {
  if (event.target.id !== "copy" || refreshButton.hidden) return;
  event.stopPropagation();
  copyUpdated();
};
addEventListener("click", beforeCopying, true);
addEventListener("keydown", (event) => {
  if (event.key !== "s" || !(event.ctrlKey || event.metaKey) || event.altKey) return;
  event.preventDefault();
  saveNow();
});

hooks.key.push(actionFor);
hooks.beforeDrawing.push(beforeDrawing);
hooks.detail.push(hideRepeats);
hooks.newer.push(() => !view.isOld && store.onlyEdits);
hooks.drawn.push((state, lake, page) => {
  begin(lake);
  noteDrawn(state, lake, page);
  const ids = cards().map(({ id }) => id);
  watch("page", state.id === undefined || ids.includes(state.id) ? ids : [...ids, state.id]);
  show();
  if (state.id !== undefined && view.editable) loadTags(null);
});
listeners.samples.push(show);
listeners.status.push(showTilesSoon, showToolbar);
followRecipe();

const style = make("link", { rel: "stylesheet", href: "edit/edit.css" });
const styled = new Promise((resolve) => ["load", "error"].forEach((name) => style.addEventListener(name, resolve)));
document.head.append(style);
fill(toolbar, Object.values(buttons), oldNote, marked, make("span.gap"), refreshButton, statusLine());
// The keys go on acting on the sample that had the focus.
toolbar.addEventListener("mousedown", (event) => event.preventDefault());
results.before(toolbar);
byId("detail-actions").append(detailButton);
const keyRow = ([keys, text]) => [
  make(
    "dt",
    {},
    keys.split(" ").flatMap((key) => [make("kbd", {}, key), " "]),
  ),
  make("dd", {}, text),
];
byId("keys")
  .querySelector("dl")
  .prepend(...KEYS.flatMap(keyRow));
await styled;
