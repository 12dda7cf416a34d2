// Groups of duplicates side by side, one group at a time, and the choice of which to keep.

import { byteSize, clock, counted, fill, make, number } from "../dom.js";
import { blobAddress, picture, stopLoading, thumbnail } from "../pictures.js";
import { holdKeys } from "./keys.js";
import { messageActionFor, say, statusLine } from "./status.js";
import { edit, isRejected, listeners, post, sampleOf, settled, store, undo, viewQuery, watch } from "./store.js";
import { refresh } from "./view.js";
import { firstCaption, hints, makeDialog } from "./widgets.js";

const WATCHED_GROUPS = 10;
const heading = make("h2", {}, "Duplicates");
const members = make("div.members", { tabindex: -1 });
const kind = make("select", { "aria-label": "Groups", onchange: () => holdKeys(start()) });
const help = hints(
  ["← →", "choose"],
  ["Enter", "keep it, reject the others"],
  ["1 2 3", "keep that one"],
  ["Space", "keep several"],
  ["a", "keep all"],
  ["↑ ↓", "other groups"],
  ["u", "undo"],
);
const dialog = makeDialog("duplicates", heading, members, help);
heading.after(kind, statusLine());
/** `groups` holds those that have come, each as its size and its members. */
let found = { count: 0, groups: [] };
let [at, chosen, kept] = [0, 0, new Set()];

const group = () => found.groups[at]?.[1] ?? [];
const largeAddress = (member) =>
  blobAddress("/picture", { version: store.version, id: member.id }, member, { size: "large" });

dialog.addEventListener("close", () => {
  stopLoading(members);
  watch("dialog", []);
});
listeners.samples.push(() => dialog.open && showStates());

export function openDuplicates() {
  dialog.showModal();
  members.focus();
  start();
}

async function start() {
  found = { count: 0, groups: [] };
  kind.hidden = true;
  heading.textContent = "Duplicates";
  fill(members, make("p.empty", {}, "Finding the groups…"));
  try {
    await refresh();
    await fetchMore();
    fill(
      kind,
      found.columns.map((name) => make("option", { value: name }, name)),
    ).value = found.column;
    kind.hidden = found.columns.length < 2;
    if (dialog.open) goTo(0);
  } catch (error) {
    fill(members, make("p.empty", {}, error.message));
  }
}

async function fetchMore() {
  const { groups } = found;
  const answer = await post("duplicates", { query: viewQuery(), column: kind.value, skipped: groups.length });
  if (found.groups === groups) found = { ...answer, groups: [...groups, ...answer.groups] };
}

function goTo(wanted) {
  if (wanted >= found.groups.length && wanted < found.count) {
    holdKeys(
      fetchMore().then(
        () => goTo(wanted),
        (error) => say(error.message),
      ),
    );
    return;
  }
  [at, kept] = [Math.min(Math.max(wanted, 0), found.count), new Set()];
  chosen = Math.max(
    0,
    group().findIndex(({ id }) => !isRejected(id)),
  );
  const near = found.groups.slice(Math.max(0, at - 1), at + WATCHED_GROUPS);
  watch(
    "dialog",
    near.flatMap(([, all]) => all.map(({ id }) => id)),
  );
  stopLoading(members);
  members.focus();
  if (at === found.count) {
    heading.textContent = "Duplicates";
    fill(
      members,
      make(
        "p.empty",
        {},
        at ? "That was the last group. Esc closes this." : "No sample in this view has a duplicate to decide on.",
      ),
    );
    return;
  }
  const [size] = found.groups[at];
  const part =
    size > group().length
      ? `${group().length} of its ${number(size)} samples; the others come the next time`
      : counted(size, "sample");
  heading.textContent = `Duplicates: group ${number(at + 1)} of ${number(found.count)}, ${part}`;
  members.style.setProperty("--across", Math.min(group().length, group().length > 8 ? 6 : 4));
  fill(members, group().map(figure));
  showStates();
  for (const member of found.groups[at + 1]?.[1] ?? []) {
    if (member.kind !== "tensor") new Image().src = largeAddress(member);
  }
}

function figure(member, place) {
  const { id, width, height, bytes, format, duration, best } = member;
  const facts = [width && `${width}×${height}`, duration && clock(duration), format, byteSize(bytes)].filter(Boolean);
  const shown = member.kind === "tensor" ? thumbnail({}, member) : picture(largeAddress(member));
  const onclick = () => choose(place);
  return make(
    "figure",
    { "data-id": id, onclick, ondblclick: () => keep([place]) },
    make("div.frame", {}, shown, place < 9 && make("span.badge.number", {}, place + 1), make("span.badge.verdict")),
    make(
      "figcaption",
      {},
      make("b", {}, facts.join(" · "), best && " · best"),
      make("span.faint", {}, id),
      make("p", { dir: "auto" }),
    ),
  );
}

function showStates() {
  members.querySelectorAll("figure").forEach((element, place) => {
    const sample = sampleOf(element.dataset.id);
    const isKept = kept.size ? kept.has(place) : place === chosen;
    element.classList.toggle("chosen", place === chosen);
    element.classList.toggle("rejected", sample === null);
    element.classList.toggle("kept", isKept && sample !== null);
    element.querySelector(".verdict").textContent = sample === null ? "rejected" : isKept ? "keep" : "";
    if (sample)
      fill(element.querySelector("p"), firstCaption(sample, store.columns) || make("span.faint", {}, "No caption"));
  });
}

function choose(place) {
  chosen = Math.min(Math.max(place, 0), group().length - 1);
  showStates();
  members.children[chosen]?.scrollIntoView({ block: "nearest" });
}

/** Those that are kept are marked as best, so that a selection without duplicates has them all. */
function keep(places, isKnown = false) {
  const all = group().map(({ id }) => id);
  if (!places.length || places.some((place) => place >= all.length)) return;
  if (!isKnown && all.some((id) => sampleOf(id) === undefined))
    return void holdKeys(settled().then(() => keep(places, true)));
  const wanted = places.map((place) => all[place]);
  const ids = all.filter((id) => !wanted.includes(id) && !isRejected(id));
  const unmarked = (id) => sampleOf(id) && sampleOf(id).get(found.best)?.[0] !== "true";
  const mark = (id) => ({ kind: "set", id, column: found.best, seen: sampleOf(id).get(found.best), value: ["true"] });
  const actions = [
    ...wanted.filter(isRejected).map((id) => ({ kind: "back", id })),
    ...wanted.filter(unmarked).map(mark),
    ...(ids.length ? [{ kind: "reject", ids }] : []),
  ];
  const title = ids.length
    ? `Keep ${wanted.join(", ")} and reject ${counted(ids.length, "duplicate")}`
    : `Keep ${wanted.join(", ")}`;
  if (actions.length) edit(title, actions, new Map(ids.map((id) => [id, null])), { id: all[0] });
  goTo(at + 1);
}

function takeBack(redo) {
  const last = undo(redo);
  const place = found.groups.findIndex(([, all]) => all[0].id === last?.place.id);
  say(last ? `${redo ? "Redone" : "Undone"}: ${last.title}` : `Nothing to ${redo ? "redo" : "undo"}.`);
  if (place >= 0) goTo(place);
}

dialog.addEventListener("keydown", (event) => {
  const { key, ctrlKey, metaKey, altKey, shiftKey, target } = event;
  if (target.matches("select") || (target.matches("button") && [" ", "Enter"].includes(key))) return;
  const actions = {
    ArrowLeft: () => choose(chosen - 1),
    ArrowRight: () => choose(chosen + 1),
    ArrowUp: () => goTo(at - 1),
    ArrowDown: () => goTo(at + 1),
    Enter: () => keep(kept.size ? [...kept] : [chosen]),
    " ": () => (kept.delete(chosen) || kept.add(chosen), showStates()),
    a: () => keep([...group().keys()]),
    u: () => takeBack(false),
    U: () => takeBack(true),
  };
  const plain = messageActionFor(event) || actions[key] || (/^[1-9]$/.test(key) && (() => keep([key - 1])));
  const action = altKey
    ? messageActionFor(event)
    : ctrlKey || metaKey
      ? key.toLowerCase() === "z" && (() => takeBack(shiftKey))
      : plain;
  if (!action || !found.columns) return;
  event.preventDefault();
  action();
});
