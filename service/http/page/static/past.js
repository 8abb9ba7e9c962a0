// The past, from the journal: one route's verdict over time, and the page as of a moment.

import { address, here, isoMoment, link, linkHere } from "./address.js";
import { LiveAnswer } from "./api.js";
import { h, terms } from "./dom.js";
import { answered, card, empty, switches, toneOf, verdictWord } from "./parts.js";
import { NOUNS, cause, changeSizes, duration, fullMoment, listed, moment, number, record, sentence } from "./words.js";

const SPANS = { "1h": "1h", "24h": "24h", "7d": "7d", all: "All" };
const LANES = ["valid", "not-found", "invalid", null];
const LANE_HEIGHT = 22, PERIODS_LISTED = 100, RENEW_SECONDS = 5;
const SUGGESTIONS = ["1m ago", "1h ago", "24h ago", "7d ago"];
const NO_JOURNAL = "The past is not recorded, because the config has no [journal] section.";

const timeline = new LiveAnswer("api/v1/history/timeline");
const past = new LiveAnswer("page/moment");

export function timelineCard(status, { prefix, origin }, { span = "all", at }) {
  const title = "Verdict over time";
  if (!status.has_journal) return card(title, null, empty(NO_JOURNAL));
  const query = { prefix, origin: String(origin ?? "{0}"), since: span !== "all" && `${span} ago` };
  // The journal is written a moment after a change, so a new snapshot alone is too early a cue.
  const answer = timeline.follow(query, `${status.snapshot_id} ${Math.floor(status.time / RENEW_SECONDS)}`, status.time);
  return card(title, switches("span", SPANS, span), answered(answer, ({ periods, coverage }) => {
    const known = periods.filter(({ end, verdict }) => verdict || end > coverage[0]?.start);
    if (!known.length) return empty("The journal has nothing for this time.");
    const rest = known.length - PERIODS_LISTED;
    return [
      picture(known, at && Date.parse(at) / 1000, status.time),
      h("ol.rows.periods.scroll", known.slice(-PERIODS_LISTED).reverse().map((period) => periodRow(period, status.time))),
      rest > 0 && empty(`The picture has ${number(rest)} earlier periods too. The history command lists them all.`),
    ];
  }));
}

/** Each verdict has a lane of its own, so that the picture does not depend on its colours. */
function picture(periods, marked, now) {
  const [start, end] = [periods[0].start, Math.max(periods.at(-1).end, periods[0].start + 1)];
  const share = (time) => ((time - start) / (end - start)) * 100;
  const lanes = LANES.filter((lane) => lane || periods.some(({ verdict }) => !verdict));
  const bars = periods.map((period) => {
    const width = Math.max(share(period.end) - share(period.start), 0.6); // a short outage must not vanish
    const box = { x: `${Math.min(share(period.start), 100 - width)}%`, width: `${width}%`, y: lanes.indexOf(period.verdict) * LANE_HEIGHT + 4, height: LANE_HEIGHT - 8 };
    return h("rect", { ...box, rx: 2, "data-tone": toneOf(period.verdict) }, h("title", `${moment(period.start, now)}: ${period.verdict ?? "no data"}. ${why(period)}`));
  });
  const height = lanes.length * LANE_HEIGHT;
  const rules = lanes.map((_, at) => h("line.grid", { x1: 0, x2: "100%", y1: (at + 0.5) * LANE_HEIGHT, y2: (at + 0.5) * LANE_HEIGHT }));
  const mark = marked >= start && marked <= end && h("line.marked", { x1: `${share(marked)}%`, x2: `${share(marked)}%`, y1: 0, y2: height });
  return h(
    "div.timeline",
    h("div.lanes", { "aria-hidden": true }, lanes.map((lane) => h("div", (lane ?? "no data").replace("-", " ")))),
    h("svg", { height, role: "img", "aria-label": "The verdict over time. The list below says the same." }, rules, bars, mark),
    h("div.ends.soft", h("span", moment(start, now)), h("span", moment(end, now))),
  );
}

function why({ reason, sources, group, note }) {
  const from = sources.length ? ` from ${listed(sources)}` : reason === "failover" ? ` to group ${group}` : "";
  return reason ? [`${cause(reason)}${from}`, note].filter(Boolean).join(": ") : note && sentence(note);
}

const signed = (added, removed) => [...added.map((item) => `+ ${record(item)}`), ...removed.map((item) => `− ${record(item)}`)].map((line) => h("code", line));

function periodRow(period, now) {
  const { start, end, verdict, added, removed } = period;
  return h(
    "li",
    { key: `${start} ${verdict}` },
    verdict ? linkHere({ at: isoMoment(start) }, moment(start, now)) : h("span", moment(start, now)),
    h("span", verdictWord(verdict), h("span.soft", ` for ${duration(end - start)}`)),
    h("div", why(period) || "It was so already.", signed(added, removed)),
  );
}

/** What was served at `at`. A time such as "2h ago" is then replaced in the URL, so that the link stays true. */
export function followMoment(at, status) {
  // The daemon would read a bare time of day on its own clock, but every time on this page is UTC.
  const answer = past.follow({ at: /^\D*\d\d?:\d\d(:\d\d)?$/.test(at) ? `${at} UTC` : at }, "fixed", status.time);
  if (!answer.value || /^\d{4}-\d\d-\d\dT[\d:.]+Z$/.test(at)) return answer;
  history.replaceState(null, "", address(here().view, { ...here(), at: answer.value.at }));
  return followMoment(answer.value.at, status);
}

export function momentForm(status, at) {
  const field = h("label", "A time in UTC, such as 03:12, 2h ago or 2026-01-31 12:00", h("input", { name: "at", value: at ?? "", required: "", autocomplete: "off" }));
  const body = [
    h("form.fields", { "data-view": "past" }, field, h("button", "Show")),
    h("p.empty.links", "Or go to: ", SUGGESTIONS.map((text) => link("past", { at: text }, text))),
  ];
  return card("The page as of a past moment", null, status.has_journal ? body : empty(NO_JOURNAL));
}

export function pastView(status, { at }, _version, served) {
  if (!at) return momentForm(status);
  const { time, counts, group, since, changes } = served;
  const figures = [["VRPs", number(counts.vrps)], ["ASPAs", number(counts.aspas)], ["Router keys", number(counts.router_keys)]];
  const story = Object.keys(counts).length
    ? `${group ? `Group ${group} was answering. ` : ""}This set had been served since ${moment(since, time)}.`
    : "There was no usable data, so queries were refused.";
  return [
    card(`Served at ${fullMoment(time)} UTC`, null, h("dl.figures", terms(figures)), empty(story, " Searches, watches and what-ifs now answer from this set. The health of sources and routers is not recorded.")),
    momentForm(status, at),
    card("The changes that led up to it", null, h("ol.rows.periods", changes.toReversed().map((entry, at) => entryRow(entry, at, time)))),
  ];
}

function entryRow(entry, key, now) {
  const [added, removed] = [entry.added, entry.removed].map((side) => Object.keys(NOUNS).flatMap((name) => side[name] ?? []));
  const all = [entry.added_counts, entry.removed_counts].flatMap(Object.values).reduce((sum, count) => sum + count, 0);
  const rest = all - added.length - removed.length;
  return h(
    "li",
    { key },
    linkHere({ at: isoMoment(entry.time) }, moment(entry.time, now)),
    h("span", changeSizes(entry.added_counts, entry.removed_counts) || "no records changed"),
    h("div", why(entry), entry.serial != null && h("span.soft", `, sent to routers as serial ${entry.serial}`), signed(added, removed), rest > 0 && h("code", `and ${number(rest)} more`)),
  );
}
