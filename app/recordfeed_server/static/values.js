// Shows a feature's values: as text, thumbnails or bytes.

import { byId, el, fill } from "./dom.js";
import { count, size, visible } from "./format.js";
import { histogram, isNumber, numberText, rangeOf, rangeText } from "./numbers.js";

const IMAGE_TYPES = {
  // By their signatures, in base64
  "image/jpeg": /^\/9j\//,
  "image/png": /^iVBORw0KGg/,
  "image/gif": /^R0lGOD/,
  "image/webp": /^UklGR.{6}XRUJQ/,
};
const SHOWN = { numbers: 8, strings: 3, images: 12, characters: 160, bytes: 12 };
const EXPANDED = { numbers: 10000, strings: 1000, images: 500, characters: 20000, bytes: 30000 };

export const imageType = (value) =>
  value?.b64 && Object.keys(IMAGE_TYPES).find((type) => IMAGE_TYPES[type].test(value.b64));

export function zoom(picture, caption) {
  const dialog = fill(byId("zoom"), picture, el("p.quiet", caption));
  dialog.onclick = () => dialog.close();
  dialog.showModal();
}

function thumbnail(value) {
  const src = `data:${imageType(value)};base64,${value.b64}`;
  const image = el("img", { src, alt: imageType(value) });
  const button = el("button.thumbnail", image);
  image.onload = () => (button.title = `${image.naturalWidth} × ${image.naturalHeight}`);
  image.onerror = () => button.replaceWith(binary(value));
  button.onclick = () => {
    const large = el(image.naturalWidth < 256 ? "img.tiny" : "img", { src, alt: image.alt });
    zoom(large, `${image.alt}, ${button.title}`);
  };
  return button;
}

/** A button that gives way to `more()`, which takes over the keyboard's focus. */
export function expander(label, shorter, more) {
  function onclick() {
    const longer = Object.assign(more(), { tabIndex: -1 });
    shorter().replaceWith(longer);
    longer.focus({ preventScroll: true });
  }
  return el("button.link", { onclick }, label);
}

function binary({ b64 }, most = SHOWN.bytes) {
  const bytes = (3 * b64.length) / 4 - b64.slice(-2).replace(/[^=]/g, "").length;
  const hex = [...atob(b64.slice(0, (4 * most) / 3))].map((each) => each.charCodeAt(0).toString(16).padStart(2, "0"));
  const isCut = bytes > hex.length;
  const item = el(
    "span.item.bytes",
    hex.join(" "),
    isCut && "…",
    " ",
    isCut && most === SHOWN.bytes
      ? expander(`all ${size(bytes)}`, () => item, () => binary({ b64 }, EXPANDED.bytes))
      : el("span.quiet", size(bytes)),
  );
  return item;
}

export function string(value, longest) {
  if (value.b64 !== undefined) return imageType(value) ? thumbnail(value) : binary(value);
  return el("span.item.text", `"${visible(value.slice(0, longest))}"`, value.length > longest && "…");
}

/**
 * A few values, and a button for the rest. JSON spells NaN as a string, so `numeric` says what is known.
 * `classNames` names the numbers, and `plain` leaves out their histogram.
 */
export function valueList(values, known = {}, most = SHOWN) {
  if (!values?.length) return el("span.quiet", values ? "empty" : "missing");
  const numeric = known.numeric || values.some(isNumber);
  const room = most[numeric ? "numbers" : imageType(values[0]) ? "images" : "strings"];
  const shown = values.length <= 1.5 * room ? values : values.slice(0, room);
  const hidden = values.length - shown.length;
  const cut = hidden > 0 || shown.some((value) => value.length > most.characters);
  const label = hidden ? `${count(hidden)} more` : "more";
  const named = (value) => (known.classNames?.[value] ? `${value} (${visible(known.classNames[value])})` : numberText(value));
  const range = numeric && hidden > 0 && !known.plain && rangeOf(values);
  const list = el(
    "span.values",
    numeric ? el("span.item", shown.map(named).join(", ")) : shown.map((value) => string(value, most.characters)),
    cut &&
      (most === SHOWN
        ? expander(label, () => list, () => valueList(values, known, EXPANDED))
        : el("span.quiet", `and ${label}`)),
    range && el("span.histogram", histogram(values, range), el("span.quiet", rangeText(range))),
  );
  return list;
}
