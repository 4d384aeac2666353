// Builds elements. A string child is always text: nothing on this page is parsed as markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `el("a.row.active", {href}, ...children)`. The properties may be left out. */
export function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (rest[0]?.constructor === Object) Object.assign(element, rest.shift());
  return fill(element, rest);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of present(children)) element.append(child);
  return element;
}

export function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

export const problem = (error) => el("p.problem", { role: "alert" }, error.message);
export const notice = (...text) => el("p.notice", { role: "status" }, text);
export const waiting = (text) => el("p.quiet.waiting", text);

export const card = (id, title, beside, ...body) =>
  el("section.card", { id }, el("div.heading", el("h2", title), beside), body);

export const labelled = (text, control) => el("label", el("span.quiet", text), control);

/** Calls `act` only with a value that differs from the last, or after `forget`. */
export function onChange(act) {
  let last;
  function update(value) {
    if (JSON.stringify([value]) === last) return;
    last = JSON.stringify([value]);
    act(value);
  }
  return Object.assign(update, { forget: () => (last = undefined) });
}

/** Gives a signal for each new load, and aborts the load before it. */
export function latestOnly() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
