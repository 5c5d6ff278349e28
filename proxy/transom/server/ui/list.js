// The list of conversations. Rows are kept between polls, so that focus and a click in progress survive.

import { ago, byId, count, element, short } from "./text.js";

let rows = new Map();

export function showList({ conversations, more }, selected) {
  const list = byId("list");
  const kept = new Map(conversations.map(({ id }) => [id, rows.get(id) ?? newRow(id)]));
  for (const [id, row] of rows) if (!kept.has(id)) row.remove();
  rows = kept;
  conversations.forEach((conversation, position) => {
    const row = rows.get(conversation.id);
    fill(row.firstChild, conversation);
    row.firstChild.ariaCurrent = conversation.id === selected ? "true" : null;
    if (list.children[position] !== row) list.insertBefore(row, list.children[position] ?? null);
  });
  const note = more ? `These are the newest ${conversations.length}. Find others by id.` : "";
  byId("list-note").textContent = conversations.length ? note : "No conversation has an id that begins so.";
}

function newRow(id) {
  const parts = ["model", "seen", "size", "id"].map((name) => element("span", name));
  const link = element("a", "", ...parts, element("span", "gauge", element("span")));
  link.href = `#${encodeURIComponent(id)}`;
  return element("li", "", link);
}

function fill(link, conversation) {
  const texts = [
    conversation.model || "(no model)",
    ago(conversation.seen),
    `Window ${conversation.windows} · ${count(conversation.requests, "request")}`,
    conversation.id.slice(0, 8),
  ];
  texts.forEach((text, position) => {
    if (link.children[position].textContent !== text) link.children[position].textContent = text;
  });
  const { used, token_limit: limit } = conversation;
  const gauge = link.lastChild;
  gauge.title = limit ? `${short(used)} of ${short(limit)} tokens used` : `${short(used)} tokens used; no known limit`;
  gauge.firstChild.style.width = `${limit ? Math.min(100, (100 * used) / limit) : 0}%`;
}
