// One sample: its blobs, all its captions and columns, and what a recipe makes of it.

import { byId, counted, fill, make, number, valueOrNull } from "../dom.js";
import { focusSample } from "../grid.js";
import { runHooks } from "../hooks.js";
import { blobAddress, broken, picture, shapeOf, thumbnail, useFields } from "../pictures.js";
import { moreLikeButtons } from "../similar.js";
import { address, ask, go, readState } from "../state.js";
import { clearStage, showBlob, stageActionFor } from "./stage.js";
import { resetZoom } from "./zoom.js";

const dialog = byId("detail");
const facts = byId("facts");
/** The answers for the open sample's neighbours, by address, so that a step to either need not wait. */
let ahead = new Map();
let shown = {};
/** The column and place of the blob that was last chosen, which the next sample opens with too. */
let chosenBlob = {};
/** What the stage was last given, so that another version with the same blobs leaves it alone. */
let staged = null;

dialog.addEventListener("close", () => dialog.open || (readState().id !== undefined && go({ id: null })));
byId("previous-sample").addEventListener("click", () => stepSample(-1));
byId("next-sample").addEventListener("click", () => stepSample(1));

/** Opens the sample that the state names, or closes the open one. `page` is the grid's answer, if there is one. */
export async function showDetail({ id, epoch }, version, page) {
  if (id === undefined) {
    if (dialog.open) dialog.close();
    clearStage();
    if (shown.id !== undefined) focusSample(shown.id);
    [shown, ahead] = [{}, new Map()];
    return;
  }
  const url = address("/sample", { version, id, epoch });
  const at = page?.samples?.findIndex((card) => card.id === id) ?? -1;
  const same = shown.url === url && dialog.open;
  const sameSample = shown.id === id && dialog.open;
  shown = { url, id, epoch, version, page, at };
  byId("detail-id").textContent = byId("detail-id").title = id;
  byId("detail-place").textContent = at < 0 ? "" : `${number(page.first + at + 1)} of ${number(page.count)}`;
  byId("previous-sample").disabled = at < 0 || page.first + at === 0;
  byId("next-sample").disabled = at < 0 || page.first + at + 1 === page.count;
  if (same) return;
  if (!sameSample) empty(); // nothing of the last sample may stand under this one's name
  if (!dialog.open) dialog.showModal();
  dialog.classList.add("loading");
  const sample = await (ahead.get(url) ?? ask(url)).catch((error) => error);
  if (shown.url !== url) return;
  dialog.classList.remove("loading");
  if (sample instanceof Error) {
    empty();
    fill(byId("stage"), broken(sample.message));
  } else render(sample, { version, id }, epoch ?? 0, page?.samples?.[at]?.computed ?? []);
  if (!sameSample) facts.scrollTo(0, 0);
  fetchAhead(at < 0 ? [] : [page.samples[at + 1], page.samples[at - 1]].filter(Boolean), version, epoch);
}

/** Asks for the open sample again, since its recipe has been read anew. */
export function reloadDetail() {
  ahead = new Map();
  shown.url = null;
  return shown.id === undefined ? null : showDetail(shown, shown.version, shown.page);
}

function fetchAhead(cards, version, epoch) {
  ahead = new Map();
  for (const card of cards) {
    const url = address("/sample", { version, id: card.id, epoch });
    ahead.set(url, ask(url));
    ahead.get(url).catch(() => ahead.delete(url));
    if (card.kind === "image")
      new Image().src = blobAddress("/picture", { version, id: card.id }, card, { size: "large" });
  }
}

/** The function that a key runs while a sample is open, if any. */
export function detailActionFor(event) {
  const scroll = (top) => () => facts.scrollBy(0, top);
  return (
    stageActionFor(event) ??
    {
      ArrowLeft: () => stepSample(-1),
      ArrowRight: () => stepSample(1),
      ArrowUp: scroll(-60),
      ArrowDown: scroll(60),
      PageUp: scroll(40 - facts.clientHeight),
      PageDown: scroll(facts.clientHeight - 40),
      Home: scroll(-facts.scrollHeight),
      End: scroll(facts.scrollHeight),
    }[event.key]
  );
}

/** Past either end of the page it turns the page; `edge` then says which of its samples to open. */
export function stepSample(step) {
  const { page, at } = shown;
  if (!(at >= 0)) return;
  const next = page.samples[at + step];
  if (next) go({ id: next.id }, { replace: true });
  else if (page.page + step >= 1 && page.page + step <= page.pages) {
    go({ page: page.page + step, edge: step > 0 ? "first" : "last" }, { replace: true });
  }
}

function empty() {
  staged = null;
  resetZoom();
  clearStage();
  fill(facts);
  fill(byId("blobs")).hidden = true;
}

function render(sample, place, epoch, computed) {
  const { blobs, captions, columns, recipe } = sample;
  const media = blobs.find((blob) => blob.column === "media");
  const uses = (recipe?.uses ?? []).map((shownUse, at) => ({ ...shownUse, number: at, epoch }));
  const isChosen = (blob) => blob.column === chosenBlob.column && blob.at === chosenBlob.at;
  let use = uses[0];
  const select = (blob = blobs.find(isChosen) ?? media) => {
    blobButtons.forEach((button, at) => (button.ariaPressed = blobs[at] === blob));
    useButtons.forEach((button, at) => (button.ariaPressed = uses[at] === use));
    const same = JSON.stringify([blob, media, { ...use, caption: null }]);
    if (same !== staged) showBlob({ place, blob, media, use, segmentSeconds: sample.segment_seconds });
    staged = same;
  };
  const blobButtons = blobs.map((blob) => {
    const name = blob.at === null ? blob.column : `${blob.column} ${blob.at + 1}`;
    const frame = make("div.frame", {}, blobs.length > 1 && thumbnail(place, blob));
    return make("button", { title: name, onclick: () => select((chosenBlob = blob)) }, frame, name);
  });
  const useButtons = uses.map((shownUse) => {
    const result = (title, more) =>
      picture(blobAddress("/picture", place, media, { ...useFields(shownUse), size: "sharp", ...more }), { title });
    const further = shownUse.columns.map(({ key, at, mode }) => result(`${key}, in mode ${mode}`, { key, nth: at }));
    const onclick = () => {
      use = shownUse;
      select();
    };
    return make(
      "button.use",
      { onclick },
      !media.error && make("div", {}, result("pixels"), further),
      describeUse(shownUse),
    );
  });
  fill(byId("blobs"), blobButtons).hidden = blobs.length < 2;
  const paragraph = (text) => make("p", { dir: "auto" }, valueOrNull(text));
  const texts = ([name, items]) => make("section", { "data-column": name }, heading(name), items.map(paragraph));
  fill(
    facts,
    captions.length ? captions.map(texts) : [heading("caption"), make("p.faint", {}, "None")],
    make("div.more-like", {}, moreLikeButtons(place.id)),
    recipe && make("div.recipe", {}, heading(`In epoch ${epoch} of the recipe`), useButtons, fate(recipe)),
    list("Computed for this view", computed),
    list(
      "Columns",
      columns.filter(([, , builtIn]) => !builtIn),
    ),
    list(
      "Built in",
      columns.filter(([, value, builtIn]) => builtIn && value !== null),
    ),
  );
  select();
  runHooks("detail", sample);
}

const heading = (text) => make("h3", {}, text);

function list(title, pairs) {
  const pair = ([name, value]) => [make("dt", {}, name), make("dd", { "data-column": name }, valueOrNull(value))];
  return pairs.length > 0 && [heading(title), make("dl", {}, pairs.map(pair))];
}

function describeUse(use) {
  const resized = `${use.resized_width}×${use.resized_height}`;
  const [left, top] = use.bars?.inside ?? [use.left, use.top];
  const where = `at ${left}, ${top} of ${resized}${use.bars ? ", with bars" : ""}${use.flipped ? ", flipped" : ""}`;
  const frames = `frames ${use.start_frame} to ${use.last_frame}`;
  const when =
    use.last_frame >= 0 && `${frames}, from ${use.start_seconds.toFixed(2)} s, at ${+use.fps.toFixed(2)} fps`;
  return make(
    "span",
    {},
    make("b", {}, shapeOf(use)),
    [where, when].map((text) => text && make("span.faint", {}, text)),
    use.caption ? make("span", { dir: "auto" }, use.caption) : make("span.faint", {}, "(empty caption)"),
  );
}

function fate({ uses, count, reason }) {
  if (reason) return make("p", {}, `Left out: ${reason}.`);
  return count > uses.length && make("p.faint", {}, `and ${counted(count - uses.length, "more use")}`);
}
