// The smaller cards of the overview: events, routers, trust anchors, and the facts about what is running.

import { isoMoment, link } from "./address.js";
import { $, h, icon, show, state, table, terms, toned } from "./dom.js";
import { bytes, cause, changeSizes, clock, counted, day, duration, listed, number } from "./words.js";

const NORMAL_LAG = 120; // a router is notified at most once a minute
const SHORT_SHARE = 0.98; // sources that are merely out of step differ by far less
const ROUTER_COLUMNS = {
  Address: "",
  Protocol: ".optional",
  Data: "",
  Serial: ".number.optional",
  "Connected for": ".number.optional",
  Queries: ".number.optional",
  Sent: ".number.optional",
};

export function showEvents(status, changes) {
  const events = [...status.notices.map(noticeEvent), ...($("with-changes").checked ? changes.map(changeEvent) : [])];
  const rows = events.sort((a, b) => a.time - b.time).reverse().map(({ key, time, mark, text }, at) => [
    day(time) !== day((events[at - 1] ?? status).time) && h("li.day", { key: day(time) }, day(time)),
    h("li", { key }, h("time", status.has_journal ? link("past", { at: isoMoment(time) }, clock(time)) : clock(time)), mark || h("span"), h("div", text)),
  ]);
  show($("events"), rows.length ? h("ol", rows) : h("p.empty", "Nothing has happened yet."));
}

const noticeEvent = ({ time, level, text }) => ({ key: `${time} ${text}`, time, text, mark: level === "warning" && icon("warn", "warning") });

function changeEvent({ snapshot_id: key, time, reason, added, removed, sample }) {
  const rest = [added, removed].flatMap(Object.values).reduce((total, count) => total + count, -sample.length);
  const lines = rest ? [...sample, `and ${number(rest)} more`] : sample;
  return { key, time, text: [`${cause(reason)}: ${changeSizes(added, removed)}`, lines.map((line) => h("code", line))] };
}

export function showRouters({ routers, rtr_servers: servers, time }) {
  $("routers-card").hidden = !servers.length;
  const behind = routers.filter((router) => router.changes_behind !== 0).length;
  show($("routers-note"), `${number(routers.length)} connected`, behind > 0 && `, ${number(behind)} behind`);
  const rows = routers.toSorted((a, b) => b.lag - a.lag).map((router) => {
    const address = router.host.includes(":") ? `[${router.host}]:${router.port}` : `${router.host}:${router.port}`;
    return h(
      "tr",
      { key: address },
      h("td", address, router.sending && h("span.soft", " · sending")),
      h("td.optional", router.version == null ? "no query yet" : `RTR version ${router.version}`, router.tls && ", TLS", router.ssh && ", SSH"),
      h("td", lag(router)),
      h("td.number.optional", String(router.serial ?? "–")),
      h("td.number.optional", duration(time - router.connected_at)),
      h("td.number.optional", number(router.queries)),
      h("td.number.optional", bytes(router.bytes_sent)),
    );
  });
  show($("routers"), rows.length ? table(ROUTER_COLUMNS, h("tbody", rows)) : h("p.empty", "No router is connected."));
}

function lag({ changes_behind: changes, lag: seconds }) {
  if (changes === 0) return state("good", "current");
  return [state(seconds > NORMAL_LAG ? "warn" : "idle", `${duration(seconds)} behind`), h("span.soft", ` lacks ${changes == null ? "a full load" : counted(changes, "change")}`)];
}

/** A row for each source that names trust anchors. A count well below that of another source is marked. */
export function showAnchors(status) {
  const sources = Object.values(status.sources).filter((source) => Object.keys(source.trust_anchors).length);
  $("anchors-card").hidden = !sources.length;
  const counts = sources.map((source) => new Map(Object.entries(source.trust_anchors)));
  const names = [...new Set(counts.flatMap((own) => [...own.keys()]))].sort();
  const most = names.map((name) => Math.max(...counts.map((own) => own.get(name) ?? 0)));
  const cell = (count, highest) => h("td.number", count < highest * SHORT_SHARE ? state("warn", number(count)) : number(count));
  const rows = sources.map(({ id }, row) => h("tr", { key: id }, h("th", { scope: "row" }, id), names.map((name, at) => cell(counts[row].get(name) ?? 0, most[at]))));
  const headings = h("tr", h("th", { scope: "col" }, "Source"), names.map((name) => h("th.number", { scope: "col" }, name)));
  show($("anchors"), h("table", h("thead", headings), h("tbody", rows)));
}

export function showFacts(status) {
  const recorded = (wanted) => {
    const records = status.ledger.records.filter(({ state }) => state === wanted);
    return listed(records.map(({ path }) => path.join(".") || "a change in the files"), 8);
  };
  const files = { true: ", not as in the files", false: ", as in the files" }[status.differs_from_files];
  const facts = [
    ["Address", location.host],
    ["Config", [`revision ${status.config_revision.revision}`, files]],
    ["Needs a reload", recorded("queued_for_reload")],
    ["Rejected", recorded("rejected")],
    ["Left off", status.left_off.map(({ path, problems }) => `${path.join(".")}: ${problems.join("; ")}`).join("; ")],
    ["Store", status.store_error ? toned("warn", status.store_error) : status.persisted_revision && `holds revision ${status.persisted_revision.revision}`],
    ["Journal", status.journal_error ? toned("warn", status.journal_error) : status.has_journal && "recording"],
    ["Snapshot", h("code", status.snapshot_id)],
    ["Slow to end", status.retiring_workers.map(({ task, source_id }) => (source_id ? `${task} of ${source_id}` : task)).join(", ")],
  ];
  show($("facts"), terms(facts));
}
