// Builds elements. Strings always become text nodes, so no name or value is ever read as HTML.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const button = (text, onclick, attributes = {}) =>
  html("button", { type: "button", onclick, ...attributes }, text);

export function table(headings, rows, chosen = -1) {
  const head = html("tr", {}, headings.map((text) => html("th", { scope: "col" }, text)));
  const body = rows.map((cells, place) =>
    html("tr", { class: place === chosen && "chosen" }, cells.map((cell) => html("td", {}, cell))));
  return html("div", { class: "scroll" }, html("table", {}, html("thead", {}, head), html("tbody", {}, body)));
}

// A panel is redrawn only when its data changes, which keeps focus and selections in place.
const drawn = new Map();

export function draw(id, data, build) {
  const text = JSON.stringify(data);
  if (drawn.get(id) === text) return;
  drawn.set(id, text);
  const panel = document.getElementById(id);
  panel.replaceChildren(...html("div", {}, build()).childNodes);
  panel.hidden = !panel.hasChildNodes();
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const count = (number) => number.toLocaleString("en");
export const figure = (value) => (value == null ? "–" : value.toFixed(4));
