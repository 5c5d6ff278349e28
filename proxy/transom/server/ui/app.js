// Polls the server, and decides what is on the page.

import { WEIGHTS, against, cacheFigure, costFigures, costRemarks, showFigures, showRemarks } from "./costs.js";
import { clearDetail, reloadDetail, showDetail } from "./detail.js";
import { offerForgetting } from "./forget.js";
import { showIncidentCounts, showIncidents } from "./incidents.js";
import { currentRow, openFirstRow, showList } from "./list.js";
import { ask, askPaced, dropAnswers, longestWait, page } from "./server.js";
import { byId, count, write } from "./text.js";

const POLL_MILLISECONDS = 2000;
// A tab that nobody is looking at must still lose what has been forgotten.
const HIDDEN_POLL_MILLISECONDS = 60000;
const TYPING_MILLISECONDS = 150;
// A page that is further behind than this does not call itself live.
const LIVE_MILLISECONDS = 3000;
const INCIDENTS = "incidents";
const phone = matchMedia("(max-width: 760px)");

// A title that only one of several workers knows must not come and go.
let titles = new Map();
let open = null;
let newest = "";
let deletion = null;
let listPlace = 0;
let timer = 0;
let polls = 0;
// Enter was pressed in the search field, and the results for what it holds have yet to come.
let opensFirstResult = false;

const chosen = () => location.hash.slice(1).toLowerCase();

function titled(conversation) {
  conversation.title ??= titles.get(conversation.id) ?? null;
}

// Whatever was forgotten, and by whom, no answer from before that is used again.
async function watchDeletions() {
  const before = deletion;
  ({ deletion } = await ask("deletion"));
  if (before === null || before === deletion) return;
  dropAnswers();
  reloadDetail();
}

async function refreshList(isCurrent) {
  const query = byId("filter").value.trim();
  const [listing, totals, { incidents }] = await Promise.all([
    askPaced("listing", `conversations?${new URLSearchParams({ q: query })}`).catch(refusedSearch),
    askPaced("totals", "totals"),
    ask("incidents"),
  ]);
  if (!isCurrent()) return;
  const any = totals.conversations > 0 || listing.conversations.length > 0;
  // With none chosen, the page stays on the one that it first showed.
  newest ||= listing.conversations[0]?.id ?? "";
  listing.conversations.forEach(titled);
  titles = new Map(listing.conversations.map(({ id, title }) => [id, title]));
  keepingPlace(() => {
    const empty = !any && !incidents.length && !chosen();
    byId("empty").hidden = !empty;
    byId("totals").hidden = document.querySelector("main").hidden = empty;
    showTotals(totals);
    showIncidentCounts(incidents);
    showIncidents(byId("all-incidents"), incidents, true);
    showList(listing, chosen() || newest, Boolean(query));
  });
  if (!opensFirstResult) return;
  opensFirstResult = false;
  openFirstRow();
}

function refusedSearch(error) {
  if (error.code !== "invalid_request") throw error;
  return { conversations: [], refusal: error.message };
}

function showTotals({ conversations, costs }) {
  const [cost, ...sums] = costFigures(`Cost of ${count(conversations, "conversation")}`, costs);
  showFigures(byId("total-figures"), conversations ? [cost, ...(costs ? [cacheFigure({ costs })] : [])] : []);
  showFigures(byId("total-sums"), sums);
  showRemarks(byId("total-remarks"), costs ? [against(costs), WEIGHTS, ...costRemarks(costs)] : []);
}

async function askForDetail(id) {
  // A browser would take "." or ".." for part of the path.
  if (!/^[0-9a-f]+$/.test(id)) throw Object.assign(new Error("There is no such conversation."), { code: "no_such_conversation" });
  const known = open?.conversation.id.startsWith(id) ? open : null;
  return { ...known, ...(await ask(`conversations/${id}?requests=${known?.conversation.requests ?? ""}`)) };
}

async function refreshPane(isCurrent) {
  const id = chosen() || newest || INCIDENTS;
  let gone = "";
  const detail = id === INCIDENTS ? null : await askForDetail(id).catch((error) => {
    if (error.code !== "no_such_conversation") throw error;
    gone = error.message;
    newest = "";
    return null;
  });
  if (!isCurrent()) return;
  open = detail;
  keepingPlace(() => {
    Object.assign(byId("gone"), { textContent: gone, hidden: !gone });
    byId("incidents").hidden = id !== INCIDENTS;
    byId("detail").hidden = !open;
    if (!open) return clearDetail();
    titled(open.conversation);
    showDetail(open);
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

async function refresh(isCurrent) {
  await watchDeletions();
  if (chosen()) return Promise.all([refreshList(isCurrent), refreshPane(isCurrent)]);
  // The list says which conversation is the newest.
  await refreshList(isCurrent);
  return refreshPane(isCurrent);
}

function showStatus(text, tone) {
  write(byId("status"), text);
  byId("status").className = tone;
}

async function poll() {
  clearTimeout(timer);
  const number = ++polls;
  const isCurrent = () => number === polls;
  timer = setTimeout(() => byId("failure").hidden && showStatus("Waiting for Transom", "slow"), LIVE_MILLISECONDS);
  const failure = await refresh(isCurrent).then(() => "", (error) => error.message);
  if (!isCurrent()) return;
  clearTimeout(timer);
  write(byId("failure"), failure && `${failure} Trying again.`);
  byId("failure").hidden = !failure;
  if (failure) showStatus("Not live", "failing");
  else if (longestWait() > LIVE_MILLISECONDS) showStatus(`Updated every ${Math.ceil(longestWait() / 1000)} s`, "slow");
  else showStatus("Live", "live");
  timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MILLISECONDS : POLL_MILLISECONDS);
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

function leaveForgotten() {
  open = null;
  newest = "";
  clearDetail();
  byId("detail").hidden = true;
  history.replaceState(null, "", "#");
  navigate();
}

history.scrollRestoration = "manual";
byId("base-url").textContent = `export OPENAI_BASE_URL=${new URL("v1", page)}`;
for (const smallPrint of document.querySelectorAll(".small-print")) smallPrint.open = !phone.matches;
offerForgetting(() => open.conversation, leaveForgotten);
byId("filter").addEventListener("input", () => {
  clearTimeout(timer);
  polls++;
  opensFirstResult = false;
  timer = setTimeout(poll, TYPING_MILLISECONDS);
});
byId("filter").addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Enter" || isComposing) return;
  opensFirstResult = true;
  poll();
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
