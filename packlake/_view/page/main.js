// Draws the page from its address whenever that changes, and routes the keys.

import { copyAsPython, showBoxes, showControls, showLake, turnPage } from "./controls.js";
import { byId, fill, make } from "./dom.js";
import { moveFocus, showFailure, showResults } from "./grid.js";
import { showChips, showHistograms } from "./histograms.js";
import { runHooks } from "./hooks.js";
import { showNotice } from "./notice.js";
import { detailActionFor, showDetail } from "./sample/detail.js";
import { moreLike, showSimilar } from "./similar.js";
import { address, channel, go, pageAddress, pinVersion, queryFields, readState } from "./state.js";

const [askLake, askPage, askHistograms] = [channel(), channel(), channel()];
const drawn = {};
let turns = 0;

/** Whether this answer is not yet on the page. It counts as drawn from now on. */
const isNew = (part, answer) => drawn[part] !== answer && ((drawn[part] = answer), true);

async function draw() {
  const turn = ++turns;
  let state = readState();
  document.body.classList.add("busy");
  showBoxes(state);
  await Promise.all(runHooks("beforeDrawing", state));
  if (turn !== turns) return;
  state = readState();
  let lake, page, failure;
  try {
    const isShown = state.version !== undefined && state.version === drawn.version;
    lake = isShown ? drawn.lake : await askLake(address("/lake", { version: state.version }));
    if (lake.edit) drawn.editing ??= await import("./edit/main.js");
    if (turn !== turns) return;
    if (!isShown) pinVersion(lake);
    state = readState();
    drawn.version = state.version;
    if (isNew("lake", lake)) showLake(lake);
    showNotice(lake);
    showChips(state, lake.columns);
    showSimilar(state, lake);
    page = await askPage(pageAddress(state, lake.version));
  } catch (error) {
    failure = error.message;
  }
  if (turn !== turns) return;
  if (state.edge && page?.samples?.length) {
    go({ edge: null, id: page.samples.at(state.edge === "last" ? -1 : 0).id }, { replace: true });
    return;
  }
  document.body.classList.remove("busy");
  showError(failure);
  if (failure) clearResults(lake);
  else if (isNew("page", page)) showResults(page, lake.version);
  showControls(state, lake, page ?? null);
  showDetail(lake ? state : {}, lake?.version, page);
  if (lake) runHooks("drawn", state, lake, page);
  const unsorted = { ...queryFields(state), sort: null, descending: null };
  if (page) drawHistograms(address("/histograms", { version: lake.version, ...unsorted }), state, turn);
}

/** After an error, nothing stays that was the answer to something else. */
function clearResults(lake) {
  drawn.page = drawn.histograms = null;
  showFailure();
  fill(byId("histograms")).classList.remove("stale");
  byId("columns").open = true;
  if (lake) return;
  drawn.lake = drawn.version = null;
  showNotice(null);
}

/** Draws the histograms. They are asked for after the samples, which are what people wait for. */
async function drawHistograms(url, state, turn) {
  const panel = byId("histograms");
  panel.classList.add("stale");
  const answer = await askHistograms(url).catch((error) => error);
  if (turn !== turns) return;
  panel.classList.remove("stale");
  if (!isNew("histograms", answer)) return;
  if (answer instanceof Error) panel.textContent = `There are no histograms. ${answer.message}`;
  else showHistograms(answer.histograms, state);
  if (!answer.histograms?.length) byId("columns").open = true;
}

/** A message may end in a line of SQL, and one of carets under the place. */
function showError(message = "") {
  const [, text, marked] = /^(.*?)(?:\n( {2}[^\n]*\n +\^+))?$/s.exec(message);
  fill(byId("error"), text, marked && make("pre", {}, marked)).hidden = !message;
}

function actionFor(event) {
  const { key, target } = event;
  if (target.matches("textarea, select, [contenteditable], input:not([type=checkbox], [type=range])")) return null;
  if (target.matches("[type=range]") && /^(Arrow|Page|Home|End)/.test(key)) return null;
  if (target.matches("[type=checkbox]") && key === " ") return null;
  if (document.querySelector("dialog[open]:not(#detail)")) return null;
  const inDetail = byId("detail").open;
  const id = inDetail ? readState().id : target.closest(".tile")?.dataset.id;
  const hooked = runHooks("key", event, { id, inDetail }).find(Boolean);
  // Some keyboards have their brackets behind AltGr or Option.
  const held = event.metaKey || (event.ctrlKey && !event.altKey) || (event.altKey && !"[]".includes(key));
  if (hooked || held) return hooked;
  if (key === "m") return moreLike(id);
  if (inDetail) return detailActionFor(event);
  const amongTiles = !target.closest("aside") && document.querySelector(".tile");
  if (key.startsWith("Arrow")) return amongTiles && (() => moveFocus(key));
  return {
    "/": () => byId("sql").focus(),
    s: () => byId("search").select(),
    "?": () => byId("keys").showModal(),
    "[": () => turnPage(-1),
    "]": () => turnPage(1),
    c: copyAsPython,
  }[key];
}

addEventListener("keydown", (event) => {
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("popstate", draw);
draw();
