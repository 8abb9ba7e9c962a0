// Events, routers, and the facts about what is running.

import { $, h, icon, show, table, terms, toned } from "./page-dom.js";
import { NOUNS, bytes, change, clock, day, duration, listed, number } from "./page-words.js";

const CAUSES = { expired: " by expiry", failover: " by a failover", configuration_changed: " by a config change", hold_ended: " at the end of a hold", pinned: " by a pin", unpinned: " at the end of a pin" };
const ROUTER_COLUMNS = {
  Address: "",
  Protocol: ".optional",
  Serial: ".number",
  Behind: ".number",
  "Connected for": ".number",
  Queries: ".number.optional",
  Sent: ".number",
};

export function showEvents(status, changes) {
  const events = [...status.notices.map(noticeEvent), ...($("with-changes").checked ? changes.map(changeEvent) : [])];
  const rows = events.sort((a, b) => a.time - b.time).reverse().map(({ key, time, mark, text }, at) => [
    day(time) !== day((events[at - 1] ?? status).time) && h("li.day", { key: day(time) }, day(time)),
    h("li", { key }, h("time", clock(time)), mark || h("span"), h("div", text)),
  ]);
  show($("events"), rows.length ? h("ol", rows) : h("p.empty", "Nothing has happened yet."));
}

const noticeEvent = ({ time, level, text }) => ({ key: `${time} ${text}`, time, text, mark: level === "warning" && icon("warn", "warning") });

function changeEvent({ snapshot_id: key, time, reason, added, removed, sample }) {
  const classes = Object.keys(NOUNS).filter((name) => added[name] || removed[name]);
  const sizes = classes.map((name) => `${change(added[name], removed[name])} ${NOUNS[name]}s`);
  const rest = classes.reduce((total, name) => total + (added[name] ?? 0) + (removed[name] ?? 0), -sample.length);
  const lines = rest ? [...sample, `and ${number(rest)} more`] : sample;
  return { key, time, text: [sizes.join(", "), CAUSES[reason], lines.map((line) => h("code", line))] };
}

export function showRouters({ routers, time }) {
  // It stays once it has been seen: that the last router has left is news.
  if (routers.length) $("routers-card").hidden = false;
  show($("routers-note"), `${number(routers.length)} connected`);
  const rows = routers.map((router) => {
    const address = router.host.includes(":") ? `[${router.host}]:${router.port}` : `${router.host}:${router.port}`;
    return h(
      "tr",
      { key: address },
      h("td", address, router.sending && h("span.soft", " · sending")),
      h("td.optional", router.version == null ? "no query yet" : `RTR version ${router.version}`, router.tls && ", TLS", router.ssh && ", SSH"),
      h("td.number", String(router.serial ?? "–")),
      h("td.number", router.changes_behind === 0 ? "current" : duration(router.lag)),
      h("td.number", duration(time - router.connected_at)),
      h("td.number.optional", number(router.queries)),
      h("td.number", bytes(router.bytes_sent)),
    );
  });
  show($("routers"), rows.length ? table(ROUTER_COLUMNS, h("tbody", rows)) : h("p.empty", "No router is connected."));
}

export function showFacts(status) {
  const recorded = (wanted) => {
    const records = status.ledger.records.filter(({ state }) => state === wanted);
    return listed(records.map(({ path }) => path.join(".") || "a change in the files"), 8);
  };
  const files = { true: ", not as in the files", false: ", as in the files" }[status.differs_from_files];
  const facts = [
    ["Config", [`revision ${status.config_revision.revision}`, files]],
    ["Needs a reload", recorded("queued_for_reload")],
    ["Rejected", recorded("rejected")],
    ["Left off", status.left_off.map(({ path, problems }) => `${path.join(".")}: ${problems.join("; ")}`).join("; ")],
    ["Store", status.store_error ? toned("warn", status.store_error) : status.persisted_revision && `holds revision ${status.persisted_revision.revision}`],
    ["Snapshot", h("code", status.snapshot_id)],
    ["Slow to end", status.retiring_workers.map(({ task, source_id }) => (source_id ? `${task} of ${source_id}` : task)).join(", ")],
  ];
  show($("facts"), terms(facts));
}
