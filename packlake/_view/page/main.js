// Draws the page from its address whenever that changes, and routes the keys.

import { copyAsPython, showControls, showLake, showSql, turnPage } from "./controls.js";
import { showDetail, stepSample } from "./detail.js";
import { byId } from "./dom.js";
import { moveFocus, showFailure, showResults } from "./grid.js";
import { showChips, showHistograms } from "./histograms.js";
import { runHooks } from "./hooks.js";
import { address, channel, go, queryFields, readState } from "./state.js";

const [askLake, askPage, askHistograms] = [channel(), channel(), channel()];
const drawn = {};
let turns = 0;

/** Whether this answer is not yet on the page. It counts as drawn from now on. */
const isNew = (part, answer) => drawn[part] !== answer && (drawn[part] = answer);

async function draw() {
  const turn = ++turns;
  const state = readState();
  const { sql, filters, epoch } = state;
  document.body.classList.add("busy");
  showSql(state);
  let lake, page, failure;
  try {
    lake = await askLake(address("/lake", { version: state.version }));
    if (lake.edit) await import("./edit/main.js");
    if (turn !== turns) return;
    if (isNew("lake", lake)) showLake(lake);
    showChips(state, lake.columns);
    const version = lake.version;
    page = await askPage(address("/page", { version, ...queryFields(state), page: state.page, epoch }));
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
  if (isNew("page", page)) showResults(page, lake.version);
  else if (failure) showFailure();
  if (!lake) return;
  if (page?.rows) showChips({ filters: [] }); // they filter samples only
  showControls(state, lake, page ?? null);
  showDetail(state, lake.version, page);
  runHooks("drawn", state, lake, page);
  if (page) drawHistograms(address("/histograms", { version: lake.version, sql, filters }), state, turn);
}

/** After the samples, which are what people wait for. */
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

function showError(message) {
  byId("error").textContent = message ?? "";
  byId("error").hidden = !message;
  document.body.classList.toggle("failed", Boolean(message));
}

function actionFor(event) {
  const { key, target } = event;
  if (target.matches("textarea, select, video, [contenteditable], input:not([type=checkbox])")) return null;
  if (document.querySelector("dialog[open]:not(#detail)")) return null;
  const inDetail = byId("detail").open;
  const id = inDetail ? readState().id : target.closest(".tile")?.dataset.id;
  const hooked = runHooks("key", event, { id, inDetail }).find(Boolean);
  // Some keyboards have their brackets behind AltGr or Option.
  const held = event.metaKey || (event.ctrlKey && !event.altKey) || (event.altKey && !"[]".includes(key));
  if (hooked || held) return hooked;
  if (inDetail) return { ArrowLeft: () => stepSample(-1), ArrowRight: () => stepSample(1) }[key];
  const amongTiles = !target.closest("aside") && document.querySelector(".tile");
  if (key.startsWith("Arrow")) return amongTiles && (() => moveFocus(key));
  return {
    "/": () => byId("sql").focus(),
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
