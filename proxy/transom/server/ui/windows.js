// A conversation's windows, newest first. What one holds is fetched when it is opened.

import { ask } from "./server.js";
import { byId, clock, count, element, exact, quoted, short, sync, write } from "./text.js";

const AT_ONCE = 20;
const HANDOFFS = { cut: "handoff cut", older: "older handoff", none: "no handoff" };
const holder = byId("windows");

let shown = { id: null };

export function showWindows(id, windows) {
  const isNew = shown.id !== id;
  // Once shown, a window stays, however many come after it.
  const oldest = isNew ? (windows.at(-AT_ONCE)?.number ?? 0) : shown.oldest;
  shown = { id, windows, oldest };
  const newest = windows.filter(({ number }) => number >= oldest).reverse();
  const make = (summary) => newWindow(summary, isNew && summary === newest[0]);
  sync(holder, newest, make, ({ number }) => `${id} ${number}`, fill);
  byId("older").hidden = newest.length === windows.length;
}

export function reloadWindows() {
  for (const details of holder.children) {
    details.loaded = null;
    details.open ? refresh(details) : sync(details.lastChild, []);
  }
}

byId("older").addEventListener("click", () => {
  shown.oldest = shown.windows.filter(({ number }) => number < shown.oldest).at(-AT_ONCE)?.number ?? 0;
  showWindows(shown.id, shown.windows);
});

function newWindow({ number }, open) {
  const parts = [element("b", "", `Window ${number}`), element("span", "cause"), element("span", "badges"), element("span", "quiet")];
  const details = element("details", "window", element("summary", "", ...parts), element("div", "contents"));
  details.addEventListener("toggle", () => refresh(details));
  return Object.assign(details, { open });
}

function fill(details, summary) {
  const { first_request: first, requests, peak, handoff, recalls, untouched } = summary;
  const [, cause, badges, size] = details.firstChild.children;
  const span = requests > 1 ? `Requests ${exact(first)}–${exact(first + requests - 1)}` : `Request ${exact(first)}`;
  write(cause, summary.explanation);
  write(size, `${span} · up to ${short(peak)} tokens · ${clock(summary.time)}`);
  const marks = [
    [HANDOFFS[handoff], "handoff"],
    [recalls && count(recalls, "recall"), ""],
    [untouched && `${exact(untouched)} untouched`, ""],
  ].filter(([text]) => text);
  sync(badges, marks, ([text, tone]) => element("span", `badge ${tone}`, text));
  details.summary = summary;
  refresh(details);
}

async function refresh(details) {
  const { summary } = details;
  const version = JSON.stringify(summary);
  if (!details.open || details.loaded === version) return;
  details.loaded = version;
  const parts = await ask(`conversations/${shown.id}/windows/${summary.number}`).then((contents) => partsOf(summary, contents), (error) => {
    // The next poll tries again.
    details.loaded = null;
    return details.lastChild.firstChild ? null : [["Not loaded", error.message, []]];
  });
  if (!parts || (details.loaded && details.loaded !== version)) return;
  const make = ([name, meaning]) => element("section", "", element("h4", "", name), element("p", "quiet", meaning), element("div"));
  sync(details.lastChild, parts, make, ([name, meaning]) => name + meaning, (section, [, , entries]) => {
    sync(section.lastChild, entries, entry);
  });
}

// Each part is a name, what that means, and its entries: a line, a text, and whether the text is folded away.
function partsOf(summary, { opening, handoff, handoff_given: given, left_out: gaps, tail, shortened, dropped, changed, recalled, calls }) {
  const handoffs = {
    whole: [[null, given]],
    older: [["No new handoff was had, so the model got that of an earlier window.", given]],
    cut: [["It was cut to fit. The model got this:", given], ["As it was written", handoff, true]],
    none: [["The window opened without one."]],
  };
  const passage = ({ request, message, start, stop, text, conversation }) => {
    const source = conversation ? `conversation ${conversation.slice(0, 8)}` : `message #${message}, characters ${exact(start)}–${exact(stop)}`;
    return [`For request ${request}: from ${source}.${text === null ? " Its text is not stored, or has been edited or forgotten." : ""}`, text];
  };
  const parts = [
    ["Untouched", "Transom added no tools and no reminder.", summary.untouched_because ? [[`The reason: ${summary.untouched_because}.`]] : []],
    ["Quiet", "By default, Transom adds no tools and no reminder here.", summary.quiet_because ? [[`The reason: ${summary.quiet_because}.`]] : []],
    ["Handoff", "The model's own summary of the window before.", handoffs[summary.handoff] ?? []],
    ["Opening", "The message that stands for the earlier history, exactly as the model got it.", opening === null ? [] : [[null, opening]]],
    [
      "Left out by Transom",
      "The model does not see this, though the opening may name it and a search can find it.",
      [
        ...(gaps.length ? [[`${ranges(gaps)}. From #${tail} on, the history is in the window.`]] : []),
        ...shortened.map(({ message, kept }) => [`Message #${message} is cut: ${kept}.`]),
      ],
    ],
    [
      "Left out by the client",
      "This is how the window's newest request differs from what the client had sent before.",
      [
        ...(dropped.length ? [[`It no longer sent ${ranges(dropped)}.`]] : []),
        ...(changed.length ? [[`It had changed ${ranges(changed)}.`]] : []),
      ],
    ],
    ["Recalled", "Passages from outside the window that Transom put before a question about them.", recalled.map(passage)],
    [
      "Hidden calls",
      "The model's calls of Transom's tools, such as its own searches. The client never saw them.",
      calls.map(({ request, name, arguments: given, result }) => [`Request ${request}: ${name}`, `${given}\n\n${result}`, true]),
    ],
  ].filter(([, , entries]) => entries.length);
  return parts.length ? parts : [["The whole history", "Nothing is left out of this window, and nothing was recalled.", []]];
}

const ranges = (runs) => runs.map(([first, last]) => (first === last ? `#${first}` : `#${first}–#${last}`)).join(", ");

function entry([line, text, folded]) {
  const texts = text ? [quoted(text)] : [];
  if (folded) return element("details", "", element("summary", "", line), ...texts);
  return element("div", "", ...(line ? [element("p", "", line)] : []), ...texts);
}
