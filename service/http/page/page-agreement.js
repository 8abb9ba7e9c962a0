// Where the sources disagree. Comparing costs the daemon real work, so it is asked for sparingly.

import { request } from "./page-api.js";
import { $, h, show, state } from "./page-dom.js";
import { NOUNS, clock, counted, duration, listed, number, record } from "./page-words.js";

const LEAST_PAUSE_MS = 10_000;
const PAUSE_PER_WORK = 30;
const KINDS_SHOWN = 20, RECORDS_SHOWN = 12;

let compared = null; // which updates of which sources
let notBefore = 0;

export async function showAgreement(status) {
  const holders = Object.values(status.sources).filter(({ counts }) => Object.keys(counts).length);
  const updates = JSON.stringify(holders.map(({ id, incarnation, updates, counts }) => [id, incarnation, updates, counts]));
  $("agreement-card").hidden = holders.length < 2;
  const began = performance.now();
  if (holders.length < 2 || updates === compared || began < notBefore || document.hidden) return;
  notBefore = Infinity;
  try {
    const comparison = await request("api/v1/compare", { query: { limit: RECORDS_SHOWN }, seconds: 120 });
    compared = updates;
    show($("agreement-note"), `${counted(holders.length, "source")} compared at ${clock(status.time)}`);
    show($("agreement"), describe(comparison));
  } catch (error) {
    compared = null;
    show($("agreement-note"));
    show($("agreement"), h("p.empty", `They could not be compared: ${error.message}`));
  }
  notBefore = began + Math.max((performance.now() - began) * PAUSE_PER_WORK, LEAST_PAUSE_MS);
}

function describe({ disagreements, sources }) {
  if (!disagreements.length) return h("p.empty", state("good", "in agreement"), " on every record");
  const rest = disagreements.length - KINDS_SHOWN;
  return [
    disagreements.toSorted((a, b) => b.count - a.count).slice(0, KINDS_SHOWN).map((part) => disagreement(part, sources)),
    rest > 0 && h("p.empty", `And ${counted(rest, "smaller difference")}.`),
  ];
}

function disagreement({ class: name, count, holders, missing, records }, sources) {
  const aged = (ids) => listed(ids.map((id) => `${id} (${duration(sources[id].age)} old)`), 12);
  return h(
    "details",
    { key: JSON.stringify([name, holders]) },
    h("summary", h("b", counted(count, NOUNS[name])), ` in ${listed(holders)}`, h("span.soft", `, but not in ${listed(missing)}`)),
    h(
      "div",
      h("div.records", records.map((item) => h("code", { key: record(item) }, record(item)))),
      count > records.length && h("p.soft", `and ${number(count - records.length)} more`),
      h("p.soft", `Held by ${aged(holders)}. Missing from ${aged(missing)}.`),
    ),
  );
}
