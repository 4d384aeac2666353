// The table of features.

import { el, styled } from "./dom.js";
import { plural, share, span, visible } from "./format.js";
import { summary } from "./values.js";

/** Every feature in the statistics, with its spec if one fits it. */
export function featuresOf(schema) {
  return ["features", "sequence_features"].flatMap((section) => {
    const specs = new Map(Object.entries(schema[section]).map(([name, spec]) => [spec.key ?? name, spec]));
    return Object.entries(schema.statistics[section]).map(([name, seen]) => ({
      ...seen,
      name,
      section,
      spec: specs.get(name),
    }));
  });
}

function row(feature, total, records) {
  const { name, section, spec, dtypes, present } = feature;
  const isList = section === "sequence_features";
  const steps = isList && `${span(feature.min_steps, feature.max_steps)} × `;
  const values = records
    .map((record) => (Object.hasOwn(record[section] ?? {}, name) ? record[section][name] : null))
    .flat(2)
    .filter((value) => value !== null);
  const filled = styled(el("i"), { width: `${(100 * present) / total}%` });
  return el(
    "tr",
    el("th.name", { scope: "row" }, visible(name)),
    el("td", dtypes.map((dtype) => el(`span.type.${dtype}`, dtype))),
    el("td", spec ? [spec.kind, isList && " list"] : el("span.quiet", "no spec")),
    el("td.number", { title: isList ? "steps × values a step" : "" }, steps, span(feature.min_len, feature.max_len)),
    el("td", el(present < total ? "span.meter.partial" : "span.meter", filled), share(present, total)),
    el("td.summary", dtypes.length === 1 && summary(values, dtypes[0])),
  );
}

export function schemaCard(schema, records) {
  const { records: total, other_records: others, complete } = schema.statistics;
  const basis = complete ? `from all ${plural(total, "record")}` : `from a sample of ${plural(total, "record")}`;
  const headings = ["Feature", "Type", "Kind", "Length", "Present", `In the first ${plural(records.length, "record")}`];
  const table = el(
    "table",
    el("thead", el("tr", headings.map((text) => el(text === "Length" ? "th.number" : "th", text)))),
    el("tbody", featuresOf(schema).map((feature) => row(feature, total, records))),
  );
  return el(
    "section.card",
    { id: "schema" },
    el("div.heading", el("h2", "Features"), el("span.quiet", basis, others > 0 && `, less ${plural(others, "record")} of another type`)),
    el("div.scroll", table),
  );
}
