// Polls the status, and draws the view that the URL names.
//
// Nothing may look current when it is not. A silent daemon and a past moment each get a banner that stays in
// sight, and an answer that the data has overtaken is marked where it stands.

import { address, here, link, linkHere, wireForms } from "./address.js";
import { Refusal, Unauthorized, answers, request, useToken } from "./api.js";
import { differencesView, showAgreement } from "./differences.js";
import { $, h, show, state } from "./dom.js";
import { showAnchors, showEvents, showFacts, showRouters } from "./lists.js";
import { answered, wireDownloads } from "./parts.js";
import { followMoment, momentForm, pastView } from "./past.js";
import { showPlot, wirePlot } from "./plot.js";
import { searchView } from "./search.js";
import { showSources, wireSources } from "./sources.js";
import { showInTab, showSilence, showSummary } from "./summary.js";
import { showWatches, watchesView, whatIfView } from "./watches.js";
import { clock, duration, fullMoment, moment, sentence } from "./words.js";

const POLL_MS = 2000;
const CURRENT_MS = 8000; // a poll and its timeout
const VIEWS = new Map(Object.entries({ search: searchView, differences: differencesView, watches: watchesView, "what-if": whatIfView, past: pastView }));
const TABS = { overview: "Overview", differences: "Differences", watches: "Watches", "what-if": "What if", past: "Past" };

let last = null; // the latest status, and when it was asked for
let history = null;
let failure = null;
let timer = null;
let polls = 0;

/** The overview is about the present, so at a past moment the view of the past stands in for it. */
const viewOf = ({ view, at }) => (VIEWS.has(view) ? view : at ? "past" : "overview");

async function poll() {
  clearTimeout(timer);
  const [turn, asked] = [++polls, Date.now()];
  const span = $("span").querySelector(":checked").value;
  try {
    const plotted = viewOf(here()) === "overview" && request("page/history", { span: span !== "auto" && span });
    const [status, changes] = await Promise.all([request("page/status"), plotted]);
    if (turn !== polls) return;
    [last, history, failure] = [{ status, asked }, changes || null, null];
  } catch (error) {
    if (turn !== polls) return;
    failure = error;
  }
  timer = setTimeout(poll, POLL_MS);
  draw();
}

/** Why the status is not current, if it is not. A computer that slept has had no failed request to tell it. */
function silence() {
  if (failure) return failure instanceof Refusal ? `it refuses: ${failure.message}` : failure.message;
  // A browser slows the timers of a hidden tab, which is no fault of the daemon's.
  return last && Date.now() - last.asked > CURRENT_MS && !document.hidden ? "waiting for a reply" : null;
}

/** What stands in for the daemon's own headline while there is no current one. */
function silentHeadline(why) {
  const locked = failure instanceof Unauthorized;
  const next = locked ? "It is the value of service.http.token in the daemon's config." : !last && "Trying again.";
  return {
    tone: locked && !last ? "idle" : "gone",
    title: locked ? "Sign in" : "No answer from the daemon",
    sentence: [sentence(why), next, last && "Nothing on this page is current."].filter(Boolean).join(" "),
  };
}

function draw() {
  const [status, why] = [last?.status, silence()];
  const past = status && here().at && followMoment(here().at, status);
  const place = here();
  const view = status ? viewOf(place) : "overview";
  $("token-form").hidden = !(failure instanceof Unauthorized);
  [$("overview").hidden, $("view").hidden] = [view !== "overview", view === "overview"];
  $("overview").classList.toggle("blank", !status);
  if (view === "overview") {
    if (status) drawOverview(status);
    if (why) showSilence(silentHeadline(why));
  } else if (past && !past.value) {
    show($("view"), answered(past), past.error && momentForm(status, place.at));
  } else {
    show($("view"), VIEWS.get(view)(status, place, place.at ?? status.snapshot_id, past?.value));
  }
  drawFrame(view, place, why, past?.value);
}

function drawOverview(status) {
  if (!silence()) showSummary(status);
  showSources(status);
  showRouters(status);
  showPlot(history);
  showAnchors(status);
  showWatches(status);
  showAgreement(status);
  showEvents(status, history?.changes ?? []);
  showFacts(status);
}

/** What stands around every view: the tabs, the state of the daemon now, and the banner. */
function drawFrame(view, { q }, why, past) {
  const tabs = Object.entries(TABS).map(([name, text]) =>
    h("a", { href: address(name, name === "overview" ? { at: null } : {}), "aria-current": name === view ? "page" : null }, text));
  show($("views"), tabs);
  const { tone, title } = why ? silentHeadline(why) : last?.status.headline ?? { tone: "idle", title: "Loading" };
  const asOf = past && `As of ${fullMoment(past.time)} UTC`;
  showInTab(tone, [view === "search" && q, asOf || title].filter(Boolean).join(" · "));
  const now = !why && last && view !== "overview" && link("overview", { at: null }, state(tone, past ? `Now: ${title}` : title));
  show($("pulse"), now, last && !past && h("span", why ? `last answer ${clock(last.status.time)}` : `live · ${clock(last.status.time)} UTC`));
  const old = why && last && `The last answer was at ${moment(last.status.time, Date.now() / 1000)} UTC, ${duration((Date.now() - last.asked) / 1000)} ago.`;
  const lines = [
    old && h("p", { "data-tone": "gone" }, h("span", h("b", "Not current. "), old)),
    asOf && h("p.past", h("span", h("b", `${asOf}. `), "This is not the present."), view === "past" ? link("overview", { at: null }, "Back to now") : linkHere({ at: null }, "Back to now")),
  ].filter(Boolean);
  $("banner").hidden = !lines.length;
  document.body.classList.toggle("in-the-past", Boolean(past));
  show($("banner"), lines);
}

let arrivedAt = null;

function arrive() {
  const { view, q, at, list, page } = here();
  $("search").elements.q.value = view === "search" ? q ?? "" : "";
  draw();
  // The fields of a form show the URL's values again, and no longer what was typed for another address.
  for (const form of $("view").querySelectorAll("form")) form.reset();
  const place = JSON.stringify([view, q, at]);
  if (arrivedAt && place !== arrivedAt && !page && !list) scrollTo(0, 0);
  if (arrivedAt && document.activeElement === document.body) $("view").focus({ preventScroll: true });
  arrivedAt = place;
  if (!last || viewOf(here()) === "overview") poll();
}

wireSources();
wirePlot();
wireForms(poll);
wireDownloads();
$("token-form").onsubmit = (event) => {
  event.preventDefault();
  useToken(event.target.elements.token.value);
  event.target.reset();
  poll();
};
$("span").onchange = poll;
$("with-changes").onchange = draw;
answers.addEventListener("answer", draw);
onhashchange = arrive;
document.onvisibilitychange = () => {
  draw();
  if (!document.hidden) poll();
};
setInterval(() => document.hidden || draw(), 1000);
arrive();
