// Every node is made here, where a string can only ever become text.

const SVG = "http://www.w3.org/2000/svg";

export const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) => fill(document.createElementNS(SVG, tag), ...rest);
export const find = (selector) => document.querySelector(selector);
export const empty = (text) => html("p", { class: "muted empty" }, text);

function fill(node, { style = {}, ...attributes } = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  Object.assign(node.style, style); // the page's policy forbids a style attribute
  node.append(...children);
  return node;
}

/** A place that would not change is left alone, and keeps its selection and its tooltip. */
export function show(selector, ...children) {
  const place = find(selector);
  const next = fill(place.cloneNode(), {}, ...children);
  if (!next.isEqualNode(place)) place.replaceChildren(...next.childNodes);
}

export const pill = (kind, text) => html("span", { class: `pill ${kind}` }, text);

/** `columns` maps each heading to the class of its cells. */
export function table(columns, rows) {
  const classes = Object.values(columns);
  const row = (tag, cells) =>
    html("tr", {}, ...cells.map((cell, at) => html(tag, { class: classes[at] }, cell)));
  const head = html("thead", {}, row("th", Object.keys(columns)));
  return html("table", {}, head, html("tbody", {}, ...rows.map((cells) => row("td", cells))));
}
