// Keeps a recipe's crops, final captions and reasons true while the lake is edited.
//
// An edit hides what the recipe made of its samples. After each commit the server reads the recipe again, since a
// change to one sample can move others too, and the new results take the place of the old ones.

import { byId } from "../dom.js";
import { showRecipeResults } from "../grid.js";
import { hooks } from "../hooks.js";
import { showNotice } from "../notice.js";
import { reloadDetail } from "../sample/detail.js";
import { address, ask, pageAddress, readState } from "../state.js";
import { listeners, mayBeUnsaved, store } from "./store.js";
import { cards, view } from "./view.js";

/** How long the results of samples that were not edited may stay while the recipe is read again. */
const GRACE_MS = 1000;
/** The samples that have been edited since their results were worked out. */
const edited = new Set();
let [lake, openSample, graceTimer] = [null, null, null];
let [isReading, isOverdue] = [false, false];

/** Takes the lake, a card or the open sample. While the recipe has an error, samples have no results to wait for. */
const isBehind = ({ recipe }) => (recipe ? recipe.read_at < store.newest : !lake.recipe.error);

function isOutdated(sample) {
  if (!view.editable) return false;
  if (mayBeUnsaved(sample.id)) edited.add(sample.id);
  return mayBeUnsaved(sample.id) || (isBehind(sample) && (isOverdue || edited.has(sample.id)));
}

function hideOutdated() {
  if (!lake?.recipe) return;
  const outdated = new Set(cards().flatMap((card) => (isOutdated(card) ? [card.id] : [])));
  for (const tile of document.querySelectorAll(".tile")) {
    tile.classList.toggle("outdated", outdated.has(tile.dataset.id));
  }
  byId("detail").classList.toggle("outdated", Boolean(openSample) && isOutdated(openSample));
}

async function readAgain() {
  const shownLake = lake;
  const { recipe, recipe_stamp } = await ask(address("/lake", { version: lake.version }));
  Object.assign(shownLake, { recipe, recipe_stamp });
  if (lake !== shownLake || !view.editable) return;
  showNotice(lake);
  const shownCards = cards();
  const { samples = [] } = await ask(pageAddress(readState(), lake.version));
  if (shownCards !== cards()) return;
  const results = new Map(samples.map(({ id, recipe }) => [id, recipe]));
  for (const card of shownCards) card.recipe = results.get(card.id);
  showRecipeResults(shownCards);
  await reloadDetail();
}

/** Runs after each answer about saving, so a failed attempt is soon made again. */
async function catchUp() {
  if (!lake?.recipe) return;
  hideOutdated();
  const onShow = () => [...cards(), openSample].filter(Boolean);
  if (isReading || !view.editable || !(isBehind(lake) || onShow().some(isBehind))) return;
  isReading = true;
  graceTimer ??= setTimeout(() => ((isOverdue = true), hideOutdated()), GRACE_MS);
  await readAgain().catch(() => {}); // the status line tells of a viewer that is gone
  isReading = false;
  if (lake.recipe && !onShow().some(isBehind)) {
    clearTimeout(graceTimer);
    [graceTimer, isOverdue] = [null, false];
    edited.clear();
  }
  hideOutdated();
}

/** Call it once the page's own hooks for editing are in place. */
export function followRecipe() {
  hooks.drawn.push((state, answer) => {
    lake = answer;
    if (state.id !== openSample?.id) openSample = null;
    catchUp();
  });
  hooks.detail.push((sample) => {
    openSample = sample;
    hideOutdated();
  });
  listeners.status.push(catchUp);
}
