// With vectors: more like a sample, search by meaning, and clusters.

import { byId, counted, fill, make } from "./dom.js";
import { narrow, readState } from "./state.js";

const searchBy = byId("search-by");
let lake = null;

/** Whether the rows are the most similar to a sample or a text, and so have their order from that. */
export const isRanked = ({ like, search, search_by: by }) => Boolean(like || (search && by));

searchBy.addEventListener("change", () =>
  narrow({ search_by: searchBy.value, like: null, like_by: null, clusters: null }),
);

/** The function that shows the samples most like one, if the lake has vectors. The other filters stay. */
export function moreLike(id, column) {
  if (id === undefined || !lake?.vectors.length) return undefined;
  const { like_by: last, search_by: text } = readState();
  const by = column ?? [last, text].find((name) => lake.vectors.includes(name)) ?? lake.vectors[0];
  return () => narrow({ ...unranked(readState()), like: id, like_by: by, clusters: null });
}

/** The buttons for the open sample. */
export function moreLikeButtons(id) {
  const label = (column) => (lake.vectors.length > 1 ? `More like this, by ${column}` : "More like this");
  return lake.vectors.map((column) =>
    make("button", { title: "Key: m", onclick: () => moreLike(id, column)() }, label(column)),
  );
}

/** Offers search by meaning and the clusters, where the lake has them. */
export function showSimilar(state, answer) {
  lake = answer;
  const texts = [...new Set([...lake.texts, state.search_by].filter(Boolean))];
  const option = (value) => make("option", { value }, texts.length > 1 ? `in pictures, by ${value}` : "in pictures");
  fill(searchBy, make("option", { value: "" }, "in captions"), texts.map(option)).value = state.search_by ?? "";
  searchBy.hidden = !texts.length;
  byId("search").placeholder = texts.length ? "Search" : "Search the captions";
  const button = (column) => {
    const isOn = state.clusters === column;
    const onclick = () =>
      narrow({ clusters: isOn ? null : column, ...unranked(state), filters: without(state, column) });
    return make(
      "button",
      { "aria-pressed": isOn, onclick },
      lake.clusters.length > 1 ? `Clusters: ${column}` : "Clusters",
    );
  };
  const columns = [...new Set([...lake.clusters, state.clusters].filter(Boolean))];
  fill(byId("clusters"), columns.map(button)).hidden = !columns.length;
}

const without = ({ filters }, column) => filters.filter((filter) => filter.column !== column);

const unranked = ({ search_by: by }) => ({
  like: null,
  like_by: null,
  sort: null,
  descending: null,
  ...(by && { search: null }),
});

/** Puts a heading before the tiles of each cluster, which leads to all its samples, the most typical first. */
export function withClusterHeadings(samples, tiles) {
  const state = readState();
  const column = state.clusters;
  if (!column || isRanked(state)) return tiles;
  const valueOf = (at, name = column) => Number(new Map(samples[at]?.computed).get(name));
  return tiles.map((tile, at) => {
    const cluster = valueOf(at);
    if (cluster === valueOf(at - 1)) return tile;
    const filters = [...without(state, column), { column, low: cluster, high: cluster + 1 }];
    const onclick = () => narrow({ clusters: null, filters, sort: `${column}_similarity`, descending: 1 });
    const size = make("span.faint", {}, counted(valueOf(at, "samples_in_cluster"), "sample"), " ›");
    return [
      at > 0 && make("i.rest"),
      make("button.cluster", { onclick }, make("b", {}, `${column} ${cluster}`), size),
      tile,
    ];
  });
}
