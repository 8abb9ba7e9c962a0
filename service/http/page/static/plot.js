// The count of records above, and what was added and removed below, on one axis of time.

import { $, h, show } from "./dom.js";
import { NOUNS, change, clock, counted, day, duration, moment, number } from "./words.js";

const LEFT = 66, RIGHT = 10;
const COUNT_TOP = 20, COUNT_BOTTOM = 112, BARS_MIDDLE = 164, BARS_HEIGHT = 28, AXIS = 208;
const TICKS = [10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 345600];

let history = null;
let pointed = null; // the start of the interval under the pointer or the arrow keys

export function showPlot(latest = history) {
  if (!(history = latest) || !$("plot").clientWidth) return [$("plot"), $("plot-note")].forEach((part) => show(part));
  const name = $("plotted").value;
  const slots = intervals(history, name);
  const { width, x } = timeScale();
  const slot = slots.find(({ time }) => time === pointed);
  const cursor = slot && band("rect.cursor", slot, x, COUNT_TOP, BARS_MIDDLE + BARS_HEIGHT);
  const layers = [timeAxis(x, width), outages(slots, x), counts(slots, x, width), bars(slots, x, width)];
  show($("plot"), h("svg", [...layers, switches(slots, x, width), cursor].map((layer) => h("g", layer))));
  show($("plot-note"), slot ? describe(slot, name) : summarise(slots, name));
}

function timeScale() {
  const width = $("plot").clientWidth;
  const scale = (width - LEFT - RIGHT) / (history.end - history.start);
  return {
    width,
    x: (time) => Math.round((LEFT + (time - history.start) * scale) * 10) / 10,
    timeAt: (x) => history.start + (x - LEFT) / scale,
  };
}

/** Every interval since the history began. The server sends only those in which something happened. */
function intervals({ points, start, end, step }, name) {
  const byTime = new Map(points.map((point) => [point.time, point]));
  let last = points.findLast((point) => point.time < start);
  const slots = [];
  for (let time = start; time < end; time += step) {
    const point = byTime.get(time);
    if (!(last = point ?? last)) continue;
    const count = last.counts[name];
    slots.push({
      time,
      count,
      low: point?.lowest[name] ?? count,
      added: point?.added[name] ?? 0,
      removed: point?.removed[name] ?? 0,
      outage: last.group === null || point?.outage,
      group: last.group,
      switched: point?.switched,
      incomplete: point?.incomplete,
    });
  }
  return slots;
}

const label = (x, y, anchor, text, name = "text") => h(name, { x, y, "text-anchor": anchor }, text);

const rule = (y, width, text) => [
  h("line.grid", { x1: LEFT, x2: width - RIGHT, y1: y, y2: y }),
  label(LEFT - 8, y + 4, "end", text),
];

const band = (name, { time }, x, top, bottom) =>
  h(name, { x: x(time), width: x(time + history.step) - x(time), y: top, height: bottom - top });

function timeAxis(x, width) {
  const { start, end } = history;
  const every = TICKS.find((step) => x(start + step) - x(start) >= 72) ?? TICKS.at(-1);
  const marks = [];
  for (let time = Math.ceil(start / every) * every; x(time) < width - 24 && time < end; time += every) {
    const text = time % 86400 ? clock(time).slice(0, every < 60 ? 8 : 5) : day(time).replace(/ \d+$/, "");
    marks.push(label(x(time), AXIS, "middle", text));
  }
  return marks;
}

const outages = (slots, x) =>
  slots.filter((slot) => slot.outage).map((slot) => band("rect.outage", slot, x, COUNT_TOP, COUNT_BOTTOM));

/** Round figures that enclose `values`. */
function levels(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const rough = Math.max((high - low) / 3, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [first, last] = [Math.max(Math.ceil(low / step) - 1, 0), Math.floor(high / step) + 1];
  return Array.from({ length: last - first + 1 }, (_, at) => (first + at) * step);
}

function counts(slots, x, width) {
  const known = slots.flatMap(({ count, low }) => [count, low]).filter((value) => value != null);
  if (!known.length) return label((LEFT + width) / 2, (COUNT_TOP + COUNT_BOTTOM) / 2, "middle", "No data in this span");
  const marks = levels(known);
  const y = (count) => COUNT_BOTTOM - ((count - marks[0]) / (marks.at(-1) - marks[0])) * (COUNT_BOTTOM - COUNT_TOP);
  const runs = [[]];
  for (const slot of slots) slot.count == null ? runs.push([]) : runs.at(-1).push(slot);
  const steps = ({ time, count, low }) => `V${y(low)}V${y(count)}H${x(time + history.step)}`;
  const lines = runs.filter((run) => run.length).map((run) => `M${x(run[0].time)} ${y(run[0].count)}${run.map(steps).join("")}`);
  return [marks.map((count) => rule(y(count), width, number(count))), h("path.line", { d: lines.join("") })];
}

function bars(slots, x, width) {
  const most = Math.max(0, ...slots.flatMap(({ added, removed }) => [added, removed]));
  const wide = Math.max((x(history.step) - x(0)) * 0.7, 1);
  const bar = (name, time, count, up) => {
    const height = Math.max((count / most) * BARS_HEIGHT, 1);
    return count > 0 && h(name, { x: x(time), width: wide, y: up ? BARS_MIDDLE - height : BARS_MIDDLE + 1, height });
  };
  return [
    rule(BARS_MIDDLE, width, "changes"),
    most > 0 && label(LEFT - 8, BARS_MIDDLE - BARS_HEIGHT + 8, "end", `+${number(most)}`),
    most > 0 && label(LEFT - 8, BARS_MIDDLE + BARS_HEIGHT, "end", `−${number(most)}`),
    slots.map(({ time, added, removed }) => [bar("rect.added", time, added, true), bar("rect.removed", time, removed)]),
  ];
}

/** A line for each change of the active group, named where there is room, the latest first. */
function switches(slots, x, width) {
  let free = width;
  return slots.filter((slot) => slot.switched).reverse().map(({ time, group }) => {
    const text = `→ ${(group ?? "none").slice(0, 16)}`;
    const room = text.length * 6.5;
    const at = Math.min(x(time) - 2, width - room);
    const fits = at + room <= free;
    if (fits) free = at;
    const line = h("line.switch", { x1: x(time), x2: x(time), y1: COUNT_TOP - 4, y2: BARS_MIDDLE + BARS_HEIGHT });
    return [line, fits && label(at, COUNT_TOP - 8, "start", text, "text.switch-label")];
  });
}

function describe({ time, count, added, removed, group, outage, incomplete }, name) {
  return [
    `${moment(time, history.end)} to ${clock(time + history.step)}`,
    count != null && `${counted(count, NOUNS[name])} from group ${group}`,
    change(added, removed),
    outage && "a time without data",
    incomplete && "some changes were not counted",
  ].filter(Boolean).join(" · ");
}

function summarise(slots, name) {
  const sum = (field) => slots.reduce((total, slot) => total + slot[field], 0);
  const since = Math.max(history.since, history.start);
  return [
    `${change(sum("added"), sum("removed"))} ${NOUNS[name]}s since ${moment(since, history.end)}`,
    `a bar is ${duration(history.step)}`,
    slots.some((slot) => slot.outage) && "shaded: no data",
    slots.some((slot) => slot.incomplete) && "some changes were not counted",
  ].filter(Boolean).join(" · ");
}

function point(time) {
  const inside = Math.min(Math.max(time, history.start, history.since), history.end - 1);
  pointed = Math.floor(inside / history.step) * history.step;
  showPlot();
}

export function wirePlot() {
  const plot = $("plot");
  const leave = () => { pointed = null; showPlot(); };
  plot.onpointerleave = plot.onblur = leave;
  plot.onpointermove = (event) => {
    if (history) point(timeScale().timeAt(event.clientX - plot.getBoundingClientRect().left));
  };
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (history && move) point((pointed ?? history.end) + move * history.step);
  };
  $("plotted").onchange = () => showPlot();
  new ResizeObserver(() => showPlot()).observe(plot);
}
