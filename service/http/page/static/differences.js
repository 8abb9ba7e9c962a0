// Where the sources disagree: a few lines on the overview, and every record in a view of its own.

import { link } from "./address.js";
import { LiveAnswer } from "./api.js";
import { $, h, show, state, table } from "./dom.js";
import { answered, card, choices, downloadButton, empty, pager, recordLinks } from "./parts.js";
import { NOUNS, counted, duration, listed, number, record } from "./words.js";

const KINDS_ON_OVERVIEW = 3;

const differences = new LiveAnswer("page/differences");

const withData = (status) => Object.values(status.sources).filter(({ state }) => ["healthy", "degraded"].includes(state));

export function showAgreement(status) {
  $("agreement-card").hidden = withData(status).length < 2;
  if ($("agreement-card").hidden) return;
  const answer = differences.follow({}, status.sources_version, status.time);
  show($("agreement"), answered(answer, (found) => found.total
    ? [kinds(found.kinds.slice(0, KINDS_ON_OVERVIEW)), h("p.empty.links", link("differences", {}, found.total > 1 ? `See all ${number(found.total)} records` : "See the record"))]
    : agreement(found, answer.stale)));
}

const agreement = ({ compared }, stale) =>
  empty(`${counted(compared.length, "source")} ${stale ? "were" : "are"} `, state(stale ? "idle" : "good", "in agreement"), " on every record.");

const kinds = (all) => h("ul.rows", all.map(({ class: name, count, holders, missing, trust_anchors: anchors }) => h(
  "li",
  h("b", counted(count, NOUNS[name])),
  ` in ${listed(holders)}, but not in ${listed(missing)}`,
  Object.keys(anchors).length > 0 && h("p.soft", `By trust anchor: ${Object.entries(anchors).map(([ta, size]) => `${ta} ${number(size)}`).join(", ")}`),
)));

export function differencesView(status, { q, lacking, page, at }) {
  const title = "Differences between sources";
  if (at) return card(title, null, empty("The journal records what was served, and not what each source had. ", link("differences", { at: null }, "Compare the sources as they are now")));
  const sources = withData(status);
  const filter = h(
    "form.fields",
    { "data-view": "differences" },
    h("label", "Only this AS or prefix", h("input", { name: "q", value: q ?? "", autocomplete: "off" })),
    choices("lacking", "Missing from", Object.fromEntries([["", "any source"], ...sources.map(({ id }) => [id, id])]), lacking ?? ""),
    h("button", "Filter"),
  );
  const ages = sources.length > 0 && empty(`An older source may only be late. Ages: ${listed(sources.map(({ id, age }) => `${id} ${duration(age)}`), 20)}.`);
  const answer = differences.follow({ q, lacking, page }, status.sources_version, status.time);
  return [card(title, null, filter, ages), answered(answer, (found) => {
    if (!found.total) return card("Records", null, found.disputed ? empty(`The filter matches none of the ${counted(found.disputed, "disputed record")}.`) : agreement(found, answer.stale));
    const rows = found.rows.map((item) => h(
      "tr",
      { key: record(item) },
      h("td", recordLinks(item)),
      h("td.soft", item.ta),
      h("td", { "data-label": "in" }, item.holders.join(", ")),
      h("td", { "data-label": "not in" }, item.missing.join(", ")),
    ));
    const aside = [h("span.soft", number(found.total)), downloadButton("page/differences.csv", { q, lacking }, "differences.csv")];
    return [
      card("Who has what", null, kinds(found.kinds), found.more_kinds > 0 && empty(`And ${counted(found.more_kinds, "smaller difference")}, whose records are below too.`)),
      card("Records", aside, h("div.stacked", table({ Record: "", "Trust anchor": "", "Held by": "", "Missing from": "" }, h("tbody", rows))), pager(found)),
    ];
  })];
}
