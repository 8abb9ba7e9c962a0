// The answer to the search box: verdicts first, then the route's past, then the records.

import { link, searchLink } from "./address.js";
import { LiveAnswer } from "./api.js";
import { h, table, toned } from "./dom.js";
import { answered, asLink, card, choices, downloadButton, empty, pager, recordLinks, routeLink, toneOf, verdictWord } from "./parts.js";
import { timelineCard } from "./past.js";
import { listed, number, record, routeText, sentence } from "./words.js";

const ROLES = {
  customer: "a customer",
  peer: "a peer",
  provider: "a provider",
  "route-server": "a route server",
  "rs-client": "a client of our route server",
};
const EXAMPLES = ["AS64496", "192.0.2.0/24", "192.0.2.1", "192.0.2.0/24 AS64496", "64500 64496"];

const found = new LiveAnswer("page/search");

export function searchView(status, place, version) {
  const { q, role, list, page, at } = place;
  if (!q) return card("Search", null, h("p.empty.links", "For example: ", EXAMPLES.map((text) => searchLink(text))));
  return answered(found.follow({ q, role, list, page, at }, version, status.time), (result) => [
    result.route && routeCard(result, at),
    result.path && pathCard(result, place),
    result.notes.map((note) => h("p.card.empty", note)),
    result.lists.map((each) => listCard(each, result, place)),
    result.route && timelineCard(status, result.route, place),
  ]);
}

const verdictCard = (key, tone, verdict, subject, reason, ...more) =>
  h("div.card.verdict.dated", { key, role: "status", "data-tone": tone }, h("h2", verdictWord(verdict), h("code", subject)), h("p", sentence(reason)), more);

function routeCard({ route, offers, filtered, is_address: isAddress, max_length: maxLength }) {
  const text = routeText(route);
  const wider = offers.map((offer) => h("li", routeLink(offer), verdictWord(offer.verdict)));
  const mayAdd = route.verdict !== "valid" && route.origin && !isAddress;
  return verdictCard(
    "route",
    isAddress ? "idle" : toneOf(route.verdict),
    route.verdict,
    text,
    route.reason,
    isAddress && h("p.note", h("b", `An address has no length, so it was read as ${route.prefix}.`), " The route that carries it is almost certainly shorter.", wider.length > 0 && " These prefixes with a ROA cover it:"),
    wider.length > 0 && h("ul.offers", wider),
    maxLength != null && h("p.note", `A route has no max length, so the -${maxLength} played no part.`),
    filtered.map((line) => h("p.note", sentence(line))),
    mayAdd && h("p.links", link("what-if", { add: text }, "What if it had a ROA?")),
  );
}

function pathCard({ path, hops }, { q }) {
  const role = h("form.fields", { "data-view": "search" }, h("input", { type: "hidden", name: "q", value: q }), choices("role", "Received from", ROLES, path.role));
  return verdictCard("path", toneOf(path.verdict), path.verdict, `path ${hops}`, path.reason, role);
}

function listCard(list, { prefix, hops, route }, { q, at }) {
  const [title, nothing] = {
    covering: [`ROAs that cover ${prefix}`, "No ROA covers it."],
    inside: [`ROAs inside ${prefix}`, "There is no ROA for a more specific prefix."],
    of_origin: [`ROAs of AS${hops}`, "No ROA names it."],
    router_keys: [`Router keys of AS${hops}`],
    own_aspa: [`ASPA of AS${hops}`, "The data has no ASPA for it."],
    customers: [`ASPAs that list AS${hops} as a provider`, "No ASPA lists it."],
    on_path: ["ASPAs of the ASes on the path", "The data has no ASPA for any of them."],
  }[list.name];
  if (!list.total) return route && list.name === "inside" ? null : card(title, null, empty(nothing));
  const aside = [h("span.soft", number(list.total)), downloadButton("page/search.csv", { q, at, list: list.name }, `${list.name}.csv`)];
  return card(title, aside, list.rows[0].prefix ? vrpTable(list.rows, route, at) : otherTable(list.rows, at), pager(list, list.name));
}

function vrpTable(vrps, route, at) {
  const [compared, named] = [vrps[0].asn_matches != null, vrps.some((vrp) => vrp.ta)];
  const rows = vrps.map((vrp) => h(
    "tr",
    { key: record(vrp) },
    h("td", searchLink(vrp.prefix)),
    h("td", `up to /${vrp.max_length}`),
    h("td", asLink(vrp.asn)),
    compared && h("td", fit(vrp)),
    named && h("td.soft", vrp.ta),
    !at && h("td.soft", suppliers(vrp)),
    h("td.number", link("what-if", { remove: record(vrp), routes: route && routeText(route) }, "What if removed?")),
  ));
  const columns = { Prefix: "", "Max length": "", Origin: "", ...(compared && { "This route": "" }), ...(named && { "Trust anchor": "" }), ...(!at && { From: "" }), Try: ".number" };
  return h("div.stacked", table(columns, h("tbody", rows)));
}

function fit({ asn, asn_matches: sameAs, length_fits: fits }) {
  const faults = [!sameAs && (asn ? "has another origin" : "is forbidden by AS0"), !fits && "is too long"].filter(Boolean);
  return faults.length ? toned("bad", faults.join(" and ")) : toned("good", "matches");
}

function otherTable(records, at) {
  const rows = records.map((item) => h("tr", { key: record(item) }, h("td", recordLinks(item)), !at && h("td.soft.tight", suppliers(item))));
  return h("div.stacked", table({ Record: "", ...(!at && { From: "" }) }, h("tbody", rows)));
}

const suppliers = ({ local, sources, held }) => [
  listed([...(local ? ["local assertion"] : []), ...sources]),
  held.length > 0 && [" ", toned("warn", `(withdrawn by ${listed(held)}, and held)`)],
];
