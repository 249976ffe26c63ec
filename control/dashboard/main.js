// Logs in, and keeps the page in step with the API. The token lasts as long as the tab.

import { element } from "./parts.js";
import { VIEWS } from "./views.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 15000;
const EVENTS_SHOWN = 12;
const PAGE = "?page_size=200";
const LISTINGS = {
  whoami: "",
  status: "",
  alerts: "",
  stats: "",
  mesh: "",
  apps: PAGE,
  routes: PAGE,
  domains: PAGE,
  nodes: PAGE,
};

const [main, form, leave] = ["main", "#login", "#leave"].map((selector) => document.querySelector(selector));
let [events, lastEvent] = [[], undefined];

function say(id, text, className = "") {
  Object.assign(document.getElementById(id), { textContent: text, className });
}

/** With a body it is a POST. What the caller may not see is null. */
async function call(path, body) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: token ? { authorization: `Bearer ${token}` } : {},
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  const reply = await response.json();
  if (response.ok) return reply;
  if (response.status === 403) return null;
  throw Object.assign(new Error(reply.message), { status: response.status });
}

async function followEvents() {
  for (;;) {
    const after = lastEvent;
    const page = await call(after === undefined ? "events" : `events?after_id=${after}`);
    // The refresh at a login may run beside the regular one.
    if (!page || after !== lastEvent) return events;
    [events, lastEvent] = [[...events, ...page.events].slice(-EVENTS_SHOWN), page.last_id];
    if (page.events.length === 0) return events;
  }
}

function section([title, listing, isWide, view], data) {
  const content = view(data);
  if (!content) return [];
  const more = data[listing]?.next_page_token ? [element("p", "quiet", `zctl ${listing} lists the rest.`)] : [];
  const made = element("section", isWide ? "wide" : "", element("h2", "", title), content, ...more);
  made.id = title.toLowerCase();
  return [made];
}

function show(isInside) {
  [main.hidden, leave.hidden, form.hidden] = [!isInside, !isInside, isInside];
  if (isInside) return;
  sessionStorage.removeItem("token");
  [events, lastEvent] = [[], undefined];
  main.replaceChildren();
  for (const id of ["cluster", "state"]) say(id, "");
}

/** Without a leader some listings fail, and the others are still worth showing. */
async function refresh() {
  const [token, faults] = [sessionStorage.getItem("token"), []];
  const spare = (asked) => asked.catch((error) => void faults.push(error));
  const ask = async ([name, query]) => [name, await spare(call(name + query))];
  const data = Object.fromEntries(await Promise.all(Object.entries(LISTINGS).map(ask)));
  data.events = (await spare(followEvents())) ?? events;
  if (token !== sessionStorage.getItem("token")) return;
  const refusal = faults.find((error) => error.status === 401);
  if (refusal) say("refusal", refusal.message, "bad");
  show(!refusal);
  if (refusal) return;
  if (!data.status || !data.whoami) return say("state", `Out of date: ${faults[0]?.message}`, "mark bad");
  const { cluster, node, revision, leader } = data.status;
  say("cluster", `${cluster}, revision ${revision}, seen from ${node} by ${data.whoami.name}`);
  const fault = leader ? faults[0]?.message : "No leader";
  say("state", fault ?? "Live", fault ? "mark wait" : "mark good");
  // Somebody may be copying from it.
  if (getSelection().isCollapsed) main.replaceChildren(...VIEWS.flatMap((view) => section(view, data)));
}

async function keepRefreshing() {
  try {
    if (sessionStorage.getItem("token") && !document.hidden) await refresh();
  } finally {
    setTimeout(keepRefreshing, REFRESH_MS);
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { user, password } = Object.fromEntries(new FormData(form));
  say("refusal", "");
  try {
    const token = user ? (await call("login", { user, password, read_only: true })).token : password.trim();
    sessionStorage.setItem("token", token);
    form.reset();
    await refresh();
  } catch (error) {
    say("refusal", error.message, "bad");
  }
});

leave.addEventListener("click", () => {
  call("logout", {}).catch(() => {});
  show(false);
});

show(sessionStorage.getItem("token") !== null);
keepRefreshing();
