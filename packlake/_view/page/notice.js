// The line that says when the page is not what a run that starts now would read, and the watch that keeps it true.

import { byId, fill, make } from "./dom.js";
import { runHooks } from "./hooks.js";
import { address, addressWith, ask, readState } from "./state.js";

const WATCH_MS = 3000;
let lake = null;
let now = null;
let shown = "";
let watching = false;

function showNewest() {
  history.pushState(null, "", addressWith({ version: null }));
  location.reload();
}

/** Sentences, each with the label of the button that mends it, if one does. */
function findings() {
  if (!lake) return now ? [["", `Show the newest version, ${now.newest}`]] : [];
  const { recipe, version } = lake;
  if (now.lake_stamp !== lake.lake_stamp) return [["Another lake has taken this one's place.", "Show it"]];
  const subset = lake.subsets.find(({ name }) => name === readState().subset);
  const isSubset = subset?.version === version;
  const showsNewer = runHooks("newer", now.newest).some(Boolean);
  const isOld = !isSubset && now.newest > version && !showsNewer;
  return [
    isSubset && [`The subset keeps its samples as they were in version ${version}.`, "Show them as they are now"],
    subset && !isSubset && [`Training on the subset reads these samples as they were in version ${subset.version}.`],
    isOld && [`This is version ${version}, and the newest is ${now.newest}.`, "Show the newest"],
    now.recipe_stamp !== lake.recipe_stamp && [`${recipe.name} has changed.`, !isOld && "Read it again"],
    recipe?.error && [`No crops are shown. ${recipe.error}`],
    recipe?.version >= 0 &&
      recipe.version !== (showsNewer ? recipe.read_at : version) && [
        `The crops and final captions are of version ${recipe.version}, as the recipe reads it.`,
      ],
  ].filter(Boolean);
}

function draw() {
  const found = findings();
  if (shown === JSON.stringify(found)) return;
  shown = JSON.stringify(found);
  const parts = ([text, label]) => [
    text && make("span", {}, text),
    label && make("button", { onclick: showNewest }, label),
  ];
  fill(byId("notice"), found.map(parts)).hidden = !found.length;
}

/** `answer` is the lake's, or null if the version in the address cannot be shown. */
export function showNotice(answer) {
  if (answer !== lake) lake = now = answer;
  draw();
  if (!answer) watch();
}

async function watch() {
  if (watching || document.hidden) return;
  watching = true;
  const before = lake;
  const answer = await ask(address("/newest", {})).catch(() => null);
  watching = false;
  if (!answer || lake !== before) return;
  now = answer;
  draw();
}

for (const event of ["focus", "visibilitychange"]) addEventListener(event, () => lake && watch());
setInterval(() => lake && watch(), WATCH_MS);
