// Numbers, times and records as an operator reads them. Times of day are UTC, as in logs.

export const NOUNS = { vrps: "VRP", aspas: "ASPA", router_keys: "router key" };

const grouped = new Intl.NumberFormat("en-US");
const dayAndMonth = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", timeZone: "UTC" });

export const number = (value) => (value == null ? "–" : grouped.format(value));

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const clock = (time) => new Date(time * 1000).toISOString().slice(11, 19);

export const day = (time) => dayAndMonth.format(time * 1000);

/** The time of day, with the date unless it is that of `now`. */
export const moment = (time, now) => (day(time) === day(now) ? clock(time) : `${day(time)} ${clock(time)}`);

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

export function record({ prefix, max_length, asn, customer, providers, ski }) {
  if (prefix) return `${prefix}-${max_length} AS${asn}`;
  return ski ? `AS${asn} key ${ski}` : `AS${customer} has the providers ${listed(providers.map((asn) => `AS${asn}`), 12)}`;
}
