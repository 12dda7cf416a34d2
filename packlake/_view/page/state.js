// All that the page shows follows from its address, so that Back, reloading and bookmarks work.

// The token moves from the printed address into storage. Unlike a cookie, that does not go to other ports.
const printed = new URL(location);
if (printed.searchParams.has("token")) {
  localStorage.setItem("token", printed.searchParams.get("token"));
  printed.searchParams.delete("token");
  history.replaceState(null, "", printed);
}

// The address always has a version, so that a bookmark does. A tab that showed the newest one moves on when reloaded.
if (history.state?.showsNewest && performance.getEntriesByType("navigation")[0]?.type === "reload") {
  printed.searchParams.delete("version");
  history.replaceState(null, "", printed);
}

/** Notes in the address which version the server has answered with. A tag's name stays. */
export function pinVersion({ version, newest }) {
  const named = readState().version ?? String(version);
  history.replaceState({ showsNewest: named === String(newest) }, "", addressWith({ version: named }));
}

/** The fields of the page's address, with `filters` as a list. */
export function readState() {
  const state = Object.fromEntries(new URLSearchParams(location.search));
  let filters = [];
  try {
    filters = JSON.parse(state.filters).filter((filter) => typeof filter?.column === "string");
  } catch {
    // There are none, or none that can be read.
  }
  return { ...state, filters };
}

/** Makes an address from fields, leaving out empty ones. Every address but the page's own carries the token. */
export function address(path, fields) {
  const search = new URLSearchParams();
  for (const [name, value] of Object.entries(fields)) {
    if (value === null || value === undefined || value === false || value.length === 0) continue;
    search.set(name, Array.isArray(value) ? JSON.stringify(value) : value);
  }
  if (path !== "/") search.set("token", localStorage.getItem("token"));
  return search.size ? `${path}?${search}` : path;
}

export const addressWith = (changes) => address("/", { ...readState(), ...changes });

/** Changes some fields of the address, and so has the page drawn again. */
export function go(changes, { replace = false } = {}) {
  const next = addressWith(changes);
  const same = next === location.pathname + location.search;
  history[replace || same ? "replaceState" : "pushState"](history.state, "", next);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** What the boxes for SQL and search hold, which may not have been run. */
export const typedFields = () =>
  Object.fromEntries(
    [...document.querySelectorAll("[data-field]")].map((box) => [box.dataset.field, box.value.trim()]),
  );

/** A change that gives other rows, and so starts at their first page. It also runs what has been typed. */
export const narrow = (changes) => go({ page: null, id: null, ...typedFields(), ...changes });

/** The fields of a state that say which rows are in view, and in which order. */
export function queryFields(state) {
  const names = [
    "sql",
    "search",
    "search_by",
    "like",
    "like_by",
    "subset",
    "clusters",
    "filters",
    "sort",
    "descending",
  ];
  return Object.fromEntries(names.map((name) => [name, state[name]]));
}

/** The address of a state's page of samples. */
export const pageAddress = (state, version) =>
  address("/page", { version, ...queryFields(state), page: state.page, epoch: state.epoch });

/** Shows another version in place: the page, the scroll position and the open sample stay. */
export const follow = (version) => go({ version }, { replace: true });

/** Fetches the server's answer. A failure is thrown as an error whose message is for people. */
export async function ask(url, signal) {
  let reply;
  try {
    reply = await fetch(url, { signal });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new Error("The viewer does not answer. Is `packlake view` still running?");
  }
  if (reply.status === 414) throw new Error("The SQL is too long for this page. Use `packlake query` for it.");
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

/** One kind of request. Asking again for the same address gives the same answer; for another, it drops the first. */
export function channel() {
  let last = {};
  return (url) => {
    if (last.url !== url) {
      last.stopper?.abort();
      const stopper = new AbortController();
      const current = (last = { url, stopper, answer: ask(url, stopper.signal) });
      current.answer.catch(() => (current.url = null));
    }
    return last.answer;
  };
}
