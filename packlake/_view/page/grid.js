// A page of thumbnails, or the table that SQL without an id gives.

import { byId, clock, counted, fill, make, number, valueOrNull } from "./dom.js";
import { runHooks } from "./hooks.js";
import { cropOver, extentOf, placed, shapeOf, stopLoading, thumbnail } from "./pictures.js";
import { isRanked, withClusterHeadings } from "./similar.js";
import { addressWith, go, narrow, readState } from "./state.js";

const TABLE_NOTE = " · to see samples, select their id";
const results = byId("results");
/** The pictures on show, by their sample and its bytes. Another version of the same page takes them over. */
let pictures = new Map();
let shownView = null;

export function showResults(answer, version) {
  const view = addressWith({ version: null, id: null });
  const [stays, top] = [view === shownView, results.scrollTop];
  const focused = allTiles().indexOf(document.activeElement);
  const focusedId = document.activeElement.dataset.id;
  const before = [...results.children];
  shownView = view;
  if (answer.rows) {
    fill(byId("count"), (answer.more ? "The first " : "") + counted(answer.rows.length, "row"), faint(TABLE_NOTE));
    fill(results, table(answer));
  } else {
    const all = counted(answer.total, "sample");
    const chosen = isRanked(readState()) ? " most similar" : readState().clusters ? " typical" : "";
    fill(
      byId("count"),
      chosen || answer.count < answer.total ? [number(answer.count), faint(`${chosen} of ${all}`)] : all,
    );
    fill(results, answer.count ? grid(answer, version, stays ? pictures : new Map()) : nothing(answer));
  }
  before.forEach(stopLoading);
  results.scrollTo(0, stays ? top : 0);
  const tiles = allTiles();
  if (stays && focused >= 0) focus(tiles.find((one) => one.dataset.id === focusedId) ?? tiles[focused] ?? tiles.at(-1));
}

export function showFailure() {
  shownView = null;
  stopLoading(results);
  fill(byId("count"));
  fill(results, empty("Nothing to show", "The message above says why.", make("a", { href: "/" }, "Start over")));
}

const faint = (text) => make("span.faint", {}, text);
const empty = (title, text, action) => make("div.empty", {}, make("h2", {}, title), make("p", {}, text), action);

function nothing({ total }) {
  if (!total) return empty("This version has no samples", "Pick another version, or add some with packlake ingest.");
  const { sql = "" } = readState();
  const hint = /\bcaption\b/i.test(sql)
    ? "Captions may be in other columns than caption. The search box looks in all, as mentions(id, 'cat') does."
    : sql && "A comparison with a missing value is never true; IS NULL finds those.";
  const clear = make(
    "button",
    { onclick: () => narrow({ sql: null, search: null, subset: null, filters: null }) },
    "Show all samples",
  );
  return empty("No sample matches", hint, clear);
}

function table({ columns, numeric, rows }) {
  const row = (tag, cells) =>
    make(
      "tr",
      {},
      cells.map((cell, at) => make(numeric[at] ? `${tag}.number` : tag, {}, cell)),
    );
  const body = rows.map((cells) => row("td", cells.map(valueOrNull)));
  return make("table.result", {}, make("thead", {}, row("th", columns)), make("tbody", {}, body));
}

function grid({ samples, page, pages }, version, kept) {
  pictures = new Map();
  const tiles = samples.map((sample) => {
    const key = JSON.stringify([sample.id, sample.stamp]);
    const known = kept.get(key);
    pictures.set(key, known?.naturalWidth ? known : thumbnail({ version, id: sample.id }, sample));
    return tile(sample, pictures.get(key));
  });
  tiles[0].tabIndex = 0;
  const next = page < pages && make("button.more", { onclick: () => go({ page: page + 1 }) }, "Next page");
  return [make("div.grid", {}, withClusterHeadings(samples, tiles)), next];
}

function tile(sample, picture) {
  const { id, width, height, recipe } = sample;
  const use = recipe?.uses[0];
  const sort = isRanked(readState()) ? "similarity" : readState().sort;
  const frame = make(
    "div.frame",
    {},
    placed(picture, width ? sample : { width: 1, height: 1 }, use),
    use && cropOver(sample, use),
    sample.kind === "video" && make("span.badge", {}, `▶ ${clock(sample.duration ?? 0)}`),
    width && make("span.badge.size", {}, `${width}×${height}`, use && ` → ${shapeOf(use)}`),
    sample.sorted_by !== null && make("span.badge.upper", { title: `${sort}: ${sample.sorted_by}` }, sample.sorted_by),
    recipe?.reason && make("span.badge.fate", {}, "left out"),
  );
  const text = recipe?.reason ? `Left out: ${recipe.reason}` : sample.caption;
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go({ id });
  };
  const extent = extentOf(sample, use);
  const aspect = use?.bars ? extent.width / extent.height : Math.min(Math.max(width / height || 1, 0.5), 2.6);
  const element = make(
    recipe?.reason ? "a.tile.left-out" : "a.tile",
    { href: addressWith({ id }), title: id, "data-id": id, tabindex: -1, "--aspect": aspect, onclick },
    frame,
    make(text ? `p${recipe?.reason ? ".faint" : ""}` : "p.faint.name", { dir: "auto" }, text || id),
  );
  runHooks("tile", element, sample);
  return element;
}

const allTiles = () => [...results.querySelectorAll(".tile")];

/** Only one tile is a stop for Tab; the arrows lead to the others. */
function focus(target) {
  if (!target) return;
  for (const one of allTiles()) one.tabIndex = one === target ? 0 : -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block: "nearest" });
}

export const focusSample = (id) => focus(allTiles().find((one) => one.dataset.id === id));

export function moveFocus(key) {
  const tiles = allTiles();
  const at = tiles.indexOf(document.activeElement);
  if (at < 0) return focus(tiles.find((one) => one.tabIndex === 0));
  const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  if (key === "ArrowLeft" || key === "ArrowRight") return focus(tiles[at + step]);
  const here = tiles[at];
  const beyond = tiles.filter((one) => (one.offsetTop - here.offsetTop) * step > 0);
  const row = beyond.filter((one) => one.offsetTop === beyond.at(step > 0 ? 0 : -1).offsetTop);
  const distance = (one) => Math.abs(2 * (one.offsetLeft - here.offsetLeft) + one.offsetWidth - here.offsetWidth);
  focus(row.sort((first, second) => distance(first) - distance(second))[0]);
}
