// The line that says what is saved, and the messages about clashes.

import { byId, counted, fill, make } from "../dom.js";
import { difference } from "./difference.js";
import { listeners, sampleOf, setValue, edit, settled, store, unsavedCount } from "./store.js";
import { view } from "./view.js";
import { keyButton } from "./widgets.js";

const SHOWN_CLASHES = 3;
const NOTE_MS = 4000;
const messages = make("div.messages", { "aria-live": "polite" });
const note = make("p.toast", { hidden: "" });
const trouble = make("p.trouble", { role: "alert", hidden: "" });
const clashes = make("div");
const lines = [];
let open = [];
let noteTimer;
let isTyping = false;

// Under a modal dialog nothing can be seen or clicked, so the messages move into the one on top.
const placeMessages = () => ([...document.querySelectorAll("dialog[open]")].at(-1) ?? document.body).append(messages);
new MutationObserver(placeMessages).observe(document.body, { subtree: true, attributeFilter: ["open"] });
fill(messages, note, trouble, clashes);
placeMessages();

export const saveNow = () => settled({ saved: true }).catch(() => {});

/** Makes one more element that says what is saved. */
export function statusLine() {
  lines.push(make("button.saved", { title: "Save now (Ctrl-S)", onclick: saveNow }));
  showStatus();
  return lines.at(-1);
}

/** Text that is still in its field counts as one more edit that is not saved. */
export function noteTyping(now) {
  if (now === isTyping) return;
  isTyping = now;
  showStatus();
}

function showStatus() {
  const count = unsavedCount() + store.elsewhere + isTyping;
  for (const line of lines) {
    line.hidden = !count && !store.columns.length; // until the server has answered
    line.dataset.state = !count ? "saved" : store.trouble ? "failed" : "unsaved";
    line.textContent = count ? `${counted(count, "edit")} not saved${store.trouble ? "" : " yet"}` : "All saved";
  }
  trouble.hidden = !store.trouble || view.isOld;
  const text = count ? `Not saved, and kept in this tab. ${store.trouble}` : store.trouble;
  if (trouble.textContent !== text) trouble.textContent = text;
}

/** A few words that go away by themselves. */
export function say(text) {
  fill(note, text).hidden = false;
  clearTimeout(noteTimer);
  noteTimer = setTimeout(() => (note.hidden = true), NOTE_MS);
}

function noteOutcome({ title, actions, version }, outcome) {
  if (!outcome.refusal && !outcome.clashed) return;
  const [action] = actions;
  const typed = action.kind === "set" ? action.value : undefined;
  open.push({ title, version, typed, ...outcome });
  showClashes();
}

/** The one value of a message that can still be set, if it is about just one. */
const choiceIn = ({ clashed, clashes: [first] }) => (clashed === 1 && first.column ? first : null);

function showClashes() {
  const [first] = open;
  if (!first) return fill(clashes);
  const { title, refusal, changed, clashed, typed } = first;
  const choice = choiceIn(first);
  const row = ({ id, reason }) => make("li", {}, make("b", {}, id), `: ${reason}`);
  const heading = changed
    ? `${title}: ${counted(changed, "sample")} changed, ${clashed} left as they are`
    : `Not done: ${title}`;
  const shown = (cell) => cell?.join("\n") ?? "";
  const [theirs, yours] = choice ? difference(shown(choice.theirs), shown(choice.yours)) : [];
  const body = make(
    "div.clash",
    { role: "alert" },
    make("h3", {}, heading),
    refusal && make("p", {}, refusal),
    make("ul", {}, first.clashes.slice(0, SHOWN_CLASHES).map(row)),
    clashed > SHOWN_CLASHES && make("p.faint", {}, `and ${counted(clashed - SHOWN_CLASHES, "other")}`),
    choice &&
      make("dl", {}, make("dt", {}, "Theirs"), make("dd", {}, theirs), make("dt", {}, "Yours"), make("dd", {}, yours)),
    !choice && typed && make("dl", {}, make("dt", {}, "You typed"), make("dd", {}, shown(typed))),
    make(
      "div.buttons",
      {},
      open.length > 1 && make("span.faint", {}, `1 of ${open.length}`),
      choice && keyButton("Use yours", "Alt+Y", useYours),
      keyButton(choice ? "Keep theirs" : "Close", "Alt+K", dismiss),
    ),
  );
  return fill(clashes, body);
}

function dismiss() {
  open.shift();
  showClashes();
}

function useYours() {
  const { id, column, theirs, yours } = choiceIn(open[0]);
  const action = { kind: "set", id, column, seen: theirs, value: yours };
  if (sampleOf(id)) setValue(id, column, theirs, yours);
  else edit(`Edit ${column} of ${id}`, [action], new Map(), { id });
  dismiss();
}

/** The function that a key runs on the message in view, if any. While typing, the keys need Alt. */
export function messageActionFor({ key, code, altKey }) {
  const letter = altKey && !/^[a-z]$/.test(key) ? code.slice(3).toLowerCase() : key;
  return open.length && { k: dismiss, y: choiceIn(open[0]) && useYours }[letter];
}

listeners.status.push(showStatus);
listeners.outcome.push(noteOutcome);
byId("detail-actions").append(statusLine());
