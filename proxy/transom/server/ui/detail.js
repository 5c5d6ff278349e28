// One conversation: its figures, chart, handoffs and notes.

import { showChart } from "./chart.js";
import { byId, clock, count, element, exact, percent, short } from "./text.js";

export function showDetail({ conversation, requests, handoffs, notes }) {
  const { id, model, tenant, api, started, used, token_limit: limit, received, forwarded, cached } = conversation;
  const saved = received - forwarded;
  byId("title").textContent = model || "(no model)";
  byId("about").textContent = `${id} · tenant ${tenant} · ${api} · since ${clock(started * 1000)}`;
  byId("figures").replaceChildren(
    figure("Window", exact(conversation.windows), `after ${count(conversation.requests, "request")}`),
    figure("In the window", short(used), limit ? `of a limit of ${short(limit)}` : "no known limit"),
    figure("Cache share", percent(cached, forwarded), `of ${short(forwarded)} forwarded`),
    saved >= 0
      ? figure("Tokens saved", short(saved), `${percent(saved, received)} of about ${short(received)}`)
      : figure("Tokens saved", "0", `${short(-saved)} added so far`),
  );
  showChart(requests);
  const written = handoffs.map(({ window, text }) => [`From window ${window}`, text]);
  showEntries(byId("handoffs"), written.reverse(), 1);
  showEntries(byId("notes"), notes, 3);
}

function figure(name, value, remark) {
  return element("div", "card", element("dt", "", name), element("dd", "value", value), element("dd", "quiet", remark));
}

const shown = new WeakMap();

// Entries that have not changed stay as the reader left them: open or closed, and selected.
function showEntries(holder, entries, numberOpen) {
  const before = shown.get(holder) ?? new Map();
  const now = new Map();
  entries.forEach(([name, text], position) => {
    const key = JSON.stringify([name, text]);
    now.set(key, before.get(key) ?? entry(name, text, position < numberOpen));
  });
  if (now.size !== before.size || [...now.keys()].some((key) => !before.has(key))) {
    holder.replaceChildren(...now.values());
  }
  shown.set(holder, now);
}

function entry(name, text, open) {
  const details = element("details", "", element("summary", "", name), element("pre", "", text));
  details.open = open;
  return details;
}
