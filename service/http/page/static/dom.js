// Describes elements as plain objects, and makes the document match them.
//
// A string only ever becomes a text node or an attribute's value, so text from outside is never read as markup.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "text", "title"]);
const keys = new WeakMap();

export const $ = (id) => document.getElementById(id);

/** An element to be: `h("td.number", {title}, ...children)`. A `key` keeps its identity among its siblings. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const first = children[0];
  const { key, ...attributes } = first?.constructor === Object && !first.tag ? children.shift() : {};
  if (classes.length) attributes.class = classes.join(" ");
  return { tag, key, attributes, children };
}

/** Touches only what differs, so that focus, selection and scrolling outlast a refresh. */
export function show(parent, ...children) {
  const wanted = children.flat(Infinity).filter((child) => child || child === 0);
  const nodes = pair([...parent.childNodes], wanted);
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let place = parent.firstChild;
  nodes.forEach((node, at) => {
    update(node, wanted[at]);
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  });
}

function pair(existing, wanted) {
  const spare = new Map();
  for (const node of existing.reverse()) {
    if (!spare.has(keys.get(node))) spare.set(keys.get(node), []);
    spare.get(keys.get(node)).push(node);
  }
  return wanted.map((child) => {
    const key = child.tag ? `${child.tag} ${child.key ?? ""}` : "";
    const node = spare.get(key)?.pop() ?? create(child.tag);
    keys.set(node, key);
    return node;
  });
}

function create(tag) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function update(node, child) {
  if (!child.tag) {
    if (node.data !== String(child)) node.data = child;
    return;
  }
  for (const name of node.getAttributeNames()) {
    // Whether a <details> is open is the reader's business.
    if (child.attributes[name] == null && name !== "open") node.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(child.attributes)) {
    if (value != null && node.getAttribute(name) !== String(value)) node.setAttribute(name, value);
  }
  show(node, child.children);
}

const DISC = "M8 .5a7.5 7.5 0 1 0 0 15a7.5 7.5 0 0 0 0-15z";

/** Each tone has an outline and a sign of its own, so that none depends on its colour. */
export const ICONS = {
  good: [DISC, "M4.8 8.3l2.2 2.2l4.2-4.7"],
  warn: ["M7 1.2q1-1.4 2 0l6.8 12.3q.6 1.5-1 1.5h-13.6q-1.6 0-1-1.5z", "M8 5.6v3.6M8 12.2v.1"],
  bad: ["M3 1h10q2 0 2 2v10q0 2-2 2h-10q-2 0-2-2v-10q0-2 2-2z", "M5.4 5.4l5.2 5.2M10.6 5.4l-5.2 5.2"],
  gone: ["M8 0l8 8l-8 8l-8-8z", "M8 4.6v3.8M8 11.3v.1"],
  idle: [DISC, "M5 8h6"],
};

export function icon(tone, label) {
  const [shape, sign] = ICONS[tone];
  const meaning = label ? { role: "img", "aria-label": label } : { "aria-hidden": true };
  const parts = [h("path.shape", { d: shape }), h("path.sign", { d: sign })];
  return h("svg.icon", { viewBox: "0 0 16 16", "data-tone": tone, ...meaning }, parts);
}

export const state = (tone, word) => h("span.state", { "data-tone": tone }, icon(tone), h("span", word));

export const toned = (tone, ...text) => h("span.toned", { "data-tone": tone }, text);

/** The rows of a <dl>, without those that have no value. */
export const terms = (pairs) =>
  pairs
    .filter(([, value]) => value || value === 0)
    .map(([term, value]) => h("div", { key: term }, h("dt", term), h("dd", value)));

/** `columns` maps each heading to the classes of its cell. */
export function table(columns, ...bodies) {
  const headings = Object.entries(columns).map(([title, classes]) => h(`th${classes}`, { scope: "col" }, title));
  return h("table", h("thead", h("tr", headings)), bodies);
}
