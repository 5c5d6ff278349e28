// One request: what became of each message, and whether a sentence was in view. It is fetched once it is opened.

import { ask } from "./server.js";
import { byId, clock, count, element, exact, quoted, sync, write } from "./text.js";

const TYPING_MILLISECONDS = 250;
// Each fate has a name and a tone.
const FATES = {
  in_view: ["In view", "gain"],
  cut: ["Cut by Transom", "handoff"],
  changed: ["Changed by the client", "handoff"],
  quoted: ["Quoted in the opening", "gain"],
  recalled: ["Recalled", "gain"],
  left_out: ["Left out by Transom", "handoff"],
  dropped: ["Left out by the client", "failed"],
};

const card = byId("request");
const [number, fate, sentence] = ["request-number", "request-fate", "request-sentence"].map(byId);
let conversation = null;
let messages = [];
let loads = 0;
let timer = 0;

export function showRequests(id, requests) {
  number.max = requests.length;
  if (id !== conversation || !card.open) number.value = requests.length;
  if (id === conversation) return;
  conversation = id;
  sentence.value = fate.value = "";
  reloadRequest();
}

export function openRequest(chosen) {
  number.value = chosen;
  card.open ? load() : (card.open = true);
  card.scrollIntoView({ block: "nearest" });
}

// Nothing of the last answer stays on the page meanwhile.
export function reloadRequest() {
  show(null);
  load();
}

// With `before`, the messages older than that id are added to those that are shown.
async function load(before = "") {
  const mine = ++loads;
  if (!card.open || !conversation) return;
  if (!number.validity.valid) return show(null, `Choose a request from 1 to ${exact(number.max)}.`);
  const query = new URLSearchParams({ q: sentence.value.trim(), fate: fate.value, before });
  try {
    const answer = await ask(`conversations/${conversation}/requests/${number.valueAsNumber}?${query}`);
    if (mine === loads) show({ ...answer, messages: [...(before === "" ? [] : messages), ...answer.messages] });
  } catch (error) {
    if (mine === loads) show(null, error.message);
  }
}

function show(answer, why = "") {
  messages = answer?.messages ?? [];
  write(byId("request-summary"), answer ? summaryOf(answer) : why);
  write(byId("request-verdict"), answer?.sought ? verdictOf(answer) : "");
  byId("request-no-text").hidden = !answer?.without_text;
  write(byId("request-no-text").firstElementChild, answer ? count(answer.without_text, "message") : "");
  byId("request-older").hidden = !answer?.more;
  sync(byId("request-added"), answer?.added ?? [], ({ name, text }) => {
    const heading = element("summary", "", element("span", "badge gain", "Added by Transom"), name);
    return element("li", "", element("details", "", heading, quoted(text)));
  });
  sync(byId("request-messages"), messages, (message) => row(message, answer.sought));
}

function summaryOf({ number: request, time, window, untouched, counts }) {
  const each = Object.entries(FATES).filter(([name]) => counts[name]).map(([name, [text]]) => `${text}: ${exact(counts[name])}`);
  return [`Request ${exact(request)}`, clock(time), untouched ? "sent untouched" : `window ${window}`, ...each].join(" · ");
}

function verdictOf({ seen, found, without_text: unread }) {
  if (seen) return "The model had these words in view.";
  if (seen === null) return "Transom cannot tell, since it has not stored all the text that the model had in view.";
  return found || unread ? "The model did not have these words in view." : "No message up to this request has these words. The system prompt is not searched.";
}

function row({ id, role, fate: name, text, shown, seen }, isSearch) {
  const [label, tone] = FATES[name];
  const badges = [element("span", `badge ${tone}`, label)];
  if (isSearch && !seen && shown !== null) badges.push(element("span", "badge handoff", "without these words"));
  const heading = [...badges, element("b", "", `#${id} ${role}`)];
  if (text === null) return element("li", "", element("p", "line", ...heading));
  const parts = shown === null ? [quoted(text)] : [element("p", "", "The model got:"), quoted(shown), element("p", "", "The message:"), quoted(text)];
  const details = element("details", "", element("summary", "", ...heading, element("span", "quiet", text.slice(0, 200))), ...parts);
  return element("li", "", Object.assign(details, { open: isSearch }));
}

fate.append(...Object.entries(FATES).map(([name, [text]]) => new Option(text, name)));
card.addEventListener("toggle", () => load());
card.addEventListener("input", () => {
  loads++;
  clearTimeout(timer);
  timer = setTimeout(load, TYPING_MILLISECONDS);
});
byId("request-older").addEventListener("click", () => load(messages.at(-1).id));
