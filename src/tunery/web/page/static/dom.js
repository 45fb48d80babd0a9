// Builds the page. Strings only ever become text nodes, so users' names and values stay text.
import { linkTo } from "./route.js";

/** `h("p.note", {title}, "text", node)`. Attributes are optional, and `on...` ones are listeners. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isShown));
  return element;
}

const isShown = (child) => child !== undefined && child !== null && child !== false;

/** Gives `parent` these children, and keeps the nodes that are there where it can, so that an
 * update takes away no focus, selection or click. So they must not carry listeners of their own. */
export function fill(parent, ...children) {
  morph(parent, h("div", undefined, ...children));
}

function morph(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, place) => {
    const there = old.childNodes[place];
    if (!there) old.append(node);
    else if (there.nodeName !== node.nodeName) there.replaceWith(node);
    else if (there.isEqualNode(node)) return;
    else if (node.nodeType === Node.TEXT_NODE) there.data = node.data;
    else {
      copyAttributes(there, node);
      morph(there, node);
    }
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function copyAttributes(to, from) {
  for (const { name } of [...to.attributes]) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    if (name === "style") to.style.cssText = value;
    else to.setAttribute(name, value);
  }
  // Once a box has been clicked, its attribute no longer decides.
  if (to.type === "checkbox") to.checked = from.checked;
}

/** `note` may be a node that is filled later. */
export function card(title, { note, tools, wide }, ...body) {
  const heading = h(".heading", h("h2", title), note && h("p.note", note));
  return h(`section.card${wide ? ".wide" : ""}`, { "aria-label": title }, h("header", heading, tools && h(".tools", tools)), body);
}

export function notice(title, ...body) {
  return h(".notice", h("h2", title), body);
}

export function button(label, onclick, kind) {
  return h(`button${kind ? `.${kind}` : ""}`, { type: "button", onclick }, label);
}

/** A select whose options may grow. It is hidden while there is nothing to choose. */
export function picker(label, onchange) {
  const element = h("select", { "aria-label": label, hidden: true, onchange });
  element.offer = (names, preferred = names[0]) => {
    const chosen = names.includes(element.value) ? element.value : preferred;
    fill(element, names.map((name) => h("option", { value: name }, name)));
    if (element.value !== chosen) element.value = chosen;
    element.hidden = names.length < 2;
    return chosen;
  };
  return element;
}

export const badge = (status) => h(`span.status.${status}`, status);

/** The app sends its clicks on to the trial, within whichever view is open by then. */
export const trialLink = (id, label = `#${id}`) => h("a", { href: linkTo({ trial: id }), "data-trial": id }, label);

/** Shows the parts of a sentence that are between backticks as code. */
export const withCode = (text) => text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", part) : part));

export const sentences = (texts) => texts.length > 0 && h("ul.sentences", texts.map((text) => h("li", typeof text === "string" ? withCode(text) : text)));

/** Lets wide content scroll sideways, by keyboard too. */
export const scroller = (label, ...content) => h(".scroller", { tabindex: 0, role: "group", "aria-label": label }, content);

export const facts = (pairs) => h("dl.facts", pairs.map(([name, value]) => [h("dt", name), h("dd", value)]));
