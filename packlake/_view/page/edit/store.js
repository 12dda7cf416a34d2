// The edits of this tab, and the samples in view as they are with all edits. An edit shows at once and is sent later.

import { address, queryFields, readState } from "../state.js";

const [BUSY_MS, IDLE_MS, HURRY_MS] = [500, 2000, 60];
const KEPT_UNDOS = 1000;
const NO_ANSWER = "The viewer does not answer. Start `packlake view --edit` again and open its new address.";

/** Lists of functions. `samples` and `status` follow any change; `outcome` gets a saved edit and its outcome. */
export const listeners = { samples: [], status: [], outcome: [] };
const tell = (name, ...values) => listeners[name].forEach((listener) => listener(...values));

/**
 * `lake` and `version` are what the page shows, and `newest` is the lake's latest version.
 * `columns` describes those that can be edited. `trouble` says why saving does not get on.
 */
export const store = { lake: null, version: 0, newest: 0, onlyEdits: true, columns: [], elsewhere: 0, trouble: null };

/** Id → a Map of column → cell, or null if the sample is rejected. A cell is null or a list of texts. */
let stored = new Map();
let [unsaved, done, undone] = [[], [], []];
/** Name of an edit → the samples `before` and `after` it, as far as they were in view, and all its `ids` if known. */
const effects = new Map();
/** The edits that `stored` does not hold yet. */
let unsent = [];
const inView = { page: [], dialog: [] };
let [stamp, timer, running, again, hurry] = [null, null, false, false, false];
let waiting = [];

export const unsavedCount = () => unsaved.length;
export const unsavedIds = () => new Set(unsaved.flatMap(({ name }) => [...(effects.get(name)?.after.keys() ?? [])]));
/** Whether an edit of any tab that is not yet saved may be about this sample. */
export const mayBeUnsaved = (id) =>
  store.elsewhere > 0 || unsaved.some(({ name }) => effects.get(name)?.ids?.has(id) ?? true);
export const idsInView = () => [...new Set([...inView.page, ...inView.dialog])];

/** A sample's cells with all edits: null if it is rejected, and undefined until the server has told. */
export function sampleOf(id) {
  const edit = unsent.findLast(({ name }) => effects.get(name)?.after.has(id));
  return edit ? effects.get(edit.name).after.get(id) : stored.get(id);
}

export const isRejected = (id) => sampleOf(id) === null;

/** Turns the server's pairs of id and cells into a Map of id → sample. */
export function asSamples(pairs) {
  const named = (cells) => cells && new Map(store.columns.map(({ name }, at) => [name, cells[at]]));
  return new Map(pairs.map(([id, cells]) => [id, named(cells)]));
}

/** The fields of the address that say which rows are in view, as the server reads them. */
export function viewQuery() {
  const fields = new URL(address("/", queryFields(readState())), location).searchParams;
  return Object.fromEntries(fields);
}

export async function post(path, body, signal) {
  const headers = { "Content-Type": "application/json", "X-Packlake-Token": localStorage.getItem("token") };
  const text = JSON.stringify({ lake: store.lake, version: store.version, ...body });
  const reply = await fetch(`/edit/${path}`, { method: "POST", headers, body: text, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error(NO_ANSWER);
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

/** A tab keeps its unsaved edits and what it can undo through a reload, and through a restart of the viewer. */
export function begin({ edit: lake, version, newest }) {
  if (store.lake !== lake)
    [unsaved, done, undone] = JSON.parse(sessionStorage.getItem(`edits of ${lake}`)) ?? [[], [], []];
  Object.assign(store, { lake, version, newest: Math.max(newest, store.newest) });
}

function remember() {
  try {
    sessionStorage.setItem(`edits of ${store.lake}`, JSON.stringify([unsaved, done, undone]));
  } catch {
    // The storage is full. The edits are still sent, and the page warns before it is left.
  }
}

/** Names the samples that the "page" or the "dialog" shows, so that the server tells of their cells. */
export function watch(place, ids) {
  if (JSON.stringify(inView[place]) === JSON.stringify(ids)) return;
  inView[place] = ids;
  sync();
}

/** The ids that actions are about, or undefined if only the server knows them all. */
function idsOf(actions) {
  if (actions[0].kind === "undo") return effects.get(actions[0].of)?.ids;
  return actions.some(({ runs }) => runs) ? undefined : new Set(actions.flatMap(({ id, ids }) => ids ?? [id]));
}

/** Queues an edit for the server, shows it at once, and returns its name. */
function send(title, actions, after) {
  const name = [...crypto.getRandomValues(new Uint8Array(5))]
    .map((byte) => byte.toString(16).padStart(2, "0"))
    .join("");
  const edit = { name, title, actions, version: store.version, since: store.newest };
  const before = new Map([...after.keys()].map((id) => [id, sampleOf(id)]));
  effects.set(name, { before, after, ids: idsOf(actions) });
  if (effects.size > KEPT_UNDOS) effects.delete(effects.keys().next().value);
  unsaved.push(edit);
  unsent.push(edit);
  tell("samples");
  tell("status");
  queueMicrotask(remember);
  sync();
  return name;
}

/** Makes an undoable edit. `after` maps the ids in view to their samples with it, and `undo` hands `place` back. */
export function edit(title, actions, after, place) {
  done = [...done.slice(-KEPT_UNDOS), { name: send(title, actions, after), title, place }];
  undone = [];
}

export function setValue(id, column, seen, value) {
  const after = new Map([[id, new Map(sampleOf(id)).set(column, value)]]);
  edit(`Edit ${column} of ${id}`, [{ kind: "set", id, column, seen, value }], after, { id });
}

/** Takes back the edit of this name. It shows at once in the samples that still are as that edit left them. */
export function takeBack(name, title) {
  const { before = new Map(), after } = effects.get(name) ?? {};
  const asText = (sample) => JSON.stringify(sample && [...sample]);
  const unchanged = [...before].filter(([id]) => asText(sampleOf(id)) === asText(after.get(id)));
  [done, undone] = [done, undone].map((edits) => edits.filter((past) => past.name !== name));
  return send(title, [{ kind: "undo", of: name }], new Map(unchanged));
}

/** Undoes this tab's last edit, or with `redo` its last undo. Returns its `title` and `place`, if there is one. */
export function undo(redo) {
  const last = (redo ? undone : done).at(-1);
  if (!last) return null;
  const name = takeBack(last.name, `${redo ? "Redo" : "Undo"}: ${last.title}`);
  (redo ? done : undone).push({ ...last, name });
  return last;
}

/** Resolves once the server has told of the samples in view. With `saved`, only once all edits are in the lake. */
export function settled({ saved = false } = {}) {
  hurry ||= saved;
  const promise = new Promise((resolve, reject) => waiting.push({ saved, resolve, reject }));
  sync();
  return promise;
}

/** One request at a time, so that edits arrive in order and no answer is older than the one before. */
async function sync() {
  again = running;
  if (running || !store.lake) return;
  running = true;
  clearTimeout(timer);
  const [sent, asked] = [[...unsaved], waiting];
  waiting = [];
  try {
    take(await post("sync", { edits: sent, ids: idsInView(), stamp, hurry }), sent);
  } catch (error) {
    store.trouble = error.message;
  }
  for (const waiter of asked) {
    if (waiter.saved && (unsaved.length || store.elsewhere)) {
      if (store.trouble) waiter.reject(new Error(store.trouble));
      else waiting.push(waiter);
    } else waiter.resolve();
  }
  hurry = waiting.some(({ saved }) => saved);
  tell("status");
  running = false;
  timer = setTimeout(poll, again ? 0 : hurry ? HURRY_MS : unsaved.length ? BUSY_MS : IDLE_MS);
}

const poll = () => (document.hidden && !unsaved.length && !waiting.length && !again ? null : sync());
document.addEventListener("visibilitychange", () => document.hidden || sync());

/** Takes in the server's answer to the edits that were `sent`. */
function take(answer, sent) {
  const finished = sent.filter(({ name }) => answer.outcomes[name]);
  const isRefused = finished.some(({ name }) => answer.outcomes[name].refusal);
  unsaved = unsaved.filter((edit) => !finished.includes(edit));
  unsent = unsent.filter((edit) => !sent.includes(edit));
  const elsewhere = answer.unsaved - sent.length + finished.length;
  Object.assign(store, { newest: answer.newest, onlyEdits: answer.only_edits, elsewhere, trouble: answer.failure });
  stamp = answer.stamp;
  if (answer.samples) {
    store.columns = answer.columns;
    stored = asSamples(answer.samples);
  }
  if (answer.samples || isRefused) tell("samples");
  const idle = new Set();
  for (const edit of finished) {
    const outcome = answer.outcomes[edit.name];
    if (!outcome.changed) idle.add(edit.name);
    if (!idle.has(edit.actions[0].of)) tell("outcome", edit, outcome);
  }
  // An edit that has changed nothing leaves nothing to undo.
  [done, undone] = [done, undone].map((edits) => edits.filter(({ name }) => !idle.has(name)));
  if (finished.length) remember();
}

addEventListener("beforeunload", (event) => {
  if (unsent.length || (unsaved.length && store.trouble)) event.preventDefault();
});
