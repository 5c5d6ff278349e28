// Building elements and writing numbers. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function link(id, ...children) {
  return Object.assign(element("a", "link", ...children), { href: `#${encodeURIComponent(id)}` });
}

// A text that may scroll, so the keyboard can reach it.
export const quoted = (text) => Object.assign(element("pre", "", text), { tabIndex: 0 });

// Writing the same text again would end a selection, and a screen reader would announce it.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const held = new WeakMap();

// Makes `holder` show `items`. The element of a key that it had stays as the reader left it: open, selected, focused.
export function sync(holder, items, make, keyOf = JSON.stringify, fill = () => {}) {
  const before = held.get(holder) ?? new Map();
  const now = new Map();
  for (const item of items) {
    const key = keyOf(item);
    now.set(key, before.get(key) ?? now.get(key) ?? make(item));
    fill(now.get(key), item);
  }
  for (const [key, node] of before) if (!now.has(key)) node.remove();
  held.set(holder, now);
  let next = holder.firstChild;
  for (const node of now.values()) {
    // Moving an element takes its focus, so those in its way move.
    if (node.contains(document.activeElement)) while (next !== node) holder.append((next = next.nextSibling).previousSibling);
    if (node === next) next = next.nextSibling;
    else holder.insertBefore(node, next);
  }
}

export const exact = new Intl.NumberFormat("en").format;
export const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
export const count = (number, noun) => `${exact(number)} ${noun}${number === 1 ? "" : "s"}`;
export const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" }).format;
export const modelName = (model) => model || "(no model)";

// Without [keys], a tenant is a digest of the key that its client sends.
const isDigest = (tenant) => /^[0-9a-f]{24}$/.test(tenant);
export const shortTenant = (tenant) => (isDigest(tenant) ? tenant.slice(0, 6) : tenant);
export const whose = (tenant) => (isDigest(tenant) ? `tenant ${tenant} (a digest of its key)` : `key ${tenant}`);

export function dollars(amount) {
  const digits = amount && amount < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return amount.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

export function ago(seconds) {
  const passed = Date.now() / 1000 - seconds;
  const unit = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => passed >= length);
  return unit ? `${Math.floor(passed / unit[0])} ${unit[1]} ago` : "just now";
}
