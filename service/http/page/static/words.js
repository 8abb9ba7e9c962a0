// Numbers, times and records as an operator reads them. Times of day are UTC, as in logs.

export const NOUNS = { vrps: "VRP", aspas: "ASPA", router_keys: "router key" };

const grouped = new Intl.NumberFormat("en-US");
const date = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", year: "numeric", timeZone: "UTC" });
const CAUSES = {
  data_changed: "New data",
  expired: "Expiry",
  failover: "A failover",
  configuration_changed: "A change of the config or of SLURM",
  hold_ended: "The end of a hold",
  pinned: "A pin",
  unpinned: "The end of a pin",
  started: "The daemon started",
  stopped: "The daemon stopped",
  clock_changed: "The clock was changed",
  resumed: "Recording resumed",
  archive: "An archive",
  oldest: "The oldest set that is kept",
};

export const number = (value) => (value == null ? "–" : grouped.format(value));

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const clock = (time) => new Date(time * 1000).toISOString().slice(11, 19);

export const day = (time) => date.format(time * 1000);

export const fullMoment = (time) => `${day(time)} ${clock(time)}`;

/** The time of day, with the date unless it is that of `now`. */
export const moment = (time, now) => (day(time) === day(now) ? clock(time) : fullMoment(time));

/** Rounded down, and coarse enough that most figures stand still. */
export function duration(seconds) {
  if (seconds == null) return "–";
  const [s, min, hours, days] = [1, 60, 3600, 86400].map((unit) => Math.floor(Math.max(seconds, 0) / unit));
  if (s < 120) return `${s}s`;
  if (min < 60) return `${min}m`;
  return hours < 48 ? `${hours}h ${String(min % 60).padStart(2, "0")}m` : `${days}d ${hours % 24}h`;
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${(count / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function listed(names, most = 4) {
  const rest = names.length - most;
  return rest > 1 ? `${names.slice(0, most).join(", ")} and ${rest} more` : names.join(", ");
}

export const change = (added, removed) => `+${number(added)} −${number(removed)}`;

/** Such as "+3 −1 VRPs, +1 −0 ASPAs", from the counts by class. */
export const changeSizes = (added, removed) =>
  Object.keys(NOUNS).filter((name) => added[name] || removed[name]).map((name) => `${change(added[name] ?? 0, removed[name] ?? 0)} ${NOUNS[name]}s`).join(", ");

/** The daemon's reasons are clauses, with no capital and no full stop. */
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? "" : "."}`;

export const cause = (reason) => CAUSES[reason] ?? sentence(reason.replaceAll("_", " ")).slice(0, -1);

export const routeText = ({ prefix, origin }) => `${prefix} ${origin == null ? "AS_SET" : `AS${origin}`}`;

export function record({ prefix, max_length, asn, customer, providers, ski }) {
  if (prefix) return `${prefix}-${max_length} AS${asn}`;
  return ski ? `AS${asn} key ${ski}` : `AS${customer} has the providers ${providers.map((asn) => `AS${asn}`).join(", ")}`;
}
