// Whether all is well, and why not: at the top of the page, and in its tab.

import { $, ICONS, h, show, state, terms } from "./page-dom.js";
import { groupsOf } from "./page-sources.js";
import { counted, duration, listed, number } from "./page-words.js";

const REASONS_SHOWN = 4;

export function showHealth(status) {
  const concerns = concernsOf(status);
  const rest = concerns.length - REASONS_SHOWN;
  const reasons = rest > 1 ? [...concerns.slice(0, REASONS_SHOWN), `And ${rest} more, below.`] : concerns;
  headline(...verdict(status, concerns), reasons);
  const { counts, deadline } = status;
  const figures = [
    ["VRPs", number(counts.vrps)],
    ["ASPAs", number(counts.aspas)],
    ["Router keys", number(counts.router_keys)],
    ["Data expires in", !status.ready ? "–" : deadline == null ? "no limit" : duration(deadline - status.time)],
    ["Failovers", number(status.failovers)],
  ];
  show($("figures"), terms(figures));
}

export function showSilence(why, since) {
  const rest = since ? "Nothing on this page is current." : "Trying again.";
  headline("gone", "No answer from the daemon", `${why[0].toUpperCase()}${why.slice(1)}. ${rest}`, since ? [`Last answer at ${since}.`] : []);
}

function verdict(status, concerns) {
  const groups = groupsOf(status);
  const answering = `Answering from group ${status.active_group}`;
  if (status.pinned_until != null) {
    return ["warn", "Pinned", `A fixed set is served for another ${duration(status.pinned_until - status.time)}, whatever the sources say. Pinned by ${status.pinned_by}.`];
  }
  if (!status.ready) {
    const sources = Object.values(status.sources);
    if (sources.length && sources.every((source) => source.state === "not-loaded")) {
      return ["idle", "Loading", "Queries are refused until the first data arrives."];
    }
    return ["bad", "No data", `${sources.length ? "No group has usable data" : "No source is configured"}, so queries are refused.`];
  }
  if (!status.healthy) return ["warn", "Degraded", `No group is healthy. ${answering}, with the data that it has.`];
  const preferred = groups.slice(0, groups.findIndex((group) => group.id === status.active_group)).filter((group) => group.sources.length);
  if (preferred.length) {
    const names = listed(preferred.map((group) => group.id));
    const loading = preferred.flatMap((group) => group.sources).every((id) => status.sources[id].state === "not-loaded");
    return loading ? ["warn", "Answering, still loading", `${answering} until ${names} has data.`] : ["warn", "Failed over", `${answering}, in place of ${names}.`];
  }
  if (concerns.length) return ["warn", "Healthy, with warnings", `${answering}.`];
  const spares = groups.filter((group) => group.healthy).length - 1;
  return ["good", "Healthy", spares ? `${answering}, with ${counted(spares, "more group")} standing by.` : `${answering}.`];
}

function concernsOf(status) {
  const sources = groupsOf(status).flatMap((group) => group.sources.map((id) => status.sources[id]));
  const byProblem = new Map();
  for (const source of sources.filter(({ state }) => state !== "healthy")) {
    const problem = source.state === "not-loaded" ? `no data yet, ${source.activity}` : source.problem;
    byProblem.set(problem, [...(byProblem.get(problem) ?? []), source.id]);
  }
  const returning = groupsOf(status).filter((group) => group.failback_at != null);
  const about = (subject, problem) => [h("b", subject), `: ${problem}`];
  return [
    ...returning.map(({ id, failback_at }) => about(`Group ${id}`, `healthy again; it takes over in ${duration(failback_at - status.time)}`)),
    status.store_error && about("Store", status.store_error),
    status.journal_error && about("Journal", status.journal_error),
    ...status.rtr_servers.map(({ problem }) => problem && about("RTR server", problem)),
    status.pending_reload && about("Config", "the files have changes that are not in effect"),
    ...status.left_off.map(({ path, problems }) => about(`${path.join(".")} is left off`, problems.join("; "))),
    ...[...byProblem].map(([problem, ids]) => about(listed(ids), problem)),
  ].filter(Boolean);
}

function headline(tone, title, sentence, reasons) {
  document.body.dataset.tone = tone;
  show($("headline"), h("h2", state(tone, title)), h("p", sentence));
  show($("reasons"), reasons.map((reason) => h("li", reason)));
  const name = `${title} · rpki-supervisor`;
  if (document.title === name) return;
  document.title = name;
  const [shape, sign] = ICONS[tone];
  const colour = getComputedStyle(document.body).getPropertyValue("--tone");
  const paths = `<path d="${shape}" fill="${colour}"/><path d="${sign}" fill="none" stroke="#fff" stroke-width="2" stroke-linecap="round"/>`;
  $("icon").href = `data:image/svg+xml,${encodeURIComponent(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">${paths}</svg>`)}`;
}
