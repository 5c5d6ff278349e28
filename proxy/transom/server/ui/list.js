// The list of main lines. It is one stop for the Tab key, and the arrow keys move within it.

import { verdict } from "./costs.js";
import { ago, byId, count, element, link, modelName, short, shortTenant, sync, write } from "./text.js";

const list = byId("list");
const PARTS = ["title", "seen", "model", "id", "size", "verdict"];

export function showList({ conversations, more, unsearched, without_text: withoutText, refusal }, selected, isSearch) {
  sync(list, conversations, newRow, ({ id }) => id, (row, conversation) => {
    fill(row.firstChild, conversation);
    const isOpen = selected && [conversation, ...conversation.sides].some(({ id }) => id.startsWith(selected));
    row.firstChild.ariaCurrent = isOpen ? "true" : null;
  });
  const stop = list.querySelector("a:focus") ?? currentRow() ?? list.querySelector("a");
  if (stop) makeStop(stop);
  const none = isSearch ? "No conversation matches." : "No conversation has had a reply yet.";
  const notes = [
    !conversations.length && (refusal ?? none),
    more && "These are the newest. Search to find others.",
    unsearched && !more && "The text of older conversations was not searched.",
  ];
  write(byId("list-note"), notes.filter(Boolean).join(" "));
  // A search says how many it could not read, and the plain list explains its rows without a title.
  const unread = isSearch ? withoutText : conversations.filter(({ title, archived }) => !title && !archived).length;
  byId("list-no-text").hidden = !unread;
  const consequence = isSearch ? "so only some words could be searched there" : "so there is no title to show";
  write(byId("list-no-text").firstElementChild, `The messages of ${count(unread ?? 0, "conversation")} are not stored, ${consequence}.`);
}

export const currentRow = () => list.querySelector("[aria-current]");
export const openFirstRow = () => list.querySelector("a")?.click();

function makeStop(row) {
  for (const other of list.querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
  row.tabIndex = 0;
}

function newRow({ id }) {
  const row = link(id, ...PARTS.map((name) => element("span", name)), element("span", "gauge", element("span")));
  return element("li", "", Object.assign(row, { className: "", tabIndex: -1 }));
}

function fill(row, conversation) {
  const { title, model, tenant, windows, requests, used, token_limit: limit, side_conversations: sides } = conversation;
  const [cost, tone] = verdict(conversation.costs);
  const texts = [
    title ?? "Untitled",
    ago(conversation.seen),
    `${modelName(model)} · ${shortTenant(tenant)}`,
    conversation.id.slice(0, 8),
    `Window ${windows} · ${count(requests, "request")}${sides ? ` · +${sides} side` : ""}`,
    conversation.costs ? cost : "",
  ];
  texts.forEach((text, position) => write(row.children[position], text));
  row.firstChild.classList.toggle("unknown", !title);
  row.children[5].className = `verdict ${tone}`;
  const gauge = row.lastChild;
  gauge.title = limit ? `${short(used)} of ${short(limit)} tokens used` : `${short(used)} tokens used; no known limit`;
  gauge.firstChild.style.width = `${limit ? Math.min(100, (100 * used) / limit) : 0}%`;
}

list.addEventListener("focusin", ({ target }) => makeStop(target));
list.addEventListener("keydown", (event) => {
  const item = event.target.parentNode;
  const moves = { ArrowDown: item.nextSibling, ArrowUp: item.previousSibling, Home: list.firstChild, End: list.lastChild };
  if (!(event.key in moves)) return;
  event.preventDefault();
  (moves[event.key]?.firstChild ?? (event.key === "ArrowUp" ? byId("filter") : null))?.focus();
});
byId("filter").addEventListener("keydown", (event) => {
  if (event.key !== "ArrowDown") return;
  event.preventDefault();
  list.querySelector("a")?.focus();
});
