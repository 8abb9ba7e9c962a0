// Whether all is well, and why not: at the top of the overview, and in the browser's tab.
//
// The words come from the daemon, which gives the `status` command the same ones.

import { link } from "./address.js";
import { $, ICONS, h, icon, show, state, terms } from "./dom.js";
import { duration, listed, number, sentence } from "./words.js";

const CONCERNS_SHOWN = 5;

export function showSummary(status) {
  const { headline, counts, deadline, time } = status;
  showHeadline(headline);
  const answering = status.pinned_until == null ? Object.values(status.sources).filter((s) => s.group === status.active_group && s.in_view) : [];
  const ages = answering.map(({ id, age }) => `${id} (${duration(age)} old)`);
  const reason = status.pinned_until == null && status.ready && status.active_reason;
  show($("answering"), ages.length > 0 && `The data is from ${listed(ages, 3)}. `, reason && sentence(reason));
  const rows = headline.concerns.map((concern) => concernRow(concern, time));
  const [first, rest] = rows.length > CONCERNS_SHOWN + 1 ? [rows.slice(0, CONCERNS_SHOWN), rows.slice(CONCERNS_SHOWN)] : [rows, []];
  $("concerns-card").hidden = !rows.length;
  show($("concerns"), h("ul.rows", first), rest.length > 0 && h("details", h("summary", `${rest.length} more`), h("ul.rows", rest)));
  show($("figures"), terms([
    ["VRPs", number(counts.vrps)],
    ["ASPAs", number(counts.aspas)],
    ["Router keys", number(counts.router_keys)],
    [status.pinned_until == null ? "Data expires in" : "Pin ends in", !status.ready ? "–" : deadline == null ? "no limit" : duration(deadline - time)],
    ["Failovers", number(status.failovers)],
  ]));
}

/** The daemon writes a command between backticks. An error may have them too, so this is for its own advice only. */
const withCommands = (text) => text.split("`").map((part, at) => (at % 2 ? h("code.command", part) : part));

function concernRow({ subject, text, action, outlook, ends_at: endsAt, source, watch }, now) {
  const more = watch ? link("watches", { id: watch }, "See the routes") : source && link("differences", { lacking: source }, `See what ${source} lacks`);
  return h(
    "li",
    { key: subject },
    icon(watch ? "bad" : "warn"),
    h(
      "div",
      h("p", h("b", subject), `: ${text} `, endsAt > now && h("span.tag", `${duration(Math.ceil(endsAt - now))} left`)),
      action && h("p", withCommands(action)),
      outlook && h("details", h("summary", "What happens meanwhile"), h("p", outlook)),
    ),
    more,
  );
}

export function showSilence(headline) {
  showHeadline(headline);
  show($("answering"));
}

function showHeadline({ tone, title, sentence: text }) {
  show($("headline"), h("h2", state(tone, title)), h("p", text));
}

/** Sets the tone of the whole page, and the title and icon of its tab. */
export function showInTab(tone, title) {
  const name = `${title} · rpki-supervisor`;
  if (document.title === name && document.body.dataset.tone === tone) return;
  [document.title, document.body.dataset.tone] = [name, tone];
  const [shape, sign] = ICONS[tone];
  const colour = getComputedStyle(document.body).getPropertyValue("--tone");
  const paths = `<path d="${shape}" fill="${colour}"/><path d="${sign}" fill="none" stroke="#fff" stroke-width="2" stroke-linecap="round"/>`;
  $("icon").href = `data:image/svg+xml,${encodeURIComponent(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">${paths}</svg>`)}`;
}
