// Asking the server, no more often than it can bear.

const TIMEOUT_MILLISECONDS = 20000;
// A large store is asked less often, so that watching it takes no more than this share of the server's time.
const BUSY_SHARE = 1 / 20;
const LONGEST_WAIT_MILLISECONDS = 15000;
// The quickest of this many answers sets the pace, so that one pause of the server's does not.
const ANSWERS_TIMED = 3;

// Without any user name and password that the address bar holds, which fetch refuses.
export const page = location.origin + location.pathname;

const answers = new Map();
const timings = new Map();

export async function ask(path, method = "GET") {
  const options = { method, signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS), headers: { "x-transom-page": "1" } };
  const response = await fetch(`${page}/api/${path}`, options).catch(() => null);
  const body = await response?.json().catch(() => null);
  if (response?.ok && body) return body;
  if (body?.error?.code === "signed_out") location.reload();
  throw Object.assign(new Error(body?.error?.message ?? "Transom does not answer."), { code: body?.error?.code });
}

// The last answer of this kind, if it is to the same question and not yet due again.
export async function askPaced(kind, path) {
  const last = answers.get(kind);
  const began = performance.now();
  if (last?.path === path && began < last.began + last.wait) return last.body;
  const body = await ask(path);
  const times = [...(timings.get(kind) ?? [0]), performance.now() - began].slice(-ANSWERS_TIMED);
  timings.set(kind, times);
  answers.set(kind, { path, body, began, wait: Math.min(Math.min(...times) / BUSY_SHARE, LONGEST_WAIT_MILLISECONDS) });
  return body;
}

export const longestWait = () => Math.max(0, ...[...answers.values()].map(({ wait }) => wait));
export const dropAnswers = () => answers.clear();
