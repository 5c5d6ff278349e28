// Polls the server, and decides what is on the page.

import { showDetail } from "./detail.js";
import { showList } from "./list.js";
import { byId } from "./text.js";

const POLL_MILLISECONDS = 2000;
const TIMEOUT_MILLISECONDS = 20000;
// Without any user name and password that the address bar holds, which fetch refuses.
const page = location.origin + location.pathname;

let open = null;
let newest = "";
let timer = 0;
let polls = 0;

async function get(path, query) {
  const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
  const response = await fetch(`${page}/api/${path}?${new URLSearchParams(query)}`, { signal }).catch(() => null);
  const body = await response?.json().catch(() => null);
  if (response?.ok && body) return body;
  throw Object.assign(new Error(body?.error?.message ?? "Transom does not answer."), { code: body?.error?.code });
}

// The conversation with what is new added to `known`.
async function load(id, known) {
  const news = await get(`conversations/${encodeURIComponent(id)}`, { after: known?.after ?? 0 });
  if (!known) return news;
  const requests = known.requests.concat(news.requests);
  // Another replica may have committed a step behind the newest that was seen.
  if (requests.length < news.conversation.requests) return load(id, null);
  if (news.after === known.after) return known;
  const handoffs = new Map([...known.handoffs, ...news.handoffs].map((one) => [JSON.stringify(one), one]));
  return { ...news, requests, handoffs: [...handoffs.values()] };
}

async function refresh(isCurrent) {
  const prefix = byId("filter").value.trim().toLowerCase();
  const listing = await get("conversations", { prefix });
  if (!isCurrent()) return;
  const chosen = location.hash.slice(1);
  // With none chosen, the page stays on the one that it first showed.
  newest ||= listing.conversations[0]?.id ?? "";
  const id = chosen || newest;
  const empty = !listing.conversations.length && !prefix && !chosen;
  byId("empty").hidden = !empty;
  document.querySelector("main").hidden = empty;
  document.body.classList.toggle("chosen", Boolean(chosen));
  showList(listing, id);
  if (!id) return;

  let gone = "";
  const loaded = await load(id, open?.conversation.id === id ? open : null).catch((error) => {
    if (error.code !== "no_such_conversation") throw error;
    gone = error.message;
    newest = "";
    return null;
  });
  if (!isCurrent()) return;
  Object.assign(byId("gone"), { textContent: gone, hidden: !gone });
  byId("detail").hidden = !loaded;
  if (loaded && loaded !== open) showDetail({ ...loaded, notes: loaded.notes ?? [] });
  open = loaded;
}

async function poll() {
  clearTimeout(timer);
  const number = ++polls;
  const isCurrent = () => number === polls;
  const failure = await refresh(isCurrent).then(() => "", (error) => error.message);
  if (!isCurrent()) return;
  say("failure", failure && `${failure} Trying again.`);
  say("status", failure ? "Not live" : "Live");
  byId("failure").hidden = !failure;
  byId("status").className = failure ? "failing" : "live";
  if (!document.hidden) timer = setTimeout(poll, POLL_MILLISECONDS);
}

// A screen reader announces every write to these.
function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

byId("base-url").textContent = `export OPENAI_BASE_URL=${new URL("v1", page)}`;
byId("filter").addEventListener("input", poll);
document.addEventListener("visibilitychange", poll);
addEventListener("hashchange", () => {
  scrollTo(0, 0);
  poll();
});
poll();
