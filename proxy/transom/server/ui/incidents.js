// Requests that failed or went unmanaged, and handoffs that failed.

import { ago, byId, clock, count, element, exact, link, sync, whose, write } from "./text.js";

const KINDS = { failed: "Failed", unmanaged: "Unmanaged", handoff: "Handoff failed" };

export function showIncidents(holder, incidents, linked) {
  const keyOf = ({ seen, times, ...same }) => JSON.stringify(same);
  sync(holder, incidents, (incident) => row(incident, linked), keyOf, (node, { seen, times }) => {
    const when = node.querySelector("time");
    write(when, times > 1 ? `${exact(times)} times, last ${ago(seen)}` : ago(seen));
    when.title = clock(seen * 1000);
  });
}

export function showIncidentCounts(incidents) {
  const sum = (kind) => incidents.reduce((total, one) => total + (one.kind === kind ? one.times : 0), 0);
  const [failed, unmanaged, handoffs] = Object.keys(KINDS).map(sum);
  const [, value, remark] = byId("to-incidents").children;
  write(value, `${exact(failed)} failed`);
  value.classList.toggle("loss", failed > 0);
  write(remark, `${exact(unmanaged)} unmanaged, ${count(handoffs, "failed handoff")}`);
}

function row({ kind, cause, status, tenant, model, conversation, messages }, linked) {
  const about = linked ? [model, tenant && whose(tenant), status >= 400 && `status ${status}`].filter(Boolean) : [];
  const where = linked && conversation ? [" · ", link(conversation, conversation.slice(0, 8))] : [];
  return element(
    "li", "",
    element("div", "heading", element("span", `badge ${kind}`, KINDS[kind] ?? kind), element("time", "quiet")),
    element("p", "", cause),
    ...messages.map((message) => element("blockquote", "", message)),
    element("p", "quiet", about.join(" · "), ...where),
  );
}
