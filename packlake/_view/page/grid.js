// A page of thumbnails, or the table that SQL without an id gives.

import { byId, clamp, clock, counted, fill, make, number, valueOrNull } from "./dom.js";
import { cropOver, extentOf, placed, shapeOf, stopLoading, thumbnail } from "./pictures.js";
import { isRanked, withClusterHeadings } from "./similar.js";
import { addressWith, go, narrow, readState } from "./state.js";

const TABLE_NOTE = " · to see samples, select their id";
const results = byId("results");
/** The pictures on show, by their sample and its bytes. Another version of the same page takes them over. */
let pictures = new Map();
let shownView = null;

/** Shows a page's answer. Another version of the same view keeps the scroll position, the focus and the pictures. */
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
  if (!stays || focused < 0) return;
  focus(tiles.find((tile) => tile.dataset.id === focusedId) ?? tiles[focused] ?? tiles.at(-1));
}

/** Empties the grid after an error. */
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
    return makeTile(sample, pictures.get(key));
  });
  tiles[0].tabIndex = 0;
  const next = page < pages && make("button.more", { onclick: () => go({ page: page + 1 }) }, "Next page");
  return [make("div.grid", {}, withClusterHeadings(samples, tiles)), next];
}

function makeTile(card, picture) {
  const { id, caption } = card;
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go({ id });
  };
  const sort = isRanked(readState()) ? "similarity" : readState().sort;
  const frame = make(
    "div.frame",
    {},
    picture,
    card.kind === "video" && make("span.badge", {}, `▶ ${clock(card.duration ?? 0)}`),
    card.width && make("span.badge.size"),
    card.sorted_by !== null && make("span.badge.upper", { title: `${sort}: ${card.sorted_by}` }, card.sorted_by),
  );
  const element = make(
    "a.tile",
    { href: addressWith({ id }), title: id, "data-id": id, tabindex: -1, onclick },
    frame,
    make(caption ? "p" : "p.faint.name", { dir: "auto" }, caption || id),
  );
  showRecipeOn(element, card);
  return element;
}

/** Lays out a tile for what a recipe makes of its sample: a crop, or the reason that it has none. */
function showRecipeOn(element, card) {
  const { width, height, recipe } = card;
  const [use, frame] = [recipe?.uses[0], element.firstChild];
  for (const earlier of element.querySelectorAll(".crop, .fate, .reason")) earlier.remove();
  placed(frame.firstChild, width ? card : { width: 1, height: 1 }, use);
  if (use) frame.firstChild.after(cropOver(card, use));
  if (width) fill(frame.querySelector(".size"), `${width}×${height}`, use && ` → ${shapeOf(use)}`);
  if (recipe?.reason) {
    frame.append(make("span.badge.fate", {}, "left out"));
    element.append(make("p.faint.reason", {}, `Left out: ${recipe.reason}`));
  }
  element.classList.toggle("left-out", Boolean(recipe?.reason));
  const extent = extentOf(card, use);
  const aspect = use?.bars ? extent.width / extent.height : clamp(width / height || 1, 0.5, 2.6);
  element.style.setProperty("--aspect", aspect);
}

/** Draws the recipe's results again from these cards. The tiles stay, and so do their focus and their captions. */
export function showRecipeResults(cards) {
  allTiles().forEach((element, at) => cards[at]?.id === element.dataset.id && showRecipeOn(element, cards[at]));
}

const allTiles = () => [...results.querySelectorAll(".tile")];

/** Only one tile is a stop for Tab; the arrows lead to the others. */
function focus(target) {
  if (!target) return;
  for (const tile of allTiles()) tile.tabIndex = tile === target ? 0 : -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block: "nearest" });
}

export const focusSample = (id) => focus(allTiles().find((tile) => tile.dataset.id === id));

/** Moves the focus to the tile that an arrow key points to. */
export function moveFocus(key) {
  const tiles = allTiles();
  const at = tiles.indexOf(document.activeElement);
  if (at < 0) return focus(tiles.find((tile) => tile.tabIndex === 0));
  const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  if (key === "ArrowLeft" || key === "ArrowRight") return focus(tiles[at + step]);
  const here = tiles[at];
  const beyond = tiles.filter((tile) => (tile.offsetTop - here.offsetTop) * step > 0);
  const row = beyond.filter((tile) => tile.offsetTop === beyond.at(step > 0 ? 0 : -1).offsetTop);
  const distance = (tile) => Math.abs(2 * (tile.offsetLeft - here.offsetLeft) + tile.offsetWidth - here.offsetWidth);
  focus(row.sort((first, second) => distance(first) - distance(second))[0]);
}
