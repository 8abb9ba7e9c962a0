// The table of groups and their sources.

import { $, h, show, state, table, terms, toned } from "./dom.js";
import { counted, duration, moment, number } from "./words.js";

const FILTER_FROM = 9;
const TONES = { healthy: "good", degraded: "warn", failed: "bad", expired: "bad", "not-loaded": "idle" };
const BASES = { stated: "as the document states", modified: "by its modification time", "first-fetched": "when first fetched" };
const COLUMNS = {
  Source: ".optional",
  State: ".c-state",
  VRPs: ".number.c-count",
  ASPAs: ".number.c-small.optional",
  Keys: ".number.c-small.optional",
  Age: ".number.c-time",
  "Time left": ".number.c-left",
};
const ACROSS = Object.keys(COLUMNS).length;

const opened = new Set();
let status = null;

export function showSources(latest = status) {
  status = latest;
  const all = Object.values(status.sources);
  const filtering = all.length >= FILTER_FROM;
  $("source-filter").hidden = !filtering;
  show($("sources-note"), all.length > 0 && `${all.filter((s) => s.state === "healthy").length} of ${all.length} healthy`);
  const wanted = filtering ? filter() : () => true;
  const bodies = groupsOf(status).map((group) => {
    const sources = group.sources.map((id) => status.sources[id]).filter(wanted);
    return sources.length > 0 && h("tbody", { key: group.id }, groupRow(group), sources.map(sourceRows));
  });
  const nothing = h("p.empty", all.length ? "No source matches." : "No source is configured.");
  show($("sources"), bodies.some(Boolean) ? table(COLUMNS, bodies) : nothing);
}

/** Most preferred first. An object would put ids that look like numbers in an order of its own. */
const groupsOf = (status) => Object.values(status.groups).sort((a, b) => a.priority - b.priority);

function filter() {
  const [text, problems] = [$("source-search").value.trim().toLowerCase(), $("only-problems").checked];
  return (s) => !(problems && s.state === "healthy") && `${s.id} ${s.group} ${s.endpoint}`.toLowerCase().includes(text);
}

function groupRow(group) {
  const short = status.incidents.some(({ kind, group: id }) => kind === "short" && id === group.id);
  const standing = short ? "short" : group.healthy ? "standing by" : group.usable ? "not healthy" : "no usable data";
  const part = group.id === status.active_group ? h("span.tag.on", status.pinned_until == null ? "answering" : "answers after the pin") : h("span.tag", standing);
  const failback = group.failback_at != null && `, takes over in ${duration(group.failback_at - status.time)}`;
  const heading = [h("b", group.id), part, h("span.soft", `priority ${group.priority}`, failback)];
  return h("tr.group", { key: "group" }, h("th", { colspan: ACROSS, scope: "rowgroup" }, heading));
}

function sourceRows(source) {
  const { id, counts } = source;
  const open = opened.has(id);
  const row = h(
    "tr",
    { key: `row ${id}`, "data-source": id },
    h("td.name", { title: `${id} ${source.endpoint}` }, h("button", { value: id, "aria-expanded": open }, id), h("span", source.endpoint)),
    h("td", state(TONES[source.state], source.state.replace("-", " "))),
    h("td.number", number(counts.vrps)),
    h("td.number.optional", number(counts.aspas)),
    h("td.number.optional", number(counts.router_keys)),
    h("td.number", duration(source.age)),
    h("td.number", timeLeft(source)),
  );
  const more = [remarks(source), open && h("dl.facts", details(source))].filter(Boolean);
  return [row, more.length > 0 && h("tr.more", { key: `more ${id}` }, h("td", { colspan: ACROSS }, more))];
}

function timeLeft({ age, time_left: left }) {
  if (left == null) return age == null ? "–" : "no limit";
  const share = left / (left + Math.max(age, 0)) || 0;
  const tone = share > 0.25 ? "idle" : "warn";
  const fill = h("rect", { width: `${Math.ceil(share * 100)}%`, height: "100%" });
  return [duration(left), h("svg.meter", { "data-tone": tone, "aria-hidden": true }, fill)];
}

/** What deserves a line without being asked for. */
function remarks(source) {
  const well = source.state === "healthy";
  const retry = source.activity === "waiting" && source.next_try != null;
  const notes = [
    !well && (retry ? `next try in ${duration(Math.ceil(source.next_try - status.time))}` : source.activity !== "idle" && source.activity),
    source.counts.vrps != null && !source.in_view && "left out of its group's view",
    source.held > 0 && `${counted(source.held, "withdrawn record")} held`,
    source.supplement && "a supplement",
    source.handover && "still its predecessor's data",
    source.skipped > 0 && `skipped ${counted(source.skipped, "malformed record")}`,
  ].filter(Boolean);
  const problem = source.state !== "not-loaded" && source.problem;
  if (!problem && !notes.length) return null;
  const cause = problem && toned(TONES[source.state], problem);
  return h("p.clamp", cause, notes.length > 0 && h("span.soft", problem && " · ", notes.join(" · ")));
}

function details(source) {
  const at = (time) => time != null && moment(time, status.time);
  const counts = [counted(source.updates, "update"), counted(source.errors, "error"), counted(source.large_withdrawals, "large withdrawal")];
  return terms([
    ["Endpoint", source.endpoint],
    ["Doing", source.activity],
    ["Session", source.session != null && `RTR version ${source.version}, session ${source.session}, serial ${source.serial}`],
    ["Document", source.generated_at != null && `${source.dialect}, generated ${at(source.generated_at)} (${BASES[source.time_basis]})`],
    ["Deadline", at(source.deadline)],
    ["So far", counts.join(", ")],
    ["Last error", source.last_error && `${at(source.last_error_at) || ""} ${source.last_error}`],
    ["Notes", source.notes.join("; ")],
  ]);
}

export function wireSources() {
  const again = () => status && showSources();
  $("source-filter").oninput = again;
  $("sources").onclick = ({ target }) => {
    if (target.tagName !== "BUTTON") return;
    if (!opened.delete(target.value)) opened.add(target.value);
    again();
  };
}
