// The table of features.

import { card, el, styled } from "./dom.js";
import { count, plural, share, span, visible } from "./format.js";
import { histogram, isNumber, rangeText } from "./numbers.js";
import { imageType, string, valueList } from "./values.js";

const own = (map, name) => (Object.hasOwn(map ?? {}, name) ? map[name] : null);

const [PNG_GRAY, PNG_PALETTE] = [0, 3];
const MASK_NAME = /mask|segm|label|annotation|class|instance|trimap/i;

/** A PNG's colour type and bit depth, from its header. */
function pngHeader(value) {
  const header = imageType(value) === "image/png" ? atob(value.b64.slice(0, 36)) : "";
  return { depth: header.charCodeAt(24), colour: header.charCodeAt(25) };
}

/**
 * Marks the images whose values are classes or measurements, which resizing must not blend: those
 * with such a name or class names, and gray or palette PNGs beside an ordinary picture.
 */
function markMasks(features) {
  const images = features.filter(({ isImage }) => isImage);
  const hasLevels = ({ samples }) => [PNG_GRAY, PNG_PALETTE].includes(pngHeader(samples[0]).colour);
  const hasPicture = images.some((image) => !hasLevels(image));
  for (const image of images) {
    const isNamedSo = MASK_NAME.test(image.name) && imageType(image.samples[0]) !== "image/jpeg";
    image.isMask = isNamedSo || image.classNames?.length > 0 || (hasLevels(image) && hasPicture);
    if (image.isMask && hasLevels(image)) image.mode = pngHeader(image.samples[0]).depth === 16 ? "gray16" : "index";
  }
  return features;
}

/** Every stored feature's statistics, with its values in these records, and its output if a spec fits it. */
export function featuresOf(schema, records) {
  const features = ["features", "sequence_features"].flatMap((section) => {
    const outputs = new Map(Object.entries(schema[section]).map(([name, spec]) => [spec.key ?? name, name]));
    return Object.entries(schema.statistics[section]).map(([name, seen]) => {
      const output = outputs.get(name);
      const spec = output === undefined ? null : schema[section][output];
      const samples = records.map((record) => own(record[section], name)).flat(2).filter((value) => value !== null);
      const numeric = seen.dtypes.length > 0 && !seen.dtypes.includes("string");
      const isImage = Boolean(spec?.decode ? spec.decode.image : imageType(samples[0]));
      return { ...seen, name, section, output, spec, samples, numeric, isImage, classNames: own(schema.class_names, output) };
    });
  });
  return markMasks(features);
}

function commonStrings({ samples, commonest = [], distinct, values }) {
  if (imageType(samples[0])) {
    const step = Math.ceil(samples.length / 6);
    return el("span.values", samples.filter((_, at) => at % step === 0).map((value) => string(value, 40)));
  }
  const repeated = commonest.filter((each) => each.count > 1).slice(0, commonest[0]?.value.length > 24 ? 1 : 3);
  const counted = ({ value, count }) => el("span", string(value, 128), " ", el("span.quiet", share(count, values)));
  const example = samples[0] ?? commonest[0]?.value;
  return el(
    "span.values",
    repeated.length ? repeated.map(counted) : example !== undefined && string(example, 40),
    distinct !== undefined && distinct !== repeated.length && el("span.quiet", `${distinct === null ? "many" : count(distinct)} distinct`),
  );
}

/** The first records of sorted data would draw a false shape, and their mean gives that away. */
function isTypical({ samples, min, max, mean }) {
  const finite = samples.filter(isNumber).map(Number);
  const ownMean = finite.reduce((sum, value) => sum + value, 0) / finite.length;
  return Math.abs(ownMean - mean) <= Math.abs(Number(max) - Number(min)) / 10;
}

function summary(feature, isScattered) {
  const { samples, numeric, classNames } = feature;
  if (!numeric) return commonStrings(feature);
  const bars = (isScattered || isTypical(feature)) && histogram(samples, feature);
  return [
    el("span.histogram", bars, el("span.quiet", rangeText(feature))),
    classNames?.length > 0 && el("div.classes", valueList(classNames)),
  ];
}

/** What a TFDS spec makes of the stored type. */
const delivered = (spec) => spec?.cast ?? spec?.bitcast ?? spec?.decode?.image ?? spec?.decode?.raw;

function row(feature, total, isScattered) {
  const { name, section, spec, dtypes, present } = feature;
  const isList = section === "sequence_features";
  const steps = isList && `${span(feature.min_steps, feature.max_steps)} × `;
  const filled = styled(el("i"), { width: `${(100 * present) / total}%` });
  return el(
    "tr",
    el("th.name", { scope: "row" }, el("div", visible(name))),
    el("td", dtypes.map((dtype) => el(`span.type.${dtype}`, dtype)), delivered(spec) && el("span.quiet", `as ${delivered(spec)}`)),
    el("td", spec ? [spec.kind, isList && " list"] : el("span.quiet", "no output")),
    el("td.number", { title: isList ? "steps × values a step" : "" }, steps, span(feature.min_len, feature.max_len)),
    el("td", el(present < total ? "span.meter.partial" : "span.meter", filled), share(present, total)),
    el("td.summary", dtypes.length === 1 && summary(feature, isScattered)),
  );
}

export function schemaCard({ schema, features, samples, isSmall }) {
  const { records: total, complete } = schema.statistics;
  const basis = complete ? `from all ${plural(total, "record")}` : `from a sample of ${plural(total, "record")}`;
  const drawn = samples.length < total && `; bars and pictures from ${isSmall ? "a scattered" : "the first"} ${count(samples.length)}`;
  const headings = ["Feature", "Type", "Kind", "Length", "Present", "Values"];
  const table = el(
    "table",
    el("thead", el("tr", headings.map((text) => el(text === "Length" ? "th.number" : "th", text)))),
    el("tbody", features.map((feature) => row(feature, total, isSmall))),
  );
  return card("schema", "Features", el("span.quiet", basis, drawn), el("div.scroll", table));
}
