// The list of edits, saving a subset, and the question before a large rejection.

import { counted, fill, make } from "../dom.js";
import { messageActionFor, say } from "./status.js";
import { post, settled, takeBack, viewQuery } from "./store.js";
import { marks, refresh, view } from "./view.js";
import { hints, keyButton, makeDialog } from "./widgets.js";

const LISTED = 50;
const edits = make("div.edits", { onkeydown: moveInHistory });
const history = makeDialog(
  "history",
  make("h2", {}, "Edits to this lake"),
  edits,
  hints(["↑ ↓", "choose"], ["Enter", "undo or redo it"]),
);

export function openHistory() {
  fill(edits, make("p.faint", {}, "Reading…"));
  history.showModal();
  showHistory(LISTED, 0);
}

async function showHistory(count, focused) {
  let answer;
  try {
    await settled({ saved: true });
    answer = await post("history", { count });
  } catch (error) {
    fill(edits, make("p.trouble", {}, error.message));
    return;
  }
  const row = ({ title, samples, time_ms: time, undone, last }, at) => {
    const onclick = ({ currentTarget }) => {
      if (currentTarget.classList.contains("stale")) return;
      currentTarget.classList.add("stale");
      takeBack(last, `${undone ? "Redo" : "Undo"}: ${title}`);
      showHistory(count, at);
    };
    const when = new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
    const about = make("span.faint", {}, `${counted(samples, "sample")} · ${when}`);
    return make(
      undone ? "button.undone" : "button",
      { onclick },
      make("span", { title }, title),
      about,
      make("b", {}, undone ? "Redo" : "Undo"),
    );
  };
  const older = answer.more && make("button", { onclick: () => showHistory(count + LISTED, count) }, "Older edits");
  const moved = [...edits.children].indexOf(document.activeElement);
  fill(edits, answer.edits.length ? answer.edits.map(row) : make("p.faint", {}, "There are no edits yet."), older);
  edits.children[moved < 0 ? focused : moved]?.focus();
}

function moveInHistory(event) {
  const next = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  const action = next ? () => event.target[next]?.focus() : messageActionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
}

const name = make("input", { "aria-label": "Name", placeholder: "train-v1", autocomplete: "off", spellcheck: false });
const subsetHeading = make("h2");
const remark = make("p", { role: "status" });
const subsetButtons = make("div.buttons", {}, keyButton("Save", "Enter", saveSubset, ".primary"));
const subset = makeDialog("subset", subsetHeading, make("div.form", {}, name, remark), subsetButtons);
let [ready, replaced] = [];

name.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  saveSubset();
});

/** A whole view is first brought up to date, so that the count in the heading is what gets saved. */
export function openSubset() {
  const marked = marks.count();
  const describe = () => {
    const words = marked
      ? `the ${counted(marked, "marked sample")}`
      : `the ${counted(view.page.count, "sample")} of this view`;
    subsetHeading.textContent = `Save ${words} as a subset`;
  };
  subsetHeading.textContent = "Save as a subset";
  [name.value, replaced] = ["", null];
  fill(remark, "A subset keeps these rows with their captions as they are now.").className = "faint";
  subset.showModal();
  name.focus();
  ready = (marked ? settled({ saved: true }) : refresh()).then(describe);
  ready.catch(showFailure);
}

const showFailure = (error) => (fill(remark, error.message).className = "trouble");

async function saveSubset() {
  const wanted = name.value.trim();
  try {
    await ready;
    const rows = marks.count() ? marks.target() : { query: viewQuery() };
    const answer = await post("subset", { ...rows, name: wanted, replace: replaced === wanted });
    if (answer.taken === undefined) {
      subset.close();
      say(`Saved ${counted(answer.rows, "sample")}. In Python: lake.subset("${wanted}")`);
      if (!marks.count()) await refresh(); // saving has made a version, in which the picker has the subset
    } else {
      replaced = wanted;
      showFailure(new Error(`"${wanted}" already has ${counted(answer.taken, "sample")}. Enter again replaces it.`));
    }
  } catch (error) {
    showFailure(error);
  }
}

const questionHeading = make("h2");
const agree = keyButton("Reject", "Enter", () => (question.close(), agreed()), ".primary");
const explanation = make("p", {}, "Training and later ingests will leave them out. This can be undone.");
const question = makeDialog(
  "question",
  questionHeading,
  make("div.form", {}, explanation),
  make("div.buttons", {}, agree),
);
let agreed;

/** Asks before rejecting more than is on show. `words` say which samples, and `then` rejects them. */
export function askToReject(words, then) {
  questionHeading.textContent = `Reject ${words}?`;
  agreed = then;
  question.showModal();
  agree.focus();
}
