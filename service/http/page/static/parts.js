// The pieces that several views are made of: cards, verdicts, records and pages of a list.

import { address, here, linkHere, searchLink } from "./address.js";
import { Refusal, download } from "./api.js";
import { h, state } from "./dom.js";
import { clock, number, record, routeText, sentence } from "./words.js";

const TONES = { valid: "good", invalid: "bad" };

export const toneOf = (verdict) => TONES[verdict] ?? "idle";

export const verdictWord = (verdict) => state(toneOf(verdict), (verdict ?? "no data").replace("-", " "));

export const card = (title, aside, ...body) =>
  h("section.card.dated", { key: title, "aria-label": title }, h("div.head", h("h2", title), aside), body);

export const empty = (...text) => h("p.empty", text);

export const problem = (title, text) =>
  h("div.card.verdict", { key: "problem", role: "alert", "data-tone": "warn" }, state("warn", title), h("p", text));

/** Shows what `LiveAnswer.follow` gave. An answer that is out of date says so, and loses its colours. */
export function answered({ value, error, stale, time }, describe) {
  if (error) return problem(error instanceof Refusal ? "Cannot answer" : "No answer", sentence(error.message));
  if (!value) return h("p.empty", { key: "waiting" }, "Asking the daemon…");
  const warning = stale && h("p.outdated", state("warn", "Out of date"), ` This is from ${clock(time)}, and the data has changed since.`);
  return [warning, h("div.answer", { key: "answer", "data-stale": stale || null }, describe(value))];
}

export const routeLink = (route) => searchLink(routeText(route));

export const asLink = (asn) => searchLink(`AS${asn}`);

/** Any record on one line, with each of its parts as a link. */
export function recordLinks(item) {
  if (item.prefix) return searchLink(record(item));
  if (item.ski) return [asLink(item.asn), " has the key ", h("code", item.ski)];
  if (!item.providers[0]) return [asLink(item.customer), " has no providers"];
  const count = item.providers.length;
  return [asLink(item.customer), count > 1 ? ` has ${number(count)} providers: ` : " has the provider ", item.providers.map((asn) => [asLink(asn), " "])];
}

/** The links to the other pages of a list. `name` tells the lists of one view apart. */
export function pager({ total, page, pages, offset, rows }, name) {
  const to = (text, wanted, possible) => (possible ? linkHere({ list: name, page: wanted }, text) : h("span.soft", text));
  return pages > 1 && h(
    "div.pager",
    h("span.soft", `${number(offset + 1)} to ${number(offset + rows.length)} of ${number(total)}`),
    [to("First", 1, page > 1), to("Previous", page - 1, page > 1), to("Next", page + 1, page < pages), to("Last", pages, page < pages)],
  );
}

export const choices = (name, label, options, chosen) =>
  h("label", label, h("select", { name }, Object.entries(options).map(([value, text]) => h("option", { key: value, value, selected: value === chosen ? "" : null }, text))));

export const downloadButton = (path, query, name) =>
  h("button.plain.tools", { type: "button", "data-download": JSON.stringify([path, query, name]) }, "Download CSV");

/** A row of links of which one is the view as it is now. */
export const switches = (name, options, chosen) =>
  h("div.choice.tools", Object.entries(options).map(([value, text]) =>
    h("a", { href: address(here().view, { ...here(), [name]: value }), "aria-current": value === chosen || null }, text)));

export function wireDownloads() {
  document.addEventListener("click", async ({ target }) => {
    if (!target.dataset?.download) return;
    await download(...JSON.parse(target.dataset.download)).catch((error) => alert(`The download failed: ${error.message}.`));
  });
}
