// The box that checks a route or a path. Its answer follows the data.

import { Refusal, request } from "./page-api.js";
import { $, h, show, state, table, toned } from "./page-dom.js";
import { listed, record } from "./page-words.js";

const TONES = { valid: "good", invalid: "bad" };

let question = null;
let asked = 0, answered = 0;
let snapshot = null; // the newest that the question was put to

const word = (verdict) => verdict.replace(/[-_]/, " ");

const verdictBox = (tone, title, subject, reason) =>
  h("div.verdict", { "data-tone": tone }, state(tone, title), h("code", subject), h("p", reason));

const judged = (verdict, subject, reason) => verdictBox(TONES[verdict] ?? "idle", word(verdict), subject, reason);

async function checkRoute({ prefix, origin, ...roa }) {
  const found = await request("api/v1/explain", { query: { prefix, origin } });
  const route = `${found.prefix} ${found.origin == null ? "AS_SET" : `AS${found.origin}`}`;
  const supposed = roa.action && (await whatIf(found, roa).catch(failed));
  return [judged(found.verdict, route, found.reason), found.covering.length > 0 && covering(found.covering), supposed];
}

function covering(vrps) {
  const fits = (holds, text, why) => (holds ? text : [text, h("div", toned("bad", why))]);
  const rows = vrps.toSorted((a, b) => b.matches - a.matches).map((vrp) =>
    h(
      "tr",
      { key: record(vrp) },
      h("td", h("code", vrp.prefix), vrp.matches && h("div", toned("good", "matches"))),
      h("td.tight", fits(vrp.length_fits, h("code", `/${vrp.max_length}`), "exceeded")),
      h("td.tight", fits(vrp.asn_matches, h("code", `AS${vrp.asn}`), vrp.asn ? "another AS" : "nobody")),
      h("td", listed([...(vrp.local ? ["local assertion"] : []), ...vrp.sources]), vrp.ta && h("div.soft", vrp.ta)),
    ),
  );
  return h("div.covering.scroll", table({ "Covering VRP": "", Max: "", AS: "", From: "" }, h("tbody", rows)));
}

async function whatIf({ prefix, origin }, { action, roa_prefix, roa_length, roa_asn }) {
  if (!/^(\/?\d{1,3})?$/.test(roa_length)) throw new Refusal("the max length must be a number, such as 24");
  const roa = { prefix: roa_prefix || prefix, asn: roa_asn || `AS${origin}`, max_length: roa_length ? Number(roa_length.replace("/", "")) : null };
  const body = { prefixes: [prefix], origins: [origin], [action]: [roa] };
  const [change] = (await request("api/v1/what-if", { body, seconds: 30 })).changes;
  const supposing = `${action === "add" ? "With" : "Without"} the ROA ${roa.prefix}${roa_length && `-${roa.max_length}`} ${roa.asn}`;
  const outcome = change ? ["it would be ", state(TONES[change.after] ?? "idle", word(change.after))] : "its verdict would not change";
  return h("p.supposed", `${supposing}, `, outcome, ".");
}

async function checkPath({ path, role }) {
  const found = await request("api/v1/explain-path", { query: { path, role } });
  const denied = found.hops.filter((hop) => hop.providers);
  const aspas = denied.map((hop) => h("p.soft", "Its ASPA: ", h("code", record(hop))));
  return [judged(found.verdict, `${found.path.join(" ")}, from a ${found.role}`, found.reason), aspas.length > 0 && h("div.supposed", aspas)];
}

const failed = (error) => verdictBox("warn", error instanceof Refusal ? "no verdict" : "no answer", "", error.message);

async function ask() {
  const turn = ++asked;
  const answer = question && (await question().catch((error) => {
    if (!(error instanceof Refusal)) snapshot = null;
    return failed(error);
  }));
  if (turn !== asked) return;
  answered = turn;
  show($("answer"), answer);
}

export function askAgain(status) {
  // Were a slow question put again with each new snapshot, none of its answers would ever be shown.
  if (status.snapshot_id === snapshot || answered !== asked) return;
  snapshot = status.snapshot_id;
  ask();
}

function wire(form, check) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const fields = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
    if (!$("what-if").open) delete fields.action;
    question = () => check(fields);
    ask();
  };
}

export function wireAsking() {
  wire($("route-form"), checkRoute);
  wire($("path-form"), checkPath);
  $("question").onchange = ({ target }) => {
    for (const name of ["route", "path"]) $(`${name}-form`).hidden = target.value !== name;
    question = null;
    ask();
  };
}
