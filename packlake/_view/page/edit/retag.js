// Adding, removing and replacing tags or text in many samples, after the count and examples.

import { counted, fill, make, number } from "../dom.js";
import { addCompletion } from "./completion.js";
import { difference } from "./difference.js";
import { say } from "./status.js";
import { asSamples, edit, idsInView, post, settled, store } from "./store.js";
import { hints, keyButton, makeDialog } from "./widgets.js";

const TYPING_MS = 150;
const input = (name) => make("input", { name, autocomplete: "off", spellcheck: false, dir: "auto" });
const [add, remove, old, fresh] = ["add", "remove", "old", "new"].map(input);
const [first, text] = ["first", "text"].map((name) => make("input", { name, type: "checkbox" }));
const column = make("select", { name: "column", "aria-label": "Column" });
const heading = make("h2");
const preview = make("div.preview", { role: "status" });
const apply = keyButton("Apply", "Enter", submit, ".primary");
const labelled = (label, field) => make("label", {}, make("span", {}, label), make("div.field", {}, field));
const form = make(
  "div.form",
  { oninput: () => changed() },
  [labelled("Add", add), labelled("Remove", remove), labelled("Replace", old), labelled("with", fresh)],
  make(
    "div.options",
    {},
    make("label", {}, first, "Add in front"),
    make("label", {}, text, "Any text, not whole tags"),
    column,
  ),
);
const footer = make("div.buttons", {}, hints(["Tab", "complete, or next field"], ["↓", "common tags"]), apply);
const dialog = makeDialog("retag", heading, form, preview, footer);
let [target, timer, stopper, shown] = [];

for (const field of [add, remove, old, fresh])
  addCompletion(field, () => (text.checked ? undefined : column.value || null));
dialog.addEventListener("close", () => stopper?.abort());
dialog.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing || event.target.matches("button")) return;
  event.preventDefault();
  submit();
});

/** `samples` says which, as the server takes it, and `words` says so to people. */
export function openRetag(samples, words) {
  target = samples;
  heading.textContent = `Change tags in ${words}`;
  const chosen = column.value;
  const others = store.columns
    .filter((editable) => editable.text)
    .map(({ name }) => make("option", { value: name }, `In ${name}`));
  fill(column, make("option", { value: "" }, "In caption and captions"), others).value = chosen;
  if (column.selectedIndex < 0) column.value = "";
  for (const field of [add, remove, old, fresh]) field.value = "";
  dialog.showModal();
  add.focus();
  changed();
}

function changed() {
  stopper?.abort();
  clearTimeout(timer);
  shown = null;
  apply.disabled = true;
  const isEmpty = ![add, remove, old].some(({ value }) => (text.checked ? value : value.replace(/[\s,]/g, "")));
  preview.classList.toggle("stale", !isEmpty);
  if (isEmpty) fill(preview, make("p.faint", {}, "Type a tag to see what would change. Commas separate several."));
  else timer = setTimeout(look, TYPING_MS);
}

/** Examples come first, since counting a million captions takes seconds. */
async function look() {
  const { signal } = (stopper = new AbortController());
  const replace = old.value ? { [old.value]: fresh.value } : null;
  const change = { add: add.value, remove: remove.value, replace, first: first.checked, text: text.checked };
  const action = { kind: "retag", ...target, ...change, column: column.value || null };
  try {
    await settled({ saved: true });
    let answer = await post("preview", { action, ids: idsInView() }, signal);
    if (!answer.complete) {
      show(answer);
      answer = await post("preview", { action, ids: idsInView(), count: true }, signal);
    }
    if (signal.aborted) return;
    show(answer);
    shown = answer.changed ? { action, answer } : null;
    apply.disabled = !shown;
  } catch (error) {
    if (!signal.aborted) fill(preview, make("p.trouble", {}, error.message)).classList.remove("stale");
  }
}

function show({ matched, changed: count, complete, examples }) {
  const example = ([id, name, ...values]) => {
    const [before, after] = difference(...values.map((value) => [value ?? []].flat().join("\n")));
    return make(
      "li",
      {},
      make("span.faint", {}, `${id} · ${name}`),
      make("p", { dir: "auto" }, before),
      make("p", { dir: "auto" }, after),
    );
  };
  const isSought = !text.checked && (remove.value || old.value);
  fill(
    preview,
    make("h3", {}, complete ? `${number(count)} of ${counted(matched, "sample")} will change` : "Counting…"),
    !count &&
      isSought &&
      make("p.faint", {}, "A tag matches as a whole, between commas. For a part of one, tick “Any text”."),
    make("ul", {}, examples.map(example)),
  ).classList.remove("stale");
}

/** Nothing is applied whose count has not been on show. */
function submit() {
  if (!shown) return;
  const { action, answer } = shown;
  const title = `Change tags in ${counted(answer.changed, "sample")}`;
  shown = null;
  dialog.close();
  edit(title, [action], asSamples(answer.samples), {});
  say(`Tags changed in ${counted(answer.changed, "sample")}. u undoes it.`);
}
