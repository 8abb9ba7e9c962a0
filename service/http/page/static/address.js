// Where the reader is. All of it stands in the URL after "#", so any view can be sent, reloaded and gone back to.

import { h } from "./dom.js";

/** The name of the view, and its parameters. `at` is the past moment that is shown, if any. */
export function here() {
  const [, view, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { ...Object.fromEntries(new URLSearchParams(query)), view: view || "overview" };
}

/** It stays at the moment that is shown, unless `parameters` has an `at` of its own. */
export function address(view, parameters = {}) {
  const given = Object.entries({ at: here().at, ...parameters }).filter(([name, value]) => value && name !== "view");
  const query = String(new URLSearchParams(given)).replaceAll("%2F", "/").replaceAll("%3A", ":");
  return query ? `#${view}?${query}` : `#${view}`;
}

export const link = (view, parameters, ...text) => h("a", { href: address(view, parameters) }, text);

/** The same view with some parameters changed. */
export const linkHere = (changes, ...text) => link(here().view, { ...here(), ...changes }, text);

export const searchLink = (text, q = text) => link("search", { q }, h("code", text));

/** Rounded up, so that the moment includes what happened at `time`. */
export const isoMoment = (time) => new Date(Math.ceil(time * 1000)).toISOString();

/** A form with `data-view` leads to that view, with its fields as the parameters. */
export function wireForms(again) {
  document.addEventListener("submit", (event) => {
    const { view } = event.target.dataset;
    if (!view) return;
    event.preventDefault();
    const fields = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    const before = location.hash;
    location.hash = address(view, Object.fromEntries(fields));
    if (location.hash === before) again();
  });
  document.addEventListener("change", ({ target }) => {
    if (target.tagName === "SELECT" && target.form?.dataset.view) target.form.requestSubmit();
  });
}
