// Builds elements. A string only ever becomes a text node, so no name or message can be markup.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Leaves alone the children that have not changed, so that a selection or a click outlasts it.
export function show(parent, ...children) {
  const nodes = children.map((child) => (child instanceof Node ? child : new Text(child)));
  if (nodes.length !== parent.childNodes.length) return parent.replaceChildren(...nodes);
  nodes.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (node.isEqualNode(old)) return;
    if (node.cloneNode().isEqualNode(old.cloneNode())) show(old, ...node.childNodes);
    else old.replaceWith(node);
  });
}

export function table(headings, rows, whenEmpty) {
  if (rows.length === 0) return html("p", { class: "empty" }, whenEmpty);
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells)));
}
