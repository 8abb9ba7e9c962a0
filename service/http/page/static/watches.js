// The watched routes: which of them are invalid, and what a change of ROAs would do to them.

import { address, link } from "./address.js";
import { LiveAnswer } from "./api.js";
import { $, h, show, state, table, terms, toned } from "./dom.js";
import { answered, card, empty, pager, problem, routeLink, verdictWord } from "./parts.js";
import { counted, listed, moment, number, routeText, sentence } from "./words.js";

const NO_WATCH = "No routes are watched. Name your route files in a [service.watch.ID] section of the daemon's config.";

const invalid = new LiveAnswer("page/watch");
const effect = new LiveAnswer("page/what-if");

const shares = (counts) => [
  counts.invalid ? state("bad", `${number(counts.invalid)} invalid`) : state("good", "none invalid"),
  h("span.soft", ` · ${number(counts.valid)} valid · ${number(counts["not-found"])} not found`),
];

function standing({ routes, counts, vrps }) {
  if (counts.valid == null) return h("span.soft", "no verdicts without data");
  return routes ? shares(counts) : h("span.soft", counted(vrps, "VRP"));
}

export function showWatches(status) {
  const watches = Object.values(status.watches);
  $("watches-card").hidden = !watches.length;
  show($("watches"), watches.map((watch) => h("li.links", { key: watch.id }, link("watches", { id: watch.id }, watch.id), h("span", standing(watch)))));
}

/** Changes when the verdicts of the watched routes may have: with the data, or with a route file. */
const versionOf = (status, version) =>
  JSON.stringify([version, Object.values(status.watches).map(({ id, routes, files }) => [id, routes, files])]);

export function watchesView(status, { id, page, at }, version) {
  const watches = Object.values(status.watches);
  if (!watches.length) return card("Watches", null, empty(NO_WATCH));
  const watch = id ? watches.find((each) => each.id === id) : watches.find(({ counts }) => counts.invalid) ?? watches[0];
  const tabs = watches.length > 1 && h("div.choice", { key: "tabs" }, watches.map((each) =>
    h("a", { href: address("watches", { id: each.id }), "aria-current": each === watch || null }, each.id)));
  if (!watch) return [tabs, card("Watches", null, empty(`There is no watch ${id}. `, link("watches", {}, "See the others")))];
  const routes = watch.routes > 0 && answered(invalid.follow({ id: watch.id, page, at }, versionOf(status, version), status.time), (found) => {
    const rows = found.rows.map((route) => h("tr", { key: routeText(route) }, h("td", routeLink(route)), h("td", sentence(route.reason))));
    const list = rows.length ? h("div.stacked", table({ Route: "", "Why it is invalid": "" }, h("tbody", rows))) : empty("No route is invalid.");
    return card(`Invalid routes of ${watch.id}`, h("span", shares(found.counts)), at && empty("These are today's routes, checked against the set of that moment."), list, pager(found));
  });
  return [tabs, routes, !at && card(`Watch ${watch.id}`, null, h("dl.facts", facts(watch, status.time)))];
}

function facts(watch, now) {
  const { webhook } = watch;
  const file = ({ path, routes, modified_at: time, error }) =>
    h("p", h("code", path), routes != null && `: ${counted(routes, "route")}, written ${moment(time, now)}`, error && [" ", toned("warn", `It cannot be used: ${error}`)]);
  return terms([
    ["Problem", watch.error && toned("warn", watch.error)],
    ["Files", watch.files.length > 0 && watch.files.map(file)],
    ["Expiring", watch.expiring > 0 && toned("warn", `${counted(watch.expiring, "valid route")} will lose the last matching VRP within 30 minutes`)],
    ["Valid only by a hold", Object.entries(watch.protected).filter(([, count]) => count).map(([source, count]) => `${counted(count, "route")} by that of ${source}`).join(", ")],
    ["VRPs followed", watch.vrps > 0 && number(watch.vrps)],
    ["Alerts", number(watch.alerts)],
    ["Last alert", watch.last_alert && `${moment(watch.last_alert_at, now)} ${watch.last_alert}`],
    ["Webhook", webhook && [`${number(webhook.delivered)} delivered, ${number(webhook.queued)} waiting, ${number(webhook.undelivered)} given up `, webhook.error && toned("warn", webhook.error)]],
  ]);
}

export function whatIfView(status, { add, remove, routes, list, page, at }, version) {
  const box = (name, label, text, placeholder) => h("label", label, h("textarea", { name, rows: 3, placeholder, spellcheck: false, autocapitalize: "off" }, text));
  const form = h(
    "form.fields",
    { "data-view": "what-if" },
    box("add", "ROAs to add", add, "192.0.2.0/23-24 AS64496"),
    box("remove", "ROAs to remove", remove, "192.0.2.0/24 AS64496"),
    box("routes", "Routes to check, if you like", routes, "192.0.2.0/25 AS64496"),
    h("button", "Show the effect"),
  );
  const question = card("What if ROAs changed?", h("span.soft", "One on each line. Nothing is changed in the daemon."), form);
  if (!add && !remove) return [question, routes && problem("Nothing would change", "Give a ROA to add or to remove.")];
  return [question, answered(effect.follow({ add, remove, routes, list, page, at }, versionOf(status, version), status.time), (found) => {
    const supposing = [found.added.length && `with ${listed(found.added)}`, found.removed.length && `without ${listed(found.removed)}`].filter(Boolean).join(", and ");
    return [
      card(routes ? "Effect on your routes" : "Effect on the ROAs' own routes", null, empty([sentence(supposing), ...found.notes].join(" ")), found.routes.length > 0 && steps(found.routes)),
      found.watches.length ? found.watches.map(watchEffect) : card("Effect on watched routes", null, empty(NO_WATCH)),
    ];
  })];
}

function watchEffect(watch) {
  const counts = Object.entries(watch.counts).map(([step, count]) => `${number(count)} ${step.replaceAll("-", " ")}`);
  const summary = watch.total ? `${number(watch.total)} of its ${counted(watch.routes, "route")} would change: ${counts.join(", ")}.` : `None of its ${counted(watch.routes, "route")} would change.`;
  return card(`Effect on watch ${watch.id}`, null, empty(summary), watch.total > 0 && steps(watch.rows), pager(watch, watch.id));
}

function steps(routes) {
  const rows = routes.map((route) => h(
    "tr",
    { key: routeText(route) },
    h("td", routeLink(route)),
    h("td.tight", route.before === route.verdict ? "stays " : [verdictWord(route.before), " becomes "], verdictWord(route.verdict)),
    h("td", sentence(route.reason)),
  ));
  return h("div.stacked", table({ Route: "", Verdict: "", "The reason afterwards": "" }, h("tbody", rows)));
}
