// Completing the caption tag at the caret from those that the lake has, the commonest first.

import { fill, make, number } from "../dom.js";
import { post, store } from "./store.js";

const SHOWN = 8;
const STALE_MS = 60_000;
const USUAL = ["caption", "captions"];
const list = make("div.completions", { id: "completions", role: "listbox" });
/** By column: `tags` from the lake as [tag, count, tag in lower case], and those `typed` here since. */
const known = new Map();
let offer = null;

function tagsOf(column) {
  const key = USUAL.includes(column) ? null : column;
  if (!known.has(key)) known.set(key, { tags: [], typed: new Map(), asked: -Infinity });
  const columnTags = known.get(key);
  if (columnTags.version !== store.newest && performance.now() - columnTags.asked > (columnTags.slow ? STALE_MS : 0)) {
    Object.assign(columnTags, { version: store.newest, asked: performance.now() });
    const take = ({ tags }) => {
      columnTags.slow = performance.now() - columnTags.asked > 1000;
      columnTags.tags = tags.map(([tag, count]) => [tag, count, tag.toLowerCase()]);
      if (columnTags.wanted === document.activeElement) columnTags.wanted.dispatchEvent(new Event("tags"));
    };
    post("tags", { column: key }).then(take, () => (columnTags.slow = true));
  }
  return columnTags;
}

export const loadTags = (column) => void tagsOf(column);

/** Offers the tags of a text that has just been saved from now on. */
export function learnTags(column, text) {
  for (const tag of text.split(",").map((part) => part.trim())) {
    if (tag && tag.length <= 60) tagsOf(column).typed.set(tag, [tag, null, tag.toLowerCase()]);
  }
}

function matches(column, typed, present) {
  const { tags, typed: learned } = tagsOf(column);
  const [starting, inside] = [new Map(), new Map()];
  for (const [tag, count, lower] of [...tags, ...learned.values()]) {
    const at = lower.indexOf(typed);
    if (at < 0 || present.has(tag) || starting.has(tag) || inside.has(tag)) continue;
    if (!at) starting.set(tag, count);
    else if (inside.size < SHOWN && /[\s_(-]/.test(lower[at - 1])) inside.set(tag, count);
    if (starting.size === SHOWN) break;
  }
  return [...starting, ...inside].slice(0, SHOWN);
}

function close() {
  offer?.field.removeAttribute("aria-activedescendant");
  offer = null;
  list.remove();
}

function show(field, column, evenIfEmpty) {
  const { value, selectionStart: caret } = field;
  const start = caret - /[^,|\n]*$/.exec(value.slice(Math.max(0, caret - 200), caret))[0].trimStart().length;
  const typed = value.slice(start, caret).toLowerCase();
  const isAtEnd = /^\s*(,|\||\n|$)/.test(value.slice(caret));
  const present = new Set(value.split(",").map((tag) => tag.trim()));
  const found = isAtEnd && (typed || evenIfEmpty) ? matches(column, typed, present) : [];
  close();
  tagsOf(column).wanted = typed ? field : null;
  // A tag that is typed in full is not to be turned into a longer one by the Tab that leaves the field.
  const isWhole = tagsOf(column).tags.some(([, , lower]) => lower === typed);
  if (!found.length) return;
  offer = { field, start, caret, found, at: isWhole ? -1 : 0, chosen: false };
  field.after(list);
  draw();
  list.scrollIntoView({ block: "nearest" });
}

function draw() {
  const option = ([tag, count], at) => {
    const onpointerdown = (event) => {
      event.preventDefault();
      accept(at);
    };
    const attributes = { id: `completion-${at}`, role: "option", "aria-selected": at === offer.at, onpointerdown };
    const key = at === offer.at && make("kbd", {}, "Tab");
    return make("div", attributes, make("span", {}, tag), key, count && make("span.faint", {}, number(count)));
  };
  fill(list, offer.found.map(option));
  offer.field.setAttribute("aria-activedescendant", `completion-${offer.at}`);
}

function accept(at) {
  const { field, start, caret, found } = offer;
  field.setSelectionRange(start, caret);
  document.execCommand("insertText", false, found[at][0]); // unlike setRangeText, Ctrl-Z in the field takes this back
  close();
}

function onKey(event, field, column) {
  const { key } = event;
  const step = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (event.isComposing || event.altKey || event.shiftKey) return;
  if (offer?.field !== field || offer.caret !== field.selectionStart) {
    close();
    if (!(key === "ArrowDown" && field.matches("input")) && !(key === " " && event.ctrlKey)) return;
    show(field, column, true);
  } else if (step) {
    Object.assign(offer, {
      at: (Math.max(offer.at, step > 0 ? -1 : 0) + step + offer.found.length) % offer.found.length,
      chosen: true,
    });
    draw();
  } else if ((key === "Tab" && offer.at >= 0) || (key === "Enter" && offer.chosen)) accept(offer.at);
  else if (key === "Escape") close();
  else return void (key.length > 1 && close());
  event.preventDefault();
  event.stopImmediatePropagation();
}

/** Call it before adding other listeners for keys. `columnOf` gives the column, or undefined while none is wanted. */
export function addCompletion(field, columnOf) {
  const ifWanted = (listener) => (event) => columnOf() !== undefined && listener(event, columnOf());
  field.setAttribute("aria-autocomplete", "list");
  field.addEventListener(
    "focus",
    ifWanted((_, column) => loadTags(column)),
  );
  field.addEventListener("blur", close);
  for (const name of ["input", "tags"])
    field.addEventListener(
      name,
      ifWanted((_, column) => show(field, column, false)),
    );
  field.addEventListener(
    "keydown",
    ifWanted((event, column) => onKey(event, field, column)),
  );
}
