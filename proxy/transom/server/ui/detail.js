// One conversation: its figures, chart, windows, notes and side requests.

import { showChart } from "./chart.js";
import { against, cacheFigure, costFigures, costRemarks, showFigures, showRemarks } from "./costs.js";
import { showIncidents } from "./incidents.js";
import { reloadRequest, showRequests } from "./request.js";
import { byId, clock, count, element, exact, link, modelName, short, sync, whose, write } from "./text.js";
import { reloadWindows, showWindows } from "./windows.js";

const MOST_SIDE_REQUESTS = 20;
const NOTES_OPEN = 3;

export function showDetail(detail) {
  const { conversation, side_of: main, incidents, requests, windows, notes } = detail;
  const { id, title, model, tenant, api, started, used, token_limit: limit, costs } = conversation;
  write(byId("title"), title ?? "Untitled");
  write(byId("about"), `${modelName(model)} · ${whose(tenant)} · ${api} API · ${id} · since ${clock(started * 1000)}`);
  byId("side-of").hidden = !main;
  byId("side-of").querySelector("a").href = `#${main}`;
  const sides = conversation.side_conversations;
  const [cost] = costFigures(sides ? `Cost, with ${count(sides, "side conversation")}` : "Cost", costs);
  showFigures(byId("figures"), [
    cost,
    cacheFigure(conversation, requests),
    ["Window", exact(conversation.windows), `after ${count(conversation.requests, "request")}`],
    ["Tokens in it", short(used), limit ? `of a limit of ${short(limit)}` : "no known limit"],
  ]);
  byId("untitled").hidden = Boolean(title) || conversation.archived;
  showRemarks(byId("remarks"), costs ? [against(costs), ...costRemarks(costs)] : []);
  showChart(requests);
  showRequests(id, requests);
  showWindows(id, windows);
  showNotes(id, notes);
  showSides(detail);
  byId("trouble").hidden = !incidents.length;
  showIncidents(byId("own-incidents"), incidents, false);
}

// A hidden element still holds its text, and a conversation may be gone because it was forgotten.
export function clearDetail() {
  for (const id of ["title", "about"]) write(byId(id), "");
  for (const id of ["notes", "sides", "own-incidents"]) sync(byId(id), []);
  showRequests(null, []);
  showWindows(null, []);
}

// What was recalled may have come from another conversation, which has now been forgotten.
export function reloadDetail() {
  reloadRequest();
  reloadWindows();
}

function showNotes(id, notes) {
  const make = (note) => {
    const details = element("details", "", element("summary", "", note[0]), element("pre"));
    return Object.assign(details, { open: notes.indexOf(note) < NOTES_OPEN });
  };
  sync(byId("notes"), notes, make, ([name]) => `${id} ${name}`, (details, [, text]) => write(details.lastChild, text));
}

function showSides({ conversation: { sides, side_conversations: number }, side_requests: forks }) {
  const begun = sides.map(({ id, title, model, requests, costs, sub_agent: isAgent }) => {
    const about = [isAgent ? "Sub-agent" : "Same session", modelName(model), count(requests, "request"), costs && `${exact(costs.transom)} weighted tokens`];
    return [id, title ?? id.slice(0, 8), about.filter(Boolean).join(" · ")];
  });
  const newest = forks.slice(-MOST_SIDE_REQUESTS).reverse();
  const branched = newest.map(({ time, model, after, cost }) => {
    const about = [modelName(model), cost !== null && `${exact(cost)} weighted tokens`, clock(time)];
    return [null, after ? `Branched off after request ${exact(after)}` : "On another branch", about.filter(Boolean).join(" · "), time];
  });
  sync(byId("sides"), [...begun, ...branched], ([id, name, about]) => {
    return element("li", "", element("p", "", id ? link(id, name) : name), element("p", "quiet", about));
  });
  const unlisted = number - sides.length + forks.length - newest.length;
  write(byId("more-sides"), unlisted ? `And ${exact(unlisted)} older.` : "");
  byId("beside").hidden = !number && !forks.length;
}
