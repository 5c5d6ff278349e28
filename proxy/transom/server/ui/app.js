// Polls the server, and decides what is on the page.

import { WEIGHTS, costFigures, costRemarks, showFigures, showRemarks } from "./costs.js";
import { showDetail } from "./detail.js";
import { showIncidentCounts, showIncidents } from "./incidents.js";
import { currentRow, showList } from "./list.js";
import { byId, count, write } from "./text.js";

const POLL_MILLISECONDS = 2000;
const TYPING_MILLISECONDS = 150;
const TIMEOUT_MILLISECONDS = 20000;
// A large store is asked less often, so that watching it takes no more than this share of the server's time.
const BUSY_SHARE = 1 / 20;
const INCIDENTS = "incidents";
// Without any user name and password that the address bar holds, which fetch refuses.
const page = location.origin + location.pathname;
const phone = matchMedia("(max-width: 760px)");

// A title that only one of several workers knows must not come and go.
const titles = new Map();
const answers = new Map();
let open = null;
let newest = "";
let listPlace = 0;
let timer = 0;
let polls = 0;

const chosen = () => location.hash.slice(1).toLowerCase();

async function get(path) {
  const options = { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS), headers: { "x-transom-page": "1" } };
  const response = await fetch(`${page}/api/${path}`, options).catch(() => null);
  const body = await response?.json().catch(() => null);
  if (response?.ok && body) return body;
  if (body?.error?.code === "signed_out") location.reload();
  throw Object.assign(new Error(body?.error?.message ?? "Transom does not answer."), { code: body?.error?.code });
}

// The last answer of this kind, if it is to the same question and not yet due again.
async function paced(kind, path) {
  const [last, began] = [answers.get(kind), performance.now()];
  if (last?.path === path && began < last.due) return last.body;
  const body = await get(path);
  answers.set(kind, { path, body, due: began + (performance.now() - began) / BUSY_SHARE });
  return body;
}

function titled(conversation) {
  if (conversation.title) titles.set(conversation.id, conversation.title);
  conversation.title = titles.get(conversation.id) ?? null;
}

async function refreshList(isCurrent) {
  const query = byId("filter").value.trim().split(/\s+/).slice(0, 8).join(" ");
  const [listing, totals, { incidents }] = await Promise.all([
    paced("listing", `conversations?${new URLSearchParams({ q: query })}`),
    paced("totals", "totals"),
    get("incidents"),
  ]);
  if (!isCurrent()) return;
  const any = totals.conversations > 0 || listing.conversations.length > 0;
  // With none chosen, the page stays on the one that it first showed.
  newest ||= listing.conversations[0]?.id ?? "";
  listing.conversations.forEach(titled);
  keepingPlace(() => {
    const empty = !any && !incidents.length && !chosen();
    byId("empty").hidden = !empty;
    byId("totals").hidden = document.querySelector("main").hidden = empty;
    const name = `Cost of ${count(totals.conversations, "conversation")}`;
    showFigures(byId("total-figures"), totals.conversations ? costFigures(name, totals.costs) : []);
    showRemarks(byId("total-remarks"), totals.costs ? [WEIGHTS, ...costRemarks(totals.costs)] : []);
    showIncidentCounts(incidents);
    showIncidents(byId("all-incidents"), incidents, true);
    showList(listing, chosen() || newest, Boolean(query));
  });
}

async function refreshPane(isCurrent) {
  const id = chosen() || newest || INCIDENTS;
  const known = open?.conversation.id.startsWith(id) ? open : null;
  const path = `conversations/${encodeURIComponent(id)}`;
  let gone = "";
  const news = id === INCIDENTS ? null : await get(`${path}?requests=${known?.conversation.requests ?? ""}`).catch((error) => {
    if (!["no_such_conversation", "no_such_route"].includes(error.code)) throw error;
    [gone, newest] = [error.code === "no_such_route" ? "There is no such conversation." : error.message, ""];
    return null;
  });
  if (!isCurrent()) return;
  open = news && { ...known, ...news };
  keepingPlace(() => {
    Object.assign(byId("gone"), { textContent: gone, hidden: !gone });
    byId("incidents").hidden = id !== INCIDENTS;
    byId("detail").hidden = !open;
    if (!open) return;
    titled(open.conversation);
    showDetail(open, (number) => get(`${path}/windows/${number}`));
  });
}

// What the reader is looking at stays where it is on the screen, whatever is added above it.
function keepingPlace(change) {
  const inView = (node) => node.getBoundingClientRect().bottom > 60 && node.getBoundingClientRect().top < innerHeight;
  const marks = [...document.querySelectorAll("#windows > [open], #all-incidents > li"), ...(phone.matches ? byId("list").children : [])];
  const mark = scrollY > 0 && marks.find(inView);
  const before = mark && mark.getBoundingClientRect().top;
  change();
  if (mark && mark.isConnected && mark.offsetParent) scrollBy(0, mark.getBoundingClientRect().top - before);
}

async function poll() {
  clearTimeout(timer);
  const number = ++polls;
  const isCurrent = () => number === polls;
  const all = chosen() ? Promise.all([refreshList(isCurrent), refreshPane(isCurrent)]) : refreshList(isCurrent).then(() => refreshPane(isCurrent));
  const failure = await all.then(() => "", (error) => error.message);
  if (!isCurrent()) return;
  write(byId("failure"), failure && `${failure} Trying again.`);
  write(byId("status"), failure ? "Not live" : "Live");
  byId("failure").hidden = !failure;
  byId("status").className = failure ? "failing" : "live";
  if (!document.hidden) timer = setTimeout(poll, POLL_MILLISECONDS);
}

function navigate() {
  const wasChosen = document.body.classList.contains("chosen");
  const row = currentRow();
  if (!wasChosen) listPlace = scrollY;
  document.body.classList.toggle("chosen", Boolean(chosen()));
  if (chosen()) {
    // On a phone the pane is all that shows, and must not show the last conversation meanwhile.
    if (phone.matches && !open?.conversation.id.startsWith(chosen())) byId("detail").hidden = true;
    scrollTo(0, phone.matches ? 0 : Math.min(scrollY, byId("totals").offsetHeight));
    byId("pane").focus({ preventScroll: true });
  } else if (phone.matches) {
    newest = open?.conversation.id ?? newest;
    scrollTo(0, listPlace);
    row?.focus({ preventScroll: true });
  }
  poll();
}

history.scrollRestoration = "manual";
byId("base-url").textContent = `export OPENAI_BASE_URL=${new URL("v1", page)}`;
byId("filter").addEventListener("input", () => {
  clearTimeout(timer);
  polls++;
  timer = setTimeout(poll, TYPING_MILLISECONDS);
});
// A link to "#" would scroll to the top before the list's place is restored, and one to the open conversation is no change.
addEventListener("click", (event) => {
  const hash = event.target.closest("a")?.getAttribute("href");
  if (!hash?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (hash !== (location.hash || "#")) history.pushState(null, "", hash);
  navigate();
});
document.addEventListener("visibilitychange", poll);
addEventListener("hashchange", navigate);
document.body.classList.toggle("chosen", Boolean(chosen()));
poll();
