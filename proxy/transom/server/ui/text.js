// Building elements and writing numbers. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const exact = new Intl.NumberFormat("en").format;
export const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
export const count = (number, noun) => `${exact(number)} ${noun}${number === 1 ? "" : "s"}`;
export const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" }).format;

export function ago(seconds) {
  const passed = Date.now() / 1000 - seconds;
  const unit = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => passed >= length);
  return unit ? `${Math.floor(passed / unit[0])} ${unit[1]} ago` : "just now";
}
