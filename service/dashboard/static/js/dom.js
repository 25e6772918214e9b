// The only way that elements are made. Strings always become text nodes, never markup.
import { prefixed } from "./urls.js";

const isShown = (child) => child !== null && child !== undefined && child !== false && child !== "";

/** Replaces what `parent` holds. Children may be nested in arrays; null, false and "" are dropped. */
export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter(isShown));
  return parent;
}

function build(create, selector, content) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (name === "href") element.setAttribute(name, prefixed(value));
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  return fill(element, content);
}

/** `h("a.button", {href}, "Open")`: a tag with classes, optional attributes and listeners, then children. */
export const h = (selector, ...content) => build((tag) => document.createElement(tag), selector, content);

export const svg = (selector, ...content) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, content);
