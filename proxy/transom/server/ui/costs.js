// Cost against sending everything, for one conversation or for all.

import { count, dollars, element, exact, percent, short, sync } from "./text.js";

// A loss in money outranks a saving in input, as output and dearer models can eat that. But dollars speak for all
// the requests only if most of those have a price.
function isEaten({ saving, requests, dollars: money }) {
  return money?.saved < 0 && money.everything > 0 && saving >= 0 && 2 * money.requests > requests;
}

// One or two misses are usual, after a pause or a rollover.
const FEWEST_MISSES_TOLD = 3;

export function verdict(costs) {
  if (!costs || costs.saving === null) return ["Not recorded", "unknown"];
  const saving = isEaten(costs) ? costs.dollars.saved / costs.dollars.everything : costs.saving;
  const share = Math.round(100 * saving);
  if (!share) return ["Same cost", ""];
  if (share <= -100) return [`${(1 - saving).toFixed(share > -900 ? 1 : 0)}× as much`, "loss"];
  return share > 0 ? [`${share}% less`, "gain"] : [`${-share}% more`, "loss"];
}

// Each figure is its name, its value, a remark, and the value's class.
export function costFigures(name, costs) {
  const [value, tone] = verdict(costs);
  if (!costs) return [[name, value, "These requests are from before Transom kept costs.", tone]];
  const money = costs.dollars;
  const scope = money?.requests < costs.requests ? ` on ${count(money.requests, "priced request")}` : "";
  const net = money && `about ${dollars(Math.abs(money.saved))} ${money.saved < 0 ? "lost" : "saved"}${scope}`;
  const priced = (part) => `weighted tokens${money ? `, about ${dollars(money[part])}${scope}` : ""}`;
  return [
    [name, value, `${value.endsWith("less") || value.endsWith("more") ? "than" : "as"} sending everything${net ? `; ${net}` : ""}`, tone],
    ["Through Transom", exact(costs.transom), priced("transom")],
    ["Sending everything", exact(costs.everything), priced("everything")],
  ];
}

export function cacheFigure({ costs, cached, forwarded }, requests = []) {
  if (costs?.cached === null) return ["From the cache", "Not reported", "The upstream gives no cache figures.", "unknown"];
  if (!costs && !cached) return ["From the cache", "Not recorded", "No cache reads are on record.", "unknown"];
  const [part, whole] = costs ? [costs.cached, costs.input] : [cached, forwarded];
  const figure = ["From the cache", percent(part, whole)];
  const lastHit = requests.findLastIndex((request) => request.cached > 0);
  const misses = lastHit < 0 ? 0 : requests.length - 1 - lastHit;
  if (misses < FEWEST_MISSES_TOLD) return [...figure, `of ${short(whole)} input tokens`];
  return [...figure, `of ${short(whole)} input tokens, but nothing in the last ${count(misses, "request")}`, "loss"];
}

export const against = (costs) => `${exact(costs.transom)} against ${exact(costs.everything)} weighted tokens.`;

export const WEIGHTS =
  "Sending everything is the whole history on every request, with no Transom. " +
  "A plain input token weighs 1, and cache reads and writes weigh what they cost at the model's list prices. " +
  "For a model with no listed price, they weigh 0.1 and 1.25.";

// What the figures leave out or assume.
export function costRemarks(costs) {
  if (!costs) return [];
  const { requests, written, dollars: money } = costs;
  const some = (number) => (number === requests ? (number === 1 ? "the request" : "all requests") : count(number, "request"));
  const output = `Handoffs and Transom's tools also took ${count(written, "output token")}`;
  return [
    costs.saving < 0 && "Transom's tools, guidance and rollovers cost tokens, which only a long history earns back.",
    isEaten(costs) && "The input weighs less, but it is a loss in dollars, and the percentage is that loss.",
    money && `Dollars are at list prices${money.requests < requests ? `, for the ${some(money.requests)} to models that have one` : ""}.`,
    written && (money ? `${output}: about ${dollars(money.written)}, counted in the dollars saved or lost.` : `${output}.`),
    costs.too_large && `Sent whole, ${some(costs.too_large)} would not have fitted the model. The comparison assumes that everything fits.`,
    costs.without_cache_figures && `The upstream reported no cache figures for ${some(costs.without_cache_figures)}, so both sides count as uncached there.`,
    costs.not_recorded && `The cost of ${count(costs.not_recorded, "earlier request")} is not recorded.`,
  ].filter(Boolean);
}

export function showFigures(holder, figures) {
  sync(holder, figures, ([name, value, remark, tone]) => {
    const parts = [element("dt", "name", name), element("dd", `value ${tone ?? ""}`, value), element("dd", "quiet", remark)];
    return element("div", "figure", ...parts);
  });
}

export function showRemarks(holder, remarks) {
  sync(holder, remarks, (remark) => element("span", "", `${remark} `));
  holder.parentNode.hidden = !remarks.length;
}
