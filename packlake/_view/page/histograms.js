// Histograms that filter on a click, and the filters that are set.

import { byId, fill, make, number } from "./dom.js";
import { narrow, readState } from "./state.js";

const panel = byId("histograms");

/** A column has one filter at most. Choosing the one that is set takes it off. */
function toggle(column, filter) {
  const { filters } = readState();
  const others = filters.filter((active) => active.column !== column);
  const wanted = { column, ...filter };
  const isSet = filters.some((active) => JSON.stringify(active) === JSON.stringify(wanted));
  narrow({ filters: isSet ? others : [...others, wanted] });
}

const isInterval = (filter) => typeof filter?.low === "number" && typeof filter.high === "number";
/** The values that a filter lets through, where null is a missing one. */
const valuesOf = (filter) =>
  !filter || isInterval(filter) ? [] : Array.isArray(filter.values) ? filter.values : [null];
const isMissing = (filter) => valuesOf(filter).includes(null);
const label = (value) => (value === "" ? "(empty)" : String(value ?? "missing"));

/** With Shift a value joins those that are chosen, or leaves them. */
function chooseValue(column, filter, value, { shiftKey }) {
  const chosen = shiftKey ? valuesOf(filter) : [];
  const values = chosen.includes(value) ? chosen.filter((other) => other !== value) : [...chosen, value];
  toggle(column, { values: values.length ? values : chosen });
}

/** Lists the filters that are set, each as a button that removes it. */
export function showChips({ filters, like, subset }, columns) {
  const remover = (text, changes) =>
    make("button", { title: `Remove: ${text}`, onclick: () => narrow(changes) }, make("span", {}, text), "\u2002✕");
  const chip = (filter) => {
    const { column, low, high } = filter;
    const values = valuesOf(filter);
    const type = columns.find(({ name }) => name === column)?.type;
    const measured = /^(text|list)/.test(type) ? `length(${column})` : column;
    const set = `${column} is ${values.map(label).join(" or ")}`;
    const isOne = type === "integer" && Number.isInteger(low) && high === low + 1;
    const interval =
      isInterval(filter) && (isOne ? `${column} is ${low}` : `${number(low)} ≤ ${measured} < ${number(high)}`);
    return remover(interval || set, { filters: filters.filter((other) => other !== filter) });
  };
  fill(
    byId("chips"),
    subset && remover(`subset ${subset}`, { subset: null }),
    like && remover(`like ${like}`, { like: null, like_by: null }),
    filters.map(chip),
  );
}

export function showHistograms(histograms, { filters }) {
  const focused = panel.contains(document.activeElement) && document.activeElement.dataset.key;
  const section = (histogram) => {
    const filter = filters.find((active) => active.column === histogram.column);
    const readout = make("output");
    const unit = histogram.unit && make("span.faint", {}, histogram.unit);
    return make(
      filter ? "section.histogram.filtered" : "section.histogram",
      { "data-column": histogram.column },
      make("h3", {}, make("span", {}, histogram.column), unit, readout),
      histogram.values ? choices(histogram, filter) : intervals(histogram, filter, readout),
    );
  };
  fill(panel, histograms.map(section));
  [...panel.querySelectorAll("button")].find((button) => button.dataset.key === focused)?.focus();
}

/** Draws a histogram of listed values. */
function choices({ column, values, counts, missing, more }, filter) {
  const most = Math.max(1, missing, ...counts);
  const choice = (value, count) =>
    make(
      "button.choice",
      {
        "aria-pressed": valuesOf(filter).includes(value),
        "data-key": JSON.stringify([column, value]),
        "--share": `${(100 * count) / most}%`,
        onclick: (event) => chooseValue(column, filter, value, event),
      },
      value === null ? make("span.faint", {}, "missing") : make("span", {}, label(value)),
      make("span.faint", {}, number(count)),
    );
  return [
    values.map((value, at) => choice(value, counts[at])),
    (missing > 0 || isMissing(filter)) && choice(null, missing),
    more && make("div.axis", {}, "and rarer ones"),
  ];
}

/** Draws a histogram of numbers, whose bars can be clicked or dragged over. */
function intervals({ column, edges, counts, missing, whole }, filter, readout) {
  const most = Math.max(1, ...counts);
  const upTo = (at) => (whole && Number.isInteger(edges[at + 1]) ? edges[at + 1] - 1 : edges[at + 1]);
  const span = (at) => (upTo(at) === edges[at] ? number(edges[at]) : `${number(edges[at])}–${number(upTo(at))}`);
  const mark = (low, high) => bars.forEach((bar, at) => (bar.ariaPressed = edges[at] < high && edges[at + 1] > low));
  const between = (from, to) => ({ low: edges[Math.min(from, to)], high: edges[Math.max(from, to) + 1] });
  const choose = ({ low, high }, event) => {
    const widen = event.shiftKey && isInterval(filter);
    toggle(column, widen ? { low: Math.min(low, filter.low), high: Math.max(high, filter.high) } : { low, high });
  };

  const bars = counts.map((count, at) => {
    const text = `${span(at)}: ${number(count)}`;
    const tell = () => (readout.value = text);
    const forget = () => (readout.value = "");
    return make(
      "button",
      {
        "aria-label": `${column} ${text}`,
        "data-key": JSON.stringify([column, at]),
        "--share": count ? `max(2px, ${(100 * count) / most}%)` : "0",
        tabindex: at ? -1 : 0,
        onpointerenter: tell,
        onfocus: tell,
        onpointerleave: forget,
        onblur: forget,
        onclick: (event) => event.detail || choose(between(at, at), event), // by a key; the row handles pointers
      },
      make("i"),
    );
  });
  const restore = () => mark(...(isInterval(filter) ? [filter.low, filter.high] : [0, -Infinity]));
  restore();

  // The row holds on to the pointer, so that a drag may end anywhere: it then counts as on the nearest bar.
  let from = -1;
  const under = ({ clientX }) => {
    const { left, width } = row.getBoundingClientRect();
    return Math.min(Math.max(Math.floor(((clientX - left) / width) * bars.length), 0), bars.length - 1);
  };
  const row = make("div.bars", {
    onpointerdown: (event) => {
      from = event.button ? -1 : under(event);
      if (from >= 0) row.setPointerCapture(event.pointerId);
    },
    onpointermove: (event) => from >= 0 && mark(...Object.values(between(from, under(event)))),
    onpointerup: (event) => from >= 0 && choose(between(from, under(event)), event),
    onlostpointercapture: () => (from = -1),
    onpointercancel: restore,
    onkeydown: (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) bars[bars.indexOf(event.target) + step]?.focus();
    },
  });
  const gaps = { "aria-pressed": isMissing(filter), "data-key": JSON.stringify([column, null]) };
  const squareAt = column === "aspect" ? (edges.findLastIndex((edge) => edge <= 1) + 0.5) / counts.length : 0;
  const axis = make(
    "div.axis",
    {},
    !missing && squareAt > 0.15 && squareAt < 0.85 && make("span.mark", { "--at": `${100 * squareAt}%` }, "1:1"),
    edges.length > 0 && make("span", {}, number(edges[0])),
    (missing > 0 || isMissing(filter)) &&
      make("button", { ...gaps, onclick: () => toggle(column, { values: [null] }) }, `${number(missing)} missing`),
    edges.length > 0 && make("span", {}, number(upTo(counts.length - 1))),
  );
  return [fill(row, bars), axis];
}
