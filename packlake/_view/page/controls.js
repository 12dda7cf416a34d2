// The header and the bar above the grid: SQL, version, order, pages, and "copy as Python".

import { byId, counted, fill, make, number } from "./dom.js";
import { isRanked } from "./similar.js";
import { go, narrow, readState, typedFields } from "./state.js";

const SHUFFLED = "_shuffled";
const sql = byId("sql");
const boxes = [...document.querySelectorAll("[data-field]")];
const shownInBoxes = new Map();
let current = null;
let copiesNext = false;

const on = (id, event, listener) => byId(id).addEventListener(event, listener);
const isColumn = (sort) => Boolean(sort) && sort !== SHUFFLED;
const SUBSET = "subset:";
/** A new text to find pictures by takes the place of a sample to find them by. */
const run = () =>
  narrow(readState().search_by && typedFields().search ? { like: null, like_by: null, clusters: null } : {});
const isUnrun = () => Object.entries(typedFields()).some(([name, text]) => text !== (readState()[name] ?? "").trim());
const markUnrun = () => document.body.classList.toggle("unrun", isUnrun());

function fitSql() {
  sql.style.height = "auto";
  if (sql.value) sql.style.height = `${sql.scrollHeight}px`;
}

on("sql", "input", fitSql);
addEventListener("resize", fitSql);
for (const box of boxes) {
  box.addEventListener("input", markUnrun);
  box.addEventListener("keydown", (event) => {
    if (event.key === "Escape") byId("results").focus();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    run();
  });
}
on("run", "click", run);
on("copy", "click", copyAsPython);
on("version", "change", ({ target }) => {
  const subset = target.value.startsWith(SUBSET) ? target.value.slice(SUBSET.length) : null;
  narrow({ version: target.value, subset });
});
on("sort", "change", ({ target: { value } }) => narrow({ sort: value, descending: isColumn(value) && 1 }));
on("direction", "click", () => narrow({ descending: !readState().descending && 1 }));
on("epoch", "change", ({ target }) => target.reportValidity() && go({ epoch: target.valueAsNumber || null }));
on("page", "change", ({ target }) => turnTo(Math.round(target.valueAsNumber) || 1));
on("previous-page", "click", () => turnPage(-1));
on("next-page", "click", () => turnPage(1));
on("show-keys", "click", () => byId("keys").showModal());
on("show-side", "click", ({ target }) => (target.ariaExpanded = byId("side").classList.toggle("open")));
on("theme", "click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.theme = document.documentElement.dataset.theme = theme === system ? "" : theme;
});
document.documentElement.dataset.theme = localStorage.theme ?? "";

for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").addEventListener("click", () => dialog.close());
  dialog.addEventListener("pointerdown", ({ target }) => target === dialog && dialog.close());
}

function turnTo(wanted) {
  const page = Math.min(Math.max(wanted, 1), current?.pages ?? 1);
  go({ page: page > 1 ? page : null });
}

export const turnPage = (step) => turnTo(Math.min(Number(readState().page) || 1, current?.pages ?? 1) + step);

/** What has been typed is run first, so that the code is that of the boxes and of the rows alike. */
export async function copyAsPython() {
  copiesNext = isUnrun();
  if (copiesNext) return run();
  if (!current) return;
  const dialog = byId("python");
  const code = fill(dialog.querySelector("pre"), current.python);
  const copied = await navigator.clipboard?.writeText(current.python).then(
    () => true,
    () => false,
  );
  byId("python-title").textContent = copied ? "Copied" : "Copy this";
  dialog.showModal();
  if (!copied) getSelection().selectAllChildren(code);
}

/** What has been typed but not run stays, unless the address brings other text. */
export function showBoxes(state) {
  for (const box of boxes) {
    const text = state[box.dataset.field] ?? "";
    if (text !== shownInBoxes.get(box)) shownInBoxes.set(box, (box.value = text));
  }
  fitSql();
  markUnrun();
}

/** Fills in what depends on the lake alone: its name, its versions and subsets, and its columns. */
export function showLake({ root, versions, columns, recipe, subsets }) {
  const name = root.split("/").at(-1);
  document.title = `${name} · packlake`;
  byId("lake-name").textContent = name;
  byId("lake-root").textContent = recipe ? `${root} · with ${recipe.name}` : root;
  const option = ({ version: value, tags, command, changes, time }) => {
    const when = time && new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
    const words = [`Version ${value}`, ...tags, command, when];
    return make("option", { value, title: changes }, words.filter(Boolean).join(" · "));
  };
  const saved = (subset) =>
    make("option", { value: SUBSET + subset.name }, `Subset ${subset.name} · ${counted(subset.rows, "sample")}`);
  fill(
    byId("version"),
    subsets.length > 0 && make("optgroup", { label: "Subsets" }, subsets.map(saved)),
    versions.map(option),
  );
  byId("epoch-control").hidden = !recipe;
  const column = ({ name: text, sql: written, type }) => {
    const onclick = () => {
      sql.setRangeText(written, sql.selectionStart, sql.selectionEnd, "end");
      sql.focus();
      markUnrun();
    };
    const words = [make("span", {}, text), make("span.faint", {}, type)];
    return make("button", { title: "Put it in the SQL", onclick }, words);
  };
  fill(byId("columns").lastChild, columns.map(column));
}

/** `answer` is null after an error, and `lake` is missing if the version cannot be shown. */
export function showControls(state, lake, answer) {
  current = answer;
  if (copiesNext) copyAsPython();
  const isSubset = lake?.subsets.some(({ name, version }) => name === state.subset && version === lake.version);
  byId("version").value = isSubset ? SUBSET + state.subset : (lake?.version ?? "");
  byId("copy").disabled = !answer;
  byId("controls").hidden = Boolean(answer?.rows) || !lake;
  const numbers = (lake?.columns ?? []).filter(({ numeric }) => numeric).map(({ name }) => name);
  const sortable = new Set([...(answer?.computed ?? []), ...numbers]);
  if (isColumn(state.sort)) sortable.add(state.sort);
  fill(
    byId("sort"),
    make(
      "option",
      { value: "" },
      /\border\s+by\b/i.test(state.sql ?? "") ? "In the SQL's order" : isSubset ? "In its order" : "By id",
    ),
    make("option", { value: SHUFFLED }, "Shuffled"),
    [...sortable].map((name) => make("option", { value: name }, `By ${name}`)),
  ).value = state.sort ?? "";
  byId("sort").parentElement.hidden = isRanked(state) || Boolean(state.clusters);
  const direction = byId("direction");
  direction.hidden = !isColumn(state.sort);
  direction.textContent = state.descending ? "↓" : "↑";
  direction.ariaLabel = direction.title = state.descending ? "Highest first" : "Lowest first";
  byId("epoch").value = state.epoch ?? 0;
  const { page = 1, pages = 1 } = answer ?? {};
  byId("pager").hidden = pages < 2;
  byId("page").value = page;
  byId("page").style.setProperty("--digits", String(pages).length);
  byId("pages").textContent = `of ${number(pages)}`;
  byId("previous-page").disabled = page === 1;
  byId("next-page").disabled = page === pages;
}
