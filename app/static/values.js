// Shows a feature's values: as text, thumbnails or a histogram.

import { byId, el, fill, styled } from "./dom.js";
import { count, plural, size, visible } from "./format.js";

const IMAGE_TYPES = { "/9j/": "image/jpeg", iVBORw0KGg: "image/png" }; // signatures, in base64
const BINS = 20;
const SHOWN = { numbers: 8, strings: 3, images: 12, characters: 160 };
const EXPANDED = { numbers: 10000, strings: 1000, images: 500, characters: 20000 };

const isNumber = (value) => typeof value === "number" || typeof value === "bigint";

const imageType = (value) =>
  Object.entries(IMAGE_TYPES).find(([start]) => value?.b64?.startsWith(start))?.[1];

/** A Number this large is a float, or an int64 that an old browser has rounded. */
const numberText = (value) =>
  typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER
    ? value.toExponential()
    : String(value);

function thumbnail(value) {
  const src = `data:${imageType(value)};base64,${value.b64}`;
  const image = el("img", { src, alt: imageType(value) });
  const button = el("button.thumbnail", image);
  image.onload = () => (button.title = `${image.naturalWidth} × ${image.naturalHeight}`);
  image.onerror = () => button.replaceWith(binary(value));
  button.onclick = () => {
    const large = el(image.naturalWidth < 256 ? "img.tiny" : "img", { src, alt: image.alt });
    const zoom = fill(byId("zoom"), large, el("p.quiet", `${image.alt}, ${button.title}`));
    zoom.onclick = () => zoom.close();
    zoom.showModal();
  };
  return button;
}

function binary({ b64 }) {
  const bytes = (3 * b64.length) / 4 - b64.slice(-2).replace(/[^=]/g, "").length;
  const hex = [...atob(b64.slice(0, 16))].map((each) => each.charCodeAt(0).toString(16).padStart(2, "0"));
  return el("span.item", hex.join(" "), bytes > hex.length && "…", el("span.quiet", ` ${size(bytes)}`));
}

function string(value, longest) {
  if (value.b64 !== undefined) return imageType(value) ? thumbnail(value) : binary(value);
  return el("span.item.text", `"${visible(value.slice(0, longest))}"`, value.length > longest && "…");
}

const boundText = (value) =>
  typeof value === "bigint" || Number.isSafeInteger(value)
    ? String(value)
    : numberText(Number(value.toPrecision(4)));

const whole = (value) => (typeof value === "bigint" ? value : BigInt(Math.round(value)));
const distance = (from, to) =>
  typeof from === "number" && typeof to === "number" ? to - from : Number(whole(to) - whole(from));

/** Of the finite numbers. Nothing if they are all the same. */
export function histogram(values) {
  const finite = values.filter(isNumber);
  if (!finite.length) return null;
  const low = finite.reduce((a, b) => (b < a ? b : a));
  const high = finite.reduce((a, b) => (b > a ? b : a));
  const width = distance(low, high);
  if (!width) return null;
  const fewIntegers = width < 2 * BINS && finite.every(Number.isInteger);
  const bins = new Array(fewIntegers ? width + 1 : BINS).fill(0);
  for (const value of finite) {
    const at = (distance(low, value) / width) * bins.length;
    bins[Math.min(Math.floor(at), bins.length - 1)] += 1;
  }
  const tallest = Math.max(...bins);
  const bar = (held) =>
    styled(el(held ? "i" : "i.empty", { title: plural(held, "value") }), { height: `${(100 * held) / tallest}%` });
  return el(
    "span.histogram",
    el("span.bars", bins.map(bar)),
    el("span.quiet", `${boundText(low)} to ${boundText(high)}`),
  );
}

/** A few values, and a button for the rest. */
export function valueList(values, most = SHOWN) {
  if (!values?.length) return el("span.quiet", values ? "empty" : "missing");
  const numeric = values.some(isNumber);
  const room = most[numeric ? "numbers" : imageType(values[0]) ? "images" : "strings"];
  const shown = values.length <= 1.5 * room ? values : values.slice(0, room);
  const hidden = values.length - shown.length;
  const cut = hidden > 0 || shown.some((value) => value.length > most.characters);
  const label = hidden ? `${count(hidden)} more` : "more";
  const list = el(
    "span.values",
    numeric
      ? el("span.item", shown.map(numberText).join(", "))
      : shown.map((value) => string(value, most.characters)),
    cut &&
      (most === SHOWN
        ? el("button.link", { onclick: () => list.replaceWith(valueList(values, EXPANDED)) }, label)
        : el("span.quiet", `and ${label}`)),
    numeric && hidden > 0 && histogram(values),
  );
  return list;
}

/** What is typical of a feature's values in many records, in one line. */
export function summary(values, dtype) {
  if (!values.length) return el("span.quiet", "none in these records");
  if (dtype !== "string") return histogram(values) ?? el("span.item", numberText(values[0]));
  if (values[0].b64 !== undefined) {
    const step = imageType(values[0]) ? Math.ceil(values.length / 6) : values.length;
    return el("span.values", values.filter((_, at) => at % step === 0).map((value) => string(value, 40)));
  }
  const groups = [...Map.groupBy(values, (value) => value.b64 ?? value).values()];
  groups.sort((a, b) => b.length - a.length);
  const shown = groups.slice(0, groups[0][0].length > 14 ? 1 : 3);
  return el(
    "span.values",
    shown.map(([value]) => string(value, 40)),
    groups.length > shown.length && el("span.quiet", `${count(groups.length - shown.length)} more`),
  );
}
