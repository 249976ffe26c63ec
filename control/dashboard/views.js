// One section for each listing of the API.

import { element, number, plot, state, table } from "./parts.js";

const quiet = (text) => element("span", "quiet", text);
const place = (it) => quiet(`${it.project}/${it.environment}`);
const time = (ms) => new Date(ms).toLocaleTimeString();
const rates = (series) => (series ? plot(series.points.map((point) => point.rate)) : "");
// The step that has just begun says too little.
const lately = (points) => points.at(-2) ?? points.at(-1);

function load(series) {
  if (!series?.total.memory_bytes) return "";
  return `${number(100 * lately(series.points).cpu)}% CPU, ${number(series.total.memory_bytes / 2 ** 20)} MiB`;
}

function alerts({ alerts }) {
  if (!alerts?.alerts.length) return null;
  const rows = alerts.alerts.map((it) => [state("firing", it.rule), it.subject, it.message, time(it.since_ms)]);
  return table(["Rule", "Subject", "Message", "Since"], rows);
}

function traffic({ stats }) {
  const apps = stats?.series.filter((series) => series.app) ?? [];
  if (apps.length === 0) return element("p", "quiet", "No app has had any in the last five minutes.");
  const across = (join, field) => apps[0].points.map((_, at) => join(apps.map((app) => app.points[at][field])));
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const [rate, errors] = [across(sum, "rate"), across(sum, "errors")];
  const slowest = across((values) => Math.max(...values), "p99_ms");
  const figure = (label, figures, values, tone) =>
    element("figure", "", element("figcaption", "", quiet(label), element("strong", "", figures)), plot(values, tone));
  return element(
    "div",
    "plots",
    figure("Requests a second", number(lately(rate)), rate),
    figure("Errors in five minutes", number(sum(errors)), errors, "bad"),
    figure("p99 of the slowest app", `${number(lately(slowest))} ms`, slowest, "wait"),
  );
}

function destination(route) {
  if (route.split) return Object.keys(route.split.weights).join(", ");
  if (route.redirect) return `redirect to ${route.redirect.to}`;
  if (route.respond) return `respond ${route.respond.status}`;
  return route.like ? `like ${route.like.host}` : route.app;
}

function routes({ routes }) {
  // Health checks run on the node that dials an upstream. Another node knows only whether it reaches that one.
  const word = (it) => (it.node ? ["unreachable", "reachable"] : ["down", "healthy"])[Number(it.healthy)];
  const where = (it) => (it.node ? `${it.address} through ${it.node}` : it.address);
  const health = (it) => state(word(it), [where(it), it.reason].filter(Boolean).join(": "));
  const rows = routes?.routes.map(({ route, upstreams }) => [
    route.host + (route.path === "/" ? "" : route.path),
    place(route),
    destination(route),
    upstreams.length > 0 ? element("div", "", ...upstreams.map(health)) : "",
  ]);
  return rows && table(["Route", "Project", "To", "Upstreams"], rows);
}

function apps({ apps, stats }) {
  const rows = apps?.apps.map((app) => {
    const is = (it) => it.app === app.name && it.project === app.project && it.environment === app.environment;
    const series = stats?.series.find(is);
    const instances = app.instances.map((it) => `${it.state} on ${it.node}`).join(", ");
    const p99 = series?.total.requests ? `${number(series.total.p99_ms)} ms` : "";
    const requests = series ? number(series.total.requests) : "";
    return [app.name, place(app), state(app.status, app.reason), instances, requests, rates(series), p99, load(series)];
  });
  return rows && table(["App", "Project", "State", "Instances", "Requests", "Traffic", "p99", "Load"], rows);
}

function certificates({ domains }) {
  const until = (it) => (it.not_after_ms ? new Date(it.not_after_ms).toLocaleDateString() : "");
  const reason = (it) => (it.source === "internal" ? "" : it.reason);
  const rows = domains?.domains.map((it) => [it.host, state(it.status, reason(it)), it.issuer, until(it)]);
  return rows && table(["Host", "State", "Issuer", "Until"], rows);
}

function nodes({ nodes, mesh, stats }) {
  const rows = nodes?.nodes.map(({ node, status, leader, refusals }) => {
    const series = stats?.series.find((it) => !it.app && it.node === node.name);
    const peer = mesh?.off ? undefined : mesh?.peers.find((it) => it.peer === node.name);
    const path = peer ? state(peer.path, peer.rtt_ms === undefined ? "" : `${number(peer.rtt_ms)} ms`) : "";
    const role = leader ? "leader" : node.role.replace("ROLE_", "").toLowerCase();
    return [node.name, role, state(status, refusals.join("; ")), path, load(series)];
  });
  return rows && table(["Node", "Role", "State", "Mesh path", "Load"], rows);
}

function events({ events }) {
  const about = (it) => [it.subject, it.message].filter(Boolean).join(": ");
  const rows = events.map((it) => [quiet(time(it.time_ms)), it.type, it.actor, about(it)]);
  return table(["Time", "Event", "By", "About"], rows.reverse());
}

// Each has a title, the listing that may have further pages, whether it takes the whole width, and its content.
export const VIEWS = [
  ["Alerts", "alerts", true, alerts],
  ["Traffic", "stats", true, traffic],
  ["Apps", "apps", true, apps],
  ["Routes", "routes", true, routes],
  ["Nodes", "nodes", false, nodes],
  ["Certificates", "domains", false, certificates],
  ["Events", "events", true, events],
];
