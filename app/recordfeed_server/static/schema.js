// The table of features.

import { card, el, styled } from "./dom.js";
import { count, plural, share, span, visible } from "./format.js";
import { histogram, rangeText } from "./numbers.js";
import { imageType, string, valueList } from "./values.js";

const own = (map, name) => (Object.hasOwn(map ?? {}, name) ? map[name] : null);

/** Every stored feature's statistics, with its values in these records, and its output if a spec fits it. */
export function featuresOf(schema, records) {
  return ["features", "sequence_features"].flatMap((section) => {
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

function summary(feature) {
  const { samples, numeric, classNames } = feature;
  if (!numeric) return commonStrings(feature);
  return [
    el("span.histogram", histogram(samples, feature), el("span.quiet", rangeText(feature))),
    classNames?.length > 0 && el("div.classes", valueList(classNames)),
  ];
}

/** What a TFDS spec makes of the stored type. */
const delivered = (spec) => spec?.cast ?? spec?.bitcast ?? spec?.decode?.image ?? spec?.decode?.raw;

function row(feature, total) {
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
    el("td.summary", dtypes.length === 1 && summary(feature)),
  );
}

export function schemaCard({ schema, features, samples }) {
  const { records: total, complete } = schema.statistics;
  const basis = complete ? `from all ${plural(total, "record")}` : `from a sample of ${plural(total, "record")}`;
  const drawn = samples.length < total && `; bars and pictures from the first ${count(samples.length)}`;
  const headings = ["Feature", "Type", "Kind", "Length", "Present", "Values"];
  const table = el(
    "table",
    el("thead", el("tr", headings.map((text) => el(text === "Length" ? "th.number" : "th", text)))),
    el("tbody", features.map((feature) => row(feature, total))),
  );
  return card("schema", "Features", el("span.quiet", basis, drawn), el("div.scroll", table));
}
