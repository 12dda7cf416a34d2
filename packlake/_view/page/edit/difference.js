// Showing how two texts differ, word by word.

import { make } from "../dom.js";

/** How many characters stay at each end of a long equal stretch. */
const AROUND = 70;

/** Two texts as lists of nodes, in which the words that the other lacks stand out, and long equal stretches are cut. */
export function difference(before, after) {
  const [old, next] = [before, after].map((text) => text.match(/[^\s,]+[\s,]*|[\s,]+/g) ?? []);
  const [keptOld, keptNext] = inCommon(...[old, next].map((words) => words.map((word) => /[^\s,]*/.exec(word)[0])));
  return [marked(old, keptOld, "del"), marked(next, keptNext, "ins")];
}

/** For both lists, which words belong to a longest run in common. Very long middles count as changed throughout. */
function inCommon(old, next) {
  const kept = [old.map(() => false), next.map(() => false)];
  const keep = (at, other) => (kept[0][at] = kept[1][other] = true);
  let [start, oldStop, nextStop] = [0, old.length, next.length];
  for (; start < Math.min(oldStop, nextStop) && old[start] === next[start]; start++) keep(start, start);
  while (start < Math.min(oldStop, nextStop) && old[oldStop - 1] === next[nextStop - 1]) keep(--oldStop, --nextStop);
  if ((oldStop - start) * (nextStop - start) > 1e6) return kept;
  const lengths = Array.from({ length: oldStop - start + 1 }, () => new Uint16Array(nextStop - start + 1));
  const isSame = (row, column) => old[start + row] === next[start + column];
  for (let row = oldStop - start - 1; row >= 0; row--) {
    for (let column = nextStop - start - 1; column >= 0; column--) {
      const without = Math.max(lengths[row + 1][column], lengths[row][column + 1]);
      lengths[row][column] = isSame(row, column) ? lengths[row + 1][column + 1] + 1 : without;
    }
  }
  for (let [row, column] = [0, 0]; row < oldStop - start && column < nextStop - start;) {
    if (isSame(row, column)) keep(start + row++, start + column++);
    else if (lengths[row + 1][column] >= lengths[row][column + 1]) row++;
    else column++;
  }
  return kept;
}

function marked(words, kept, tag) {
  if (!words.length) return [make("span.faint", {}, "(empty)")];
  const runs = [];
  words.forEach((word, at) => (at && kept[at] === kept[at - 1] ? runs.at(-1).push(word) : runs.push([kept[at], word])));
  return runs.map(([isKept, ...run]) => {
    const text = run.join("");
    if (!isKept) return make(tag, {}, text);
    return text.length > 2 * AROUND + 9 ? `${text.slice(0, AROUND)} … ${text.slice(-AROUND)}` : text;
  });
}
