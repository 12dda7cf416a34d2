// Histograms that filter on a click, and the filters that are set.

import { byId, fill, make, number } from "./dom.js";
import { narrow, readState } from "./state.js";

const panel = byId("histograms");

/** A column has one filter at most. Choosing the one that is set takes it off. */
function toggle(column, filter) {
  const { filters } = readState();
  const others = filters.filter((one) => one.column !== column);
  const wanted = { column, ...filter };
  const isSet = filters.some((one) => JSON.stringify(one) === JSON.stringify(wanted));
  narrow({ filters: isSet ? others : [...others, wanted] });
}

const isRange = (filter) => typeof filter?.low === "number" && typeof filter.high === "number";
const isMissing = (filter) => Boolean(filter) && !isRange(filter) && (filter.value ?? null) === null;
const label = (value) => (value === "" ? "(empty)" : String(value));

export function showChips({ filters }, columns) {
  const chip = (filter) => {
    const { column, low, high, value } = filter;
    const type = columns.find((one) => one.name === column)?.type;
    const measured = /^(text|list)/.test(type) ? `length(${column})` : column;
    const set = isMissing(filter) ? `${column} is missing` : `${column} = ${label(value)}`;
    const text = isRange(filter) ? `${number(low)} ≤ ${measured} < ${number(high)}` : set;
    const onclick = () => narrow({ filters: filters.filter((other) => other !== filter) });
    return make("button", { title: "Remove this filter", onclick }, `${text}\u2002✕`);
  };
  fill(byId("chips"), filters.map(chip));
}

export function showHistograms(histograms, { filters }) {
  const focused = panel.contains(document.activeElement) && document.activeElement.dataset.key;
  const section = (histogram) => {
    const filter = filters.find((one) => one.column === histogram.column);
    const readout = make("output");
    const unit = histogram.unit && make("span.faint", {}, histogram.unit);
    return make(
      filter ? "section.histogram.filtered" : "section.histogram",
      { "data-column": histogram.column },
      make("h3", {}, make("span", {}, histogram.column), unit, readout),
      histogram.values ? choices(histogram, filter) : ranges(histogram, filter, readout),
    );
  };
  fill(panel, histograms.map(section));
  [...panel.querySelectorAll("button")].find((one) => one.dataset.key === focused)?.focus();
}

function choices({ column, values, counts, missing, more }, filter) {
  const most = Math.max(1, missing, ...counts);
  const choice = (value, count) =>
    make(
      "button.choice",
      {
        "aria-pressed": value === null ? isMissing(filter) : filter?.value === value,
        "data-key": JSON.stringify([column, value]),
        "--share": `${(100 * count) / most}%`,
        onclick: () => toggle(column, { value }),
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

function ranges({ column, edges, counts, missing, whole }, filter, readout) {
  const most = Math.max(1, ...counts);
  const upTo = (at) => (whole && Number.isInteger(edges[at + 1]) ? edges[at + 1] - 1 : edges[at + 1]);
  const span = (at) => (upTo(at) === edges[at] ? number(edges[at]) : `${number(edges[at])}–${number(upTo(at))}`);
  const mark = (low, high) => bars.forEach((one, at) => (one.ariaPressed = edges[at] < high && edges[at + 1] > low));
  const between = (from, to) => ({ low: edges[Math.min(from, to)], high: edges[Math.max(from, to) + 1] });
  const choose = (range, event) => {
    const widen = event.shiftKey && isRange(filter);
    toggle(column, widen ? { low: Math.min(range.low, filter.low), high: Math.max(range.high, filter.high) } : range);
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
        onclick: (event) => choose(between(at, at), event),
      },
      make("i"),
    );
  });
  const restore = () => mark(...(isRange(filter) ? [filter.low, filter.high] : [0, -Infinity]));
  restore();

  // A drag that ends on another bar is no click on either.
  let from = -1;
  const under = (event) => bars.indexOf(event.target);
  const row = make("div.bars", {
    onpointerdown: (event) => (from = event.button ? -1 : under(event)),
    onpointermove: (event) => {
      if (!event.buttons) from = -1;
      if (from >= 0 && under(event) >= 0) mark(...Object.values(between(from, under(event))));
    },
    onpointerup: (event) => {
      if (from >= 0 && under(event) >= 0 && under(event) !== from) choose(between(from, under(event)), event);
    },
    onpointerleave: (event) => event.buttons && restore(),
    onkeydown: (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) bars[under(event) + step]?.focus();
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
      make("button", { ...gaps, onclick: () => toggle(column, { value: null }) }, `${number(missing)} missing`),
    edges.length > 0 && make("span", {}, number(upTo(counts.length - 1))),
  );
  return [fill(row, bars), axis];
}
