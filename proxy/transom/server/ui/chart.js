// Tokens at each request. A few paths hold it all, so that thousands of requests stay cheap to draw.

import { openRequest } from "./request.js";
import { byId, clock, exact, percent, short } from "./text.js";

const MARGIN = { left: 44, right: 10, top: 14, bottom: 24 };
const FIRST_LABEL_WIDTH = 75;
const MARKS = {
  rollover: (x, _, { top, bottom }) => `M${x} ${top}V${bottom}`,
  reminder: (x, y, { size }) => `M${x - size} ${y}a${size} ${size} 0 1 0 ${2 * size} 0a${size} ${size} 0 1 0 ${-2 * size} 0`,
  fallback: (x, y, { size }) => `M${x} ${y - 1.4 * size}l${1.3 * size} ${2.3 * size}h${-2.6 * size}z`,
  untouched: (x, _, { bottom }) => `M${x} ${bottom}v-6`,
};

const chart = byId("chart");
let requests = [];
let scales = null;
let pointed = null;

export function showChart(all) {
  if (all === requests) return;
  requests = all;
  draw();
}

function draw() {
  const { width, height } = chart.getBoundingClientRect();
  if (!width || !requests.length) return chart.replaceChildren();
  const whole = byId("whole").checked;
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const highest = requests.reduce((most, r) => Math.max(most, r.used, r.limit ?? 0, whole ? r.history : 0), 10) * 1.05;
  const pitch = (right - left) / Math.max(1, requests.length - 1);
  const x = (index) => round(left + index * pitch);
  const y = (tokens) => round(bottom - ((bottom - top) * tokens) / highest);
  scales = { x, y, left, pitch };

  const line = (name) => {
    const steps = requests.map((r, index) => {
      const joined = index && requests[index - 1][name] !== null;
      return r[name] === null ? "" : `${joined ? "L" : "M"}${x(index)} ${y(r[name])}`;
    });
    return steps.join("") + (requests.length === 1 && steps[0] ? `H${right}` : "");
  };
  // A request may make several calls, so what came from the cache is drawn as a share of its window.
  const cached = requests.map((r, index) => `L${x(index)} ${y(r.input ? (r.used * (r.cached ?? 0)) / r.input : 0)}`);
  // Marks shrink as they crowd.
  const windows = requests.filter(({ events }) => events.includes("rollover")).length + 1;
  const frame = { top, bottom, size: Math.max(1.5, Math.min(4, (right - left) / windows / 7)) };
  const marks = Object.entries(MARKS).map(([event, mark]) => {
    const each = requests.map(({ events }, index) => {
      // What came before a request's rollover belongs to the end of the old window.
      const at = index && events.indexOf(event) < events.indexOf("rollover") ? index - 1 : index;
      return events.includes(event) ? mark(x(at), y(requests[at].used), frame) : "";
    });
    return shape("path", { class: event, d: each.join("") });
  });
  const levels = ticks(highest, 5);
  const numbers = ticks(requests.length, Math.floor(width / 90)).map((number) => number || 1);
  const isClearOfTheFirst = (number) => number === 1 || x(number - 1) - x(0) > FIRST_LABEL_WIDTH;
  chart.replaceChildren(
    shape("path", { class: "grid", d: levels.map((tokens) => `M${left} ${y(tokens)}H${right}`).join("") }),
    ...levels.map((tokens) => label(left - 8, y(tokens) + 4, "end", short(tokens))),
    ...[...new Set(numbers)].filter(isClearOfTheFirst).map((number) => {
      const at = x(number - 1);
      return number === 1
        ? label(at, bottom + 18, "start", "request 1")
        : label(at, bottom + 18, at > right - 16 ? "end" : "middle", exact(number));
    }),
    shape("path", { class: "area", d: `${line("used")}V${bottom}H${left}z` }),
    shape("path", { class: "cached", d: `M${left} ${bottom}${cached.join("")}${requests.length === 1 ? `H${right}` : ""}V${bottom}z` }),
    marks[0],
    shape("path", { class: "limit", d: line("limit") }),
    shape("path", { class: "received", d: whole ? line("history") : "" }),
    shape("path", { class: "used", d: line("used") }),
    ...marks.slice(1),
    shape("circle", { class: "cursor", r: 3.5 }),
  );
  chart.classList.toggle("crowded", frame.size < 3);
  point(pointed);
}

// Reads out one request, or with null the newest.
function point(index) {
  if (!chart.lastChild || !requests.length) return;
  const at = Math.max(0, Math.min(index ?? Infinity, requests.length - 1));
  const { time, window, used, history, events, input, cached } = requests[at];
  pointed = index === null ? null : at;
  chart.lastChild.setAttribute("cx", scales.x(at));
  chart.lastChild.setAttribute("cy", scales.y(used));
  const happened = events.filter((event) => !event.startsWith("rollover:"));
  const sizes = `${exact(used)} tokens in window ${window}, about ${short(history)} in the history`;
  const cache = cached === null ? [] : [`${percent(cached, input)} from the cache`];
  byId("readout").textContent = [`Request ${exact(at + 1)}`, clock(time), sizes, ...cache, ...happened].join(" · ");
}

const openPointed = () => openRequest((pointed ?? requests.length - 1) + 1);

const round = (value) => Math.round(value * 10) / 10;

function ticks(highest, most) {
  const rough = Math.max(1, highest / most);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((multiple) => multiple * unit).find((size) => size >= rough);
  return Array.from({ length: Math.floor(highest / step) + 1 }, (_, number) => number * step);
}

function shape(tag, attributes) {
  const made = document.createElementNS(chart.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function label(x, y, anchor, text) {
  const made = shape("text", { x, y, "text-anchor": anchor });
  made.textContent = text;
  return made;
}

for (const name of ["pointermove", "pointerdown"]) {
  chart.addEventListener(name, ({ clientX }) => {
    if (scales) point(Math.round((clientX - chart.getBoundingClientRect().left - scales.left) / scales.pitch));
  });
}
chart.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && point(null));
chart.addEventListener("click", openPointed);
chart.addEventListener("keydown", ({ key }) => {
  if (key === "Enter") openPointed();
  const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (move) point((pointed ?? requests.length - 1) + move);
});
byId("whole").addEventListener("change", draw);
new ResizeObserver(draw).observe(chart);
