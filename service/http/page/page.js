// Keeps the page up to date, and says so when it is not.

import { Refusal, Unauthorized, request, useToken } from "./page-api.js";
import { showAgreement } from "./page-agreement.js";
import { askAgain, wireAsking } from "./page-ask.js";
import { $, show } from "./page-dom.js";
import { showEvents, showFacts, showRouters } from "./page-lists.js";
import { showPlot, wirePlot } from "./page-plot.js";
import { showSources, wireSources } from "./page-sources.js";
import { showHealth, showSilence } from "./page-summary.js";
import { clock, duration } from "./page-words.js";

const POLL_MS = 2000;
const CURRENT_MS = 8000; // a poll and its timeout

let last = null; // the latest answer, and when it came
let failure = null;
let timer = null;
let polls = 0;

async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  const span = $("span").querySelector(":checked").value;
  try {
    const asked = Date.now();
    const [status, history] = await Promise.all([
      request("api/v1/status"),
      request("page/history", { query: { span: span === "auto" ? null : span } }),
    ]);
    if (turn !== polls) return;
    showAll(status, history);
    $("token-form").hidden = true;
    [last, failure] = [{ status, history, asked }, null];
  } catch (error) {
    if (turn !== polls) return;
    if (error instanceof Unauthorized) $("token-form").hidden = false;
    failure = error instanceof Refusal ? `it refuses: ${error.message}` : error.message;
  }
  timer = setTimeout(poll, POLL_MS);
  judge();
}

function showAll(status, history) {
  showHealth(status);
  showSources(status);
  showPlot(history);
  showEvents(status, history.changes);
  showRouters(status);
  showFacts(status);
  showAgreement(status);
  askAgain(status);
}

/** Runs by the clock too, since a computer that slept has had no failed request to tell it. */
function judge() {
  const silent = last && Date.now() - last.asked;
  // A browser slows the timers of a hidden tab, which is no fault of the daemon's.
  const why = failure ?? (silent > CURRENT_MS && !document.hidden ? "waiting for a reply" : null);
  const since = last && `${clock(last.status.time)} UTC`;
  if (why) showSilence(why, last && `${since}, ${duration(silent / 1000)} ago`);
  show($("pulse"), last && (why ? `last answer ${since}` : `live · ${since}`));
}

show($("host"), location.host);
wireSources();
wirePlot();
wireAsking();
$("token-form").onsubmit = (event) => {
  event.preventDefault();
  useToken(event.target.elements.token.value);
  event.target.reset();
  poll();
};
$("span").onchange = poll;
$("with-changes").onchange = () => last && showEvents(last.status, last.history.changes);
document.onvisibilitychange = () => {
  judge();
  if (!document.hidden) poll();
};
setInterval(judge, 1000);
poll();
