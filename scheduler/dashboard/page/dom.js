// Making and updating elements. Whatever is shown goes in as text, never as markup.

const byId = (id) => document.getElementById(id);

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

function shape(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

const row = (name, cells) => element("tr", "", ...cells.map((cell) => element(name, "", cell)));
const state = (name) => element("span", `state ${name}`, name);
const faint = (text) => element("span", "faint", text);
const link = (href, ...children) => Object.assign(element("a", "", ...children), { href });
const checkbox = (properties) => Object.assign(element("input", ""), { type: "checkbox", ...properties });

function segment(className, share, title = "") {
  const node = Object.assign(element("div", className), { title });
  node.style.width = `${(100 * share).toFixed(2)}%`;
  return node;
}

function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the page's policy forbids setting the attribute
    else old.setAttribute(name, value);
  }
  if (old.type === "checkbox") old.checked = fresh.checked;
}

// Nodes are changed in place, so that a selection, the focus or a click survives. So a listener belongs on a parent.
function update(parent, children) {
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
  children.forEach((fresh, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Element) copyAttributes(old, fresh), update(old, [...fresh.childNodes]);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
}

const show = (id, ...children) => update(byId(id), [...element("div", "", ...children.filter(Boolean)).childNodes]);
