// The open sample's captions and columns as fields. They are drawn from what the page holds, so no step waits.

import { byId, fill, make } from "../dom.js";
import { stepSample } from "../sample/detail.js";
import { go } from "../state.js";
import { addCompletion, learnTags } from "./completion.js";
import { holdKeys } from "./keys.js";
import { messageActionFor, noteTyping, say } from "./status.js";
import { sampleOf, setValue, settled, store } from "./store.js";
import { cards, view } from "./view.js";
import { hints } from "./widgets.js";

const PATTERNS = {
  integer: /^-?\d{1,18}$/,
  number: /^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)$/i,
  "true/false": /^(true|false|0|1)$/i,
};
const panel = make("div.fields", { id: "fields" });
const computed = make("details", { ontoggle: () => fit(allInputs()) });
const facts = byId("facts");
const beside = make("div.beside");
facts.replaceWith(beside);
beside.append(panel, facts);

/** Of the sample on show: `id`, and for each column its `section`, and the cell that was `seen` when it was drawn. */
let shown = { id: undefined, rows: new Map() };
/** The column to go on typing in when the next sample comes. */
let carried = null;
/** The sample that the fields were last drawn for. */
let carriedFrom;
let cameFromGrid = false;
let drawing = false;

const inputsOf = (row) => [...row.section.querySelectorAll("textarea")];
const isChanged = (row) => inputsOf(row).some((input) => input.value !== input.drawnValue);
const hasTypedText = () => [...shown.rows.values()].some(isChanged);
const focusedRow = () => [...shown.rows.values()].find(({ section }) => section.contains(document.activeElement));

/** A list of plain tags or numbers is typed as one line with commas. Any other has a field for each item. */
const isOneLine = ({ list, sentences }, cell) =>
  !list || (!sentences && (cell ?? []).every((item) => item && item === item.trim() && !/[,\n]/.test(item)));

function typedCell(row) {
  const { column, seen } = row;
  const inputs = inputsOf(row);
  let items;
  if (column.list && isOneLine(column, seen))
    items = inputs[0].value
      .split(",")
      .map((item) => item.trim())
      .filter(Boolean);
  else {
    const item = (input, at) => (input.value === input.drawnValue ? seen?.[at] : input.value.trim() || undefined);
    items = inputs.map(item).filter((text) => text !== undefined);
  }
  return items.length ? items : null;
}

/** Sends what has been typed. False if it does not fit the column, and stays in its field. */
function commit(row) {
  if (!row || !isChanged(row)) return true;
  const { column, id, seen } = row;
  const cell = typedCell(row);
  const type = column.type.replace(/^list of /, "");
  const misfit = cell?.find((item) => PATTERNS[type]?.test(item) === false);
  row.section.classList.toggle("misfit", misfit !== undefined);
  if (misfit !== undefined) {
    say(`"${misfit}" does not fit "${column.name}", whose type is ${column.type}.`);
    return false;
  }
  for (const input of inputsOf(row)) input.drawnValue = input.value;
  noteTyping(hasTypedText());
  if (JSON.stringify(cell) === JSON.stringify(seen)) return true;
  if (!column.list) row.seen = cell; // its field need not be drawn again
  if (column.text) learnTags(column.name, cell?.join(",") ?? "");
  setValue(id, column.name, seen, cell);
  return true;
}

/** Makes fields as high as their text. All are measured before any is set, so that the page is laid out once. */
function fit(inputs) {
  for (const input of inputs) input.style.height = "auto";
  const heights = inputs.map((input) => input.scrollHeight);
  inputs.forEach((input, at) => (input.style.height = heights[at] ? `${heights[at] + 2}px` : "auto"));
}

const allInputs = () =>
  [...panel.querySelectorAll("textarea")].filter((input) => computed.open || !computed.contains(input));

function leave() {
  carried = null;
  if (cameFromGrid) go({ id: null });
  else panel.focus();
  cameFromGrid = false;
}

/** Goes to a neighbour, and on typing in the same column there. */
export function stepOn(step, column = focusedRow()?.column.name) {
  const at = view.page.first + cards().findIndex((card) => card.id === shown.id) + step;
  if (at < 0 || at >= view.page.count) return say(step > 0 ? "That was the last sample." : "This is the first sample.");
  carried = column ?? null;
  return stepSample(step);
}

function neighbour(input, step) {
  const inputs = allInputs();
  return inputs[inputs.indexOf(input) + step];
}

/** Text is added to as a rule, and any other value is typed anew. */
function enter(input) {
  input.focus();
  input.setSelectionRange(focusedRow()?.column.text ? input.value.length : 0, input.value.length);
}

function onKey(event, row, reject) {
  const { key, altKey, shiftKey, ctrlKey, metaKey } = event;
  const step = { Enter: 1, PageDown: 1, PageUp: -1 }[key];
  if (event.isComposing || (key === "Enter" && shiftKey)) return;
  const next = key === "Tab" && !altKey && !ctrlKey && neighbour(event.target, shiftKey ? -1 : 1);
  if (next) enter(next);
  else if (key === "Escape") {
    for (const input of inputsOf(row)) input.value = input.drawnValue;
    leave();
    showFields(shown.id, reject);
  } else if (key === "Enter" && (ctrlKey || metaKey)) commit(row) && leave();
  else if (step) commit(row) && stepOn(step, row.column.name);
  else if (altKey && event.code === "KeyX") commit(row) && reject(row.id, row.column.name);
  else if (altKey && messageActionFor(event)) messageActionFor(event)();
  else if (key === "s" && (ctrlKey || metaKey))
    return void commit(row); // and on to the page's own Ctrl-S
  else return;
  event.preventDefault();
  event.stopPropagation();
}

function drawRow(row, cell, reject) {
  const { column, section } = row;
  const texts = isOneLine(column, cell) ? [cell?.join(", ") ?? ""] : [...(cell ?? []), ""];
  const field = (text, at) => {
    const placeholder = column.list && at ? "Add another" : column.caption ? "None" : "NULL";
    const input = make("textarea", {
      rows: 1,
      dir: "auto",
      spellcheck: column.caption,
      "aria-label": column.name,
      placeholder,
    });
    input.value = text ?? "";
    input.drawnValue = input.value;
    addCompletion(input, () => (column.text ? column.name : undefined));
    input.addEventListener("keydown", (event) => onKey(event, row, reject));
    input.addEventListener("input", () => {
      fit([input]);
      noteTyping(hasTypedText());
    });
    return make("div.field", {}, input);
  };
  const focused = inputsOf(row).indexOf(document.activeElement);
  const caret = document.activeElement.selectionStart;
  row.seen = cell;
  section.classList.remove("misfit");
  fill(section, make("h3", { title: column.type }, column.name), make("div", {}, texts.map(field)));
  const input = inputsOf(row)[Math.min(focused, texts.length - 1)];
  input?.focus();
  input?.setSelectionRange(caret, caret);
}

function drawPanel(id, sample, reject) {
  const hadFocus = panel.contains(document.activeElement);
  const rank = ({ name, caption }) => (!caption ? 2 : sample.get(name) ? 0 : 1);
  const columns = sample
    ? store.columns.filter(({ typed }) => typed).sort((first, second) => rank(first) - rank(second))
    : [];
  const makeRow = (column) => {
    const row = {
      id,
      column,
      section: make(column.caption ? "section.caption" : "section", { "data-edits": column.name }),
    };
    const isLeft = ({ relatedTarget }) => !drawing && document.hasFocus() && !row.section.contains(relatedTarget);
    row.section.addEventListener("focusout", (event) => isLeft(event) && setTimeout(commit, 0, row));
    return [column.name, row];
  };
  shown = { id, rows: new Map(columns.map(makeRow)), state: stateOf(sample) };
  const rejected = make(
    "p.rejected-note",
    {},
    "Rejected. Training will not get it. ",
    make("kbd", {}, "x"),
    " brings it back.",
  );
  const help = hints(["Enter", "save, next"], ["Ctrl+Enter", "save"], ["Esc", "discard"]);
  const sections = (isComputed) =>
    [...shown.rows.values()].filter(({ column }) => column.computed === isComputed).map(({ section }) => section);
  fill(computed, make("summary", {}, "Computed columns"), sections(true));
  fill(
    panel,
    sample === null && rejected,
    columns.length > 0 && [help, sections(false)],
    sections(true).length > 0 && computed,
  );
  for (const row of shown.rows.values()) drawRow(row, sample.get(row.column.name), reject);
  fit(allInputs());
  panel.scrollTo(0, 0);
  if (hadFocus) panel.focus();
}

const stateOf = (sample) => JSON.stringify(sample && store.columns);

/** Brings the fields up to date, and leaves alone one that is being typed in. `reject` takes an id and a column. */
export function showFields(id, reject) {
  if (id !== shown.id) {
    const rows = [...shown.rows.values()];
    shown = { id: undefined, rows: new Map() };
    rows.forEach(commit);
  }
  const sample = view.editable && id !== undefined ? sampleOf(id) : undefined;
  drawing = true;
  if (id !== shown.id || (stateOf(sample) !== shown.state && !hasTypedText())) {
    drawPanel(id, sample, reject);
  }
  for (const row of sample ? shown.rows.values() : []) {
    const cell = sample.get(row.column.name) ?? null;
    if (JSON.stringify(cell) === JSON.stringify(row.seen) || isChanged(row)) continue;
    drawRow(row, cell, reject);
    fit(inputsOf(row));
  }
  drawing = false;
  noteTyping(hasTypedText());
  byId("detail").classList.toggle("rejected", sample === null);
  panel.tabIndex = -1;
  if (id === undefined) [carried, cameFromGrid] = [null, false];
  else if (carried !== null && sample === null) skipRejected();
  else if (carried !== null && sample && id !== carriedFrom) focusField(carried);
  carriedFrom = sample === undefined ? carriedFrom : id;
  hideRepeats();
}

/** What is typed next must not act as commands on a rejected sample, so typing goes on in the next one. */
function skipRejected() {
  if (shown.id === carriedFrom) return;
  const column = carried;
  carried = null;
  stepOn(lastStep(), column);
}

function lastStep() {
  const [from, to] = [carriedFrom, shown.id].map((id) => cards().findIndex((card) => card.id === id));
  return from > to || (from < 0 && to === cards().length - 1 && to > 0) ? -1 : 1;
}

function focusField(name) {
  const first = [...shown.rows.values()][0];
  const wanted = shown.rows.get(name) ?? first;
  const row =
    wanted.column.caption && !wanted.seen && ["caption", "captions"].includes(wanted.column.name) ? first : wanted;
  carried = null;
  enter(inputsOf(row)[0]);
}

/** Starts typing in the open sample's caption. With `fromGrid`, leaving the field also closes the sample. */
export function startTyping({ fromGrid = false } = {}) {
  cameFromGrid = fromGrid;
  if (shown.rows.size) focusField("");
  else if (sampleOf(shown.id) === undefined) holdKeys(settled().then(() => shown.rows.size && focusField("")));
}

/** The facts below are those of the page's version. What the fields hold is taken out. */
export function hideRepeats() {
  const isEditable = (element) => shown.rows.has(element.dataset.column);
  for (const element of facts.querySelectorAll("[data-column]")) {
    element.hidden = isEditable(element);
    if (element.matches("dd")) element.previousElementSibling.hidden = element.hidden;
  }
  for (const list of facts.querySelectorAll("dl")) {
    list.hidden = list.previousElementSibling.hidden = [...list.children].every((child) => child.hidden);
  }
  facts.classList.toggle("with-fields", shown.rows.size > 0);
}

addEventListener("beforeunload", (event) => hasTypedText() && event.preventDefault());
