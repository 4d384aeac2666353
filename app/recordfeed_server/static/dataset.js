// One dataset: what is wrong with it, its features, a batch, the lines to copy, and its records.

import { call, readRecords } from "./api.js";
import { batchCards } from "./batch.js";
import { choiceCard, choiceOf } from "./choice.js";
import { byId, el, fill, latestOnly, notice, onChange, problem, waiting } from "./dom.js";
import { plural, size, visible } from "./format.js";
import { currentPlace, patternText } from "./place.js";
import { recordsCard } from "./records.js";
import { featuresOf, schemaCard } from "./schema.js";
import { soundFiles } from "./settings.js";

const BYTES_PER_REQUEST = 2e6;
const SAMPLE_BYTES = 256 * 2 ** 20;
const nextLoad = latestOnly();
let updateCards = null;

/** A typed path may be a TFDS folder or a snapshot, whose files must not be read as plain ones. */
async function recognised(source, signal) {
  const path = [source.file_pattern ?? []].flat();
  const listing = path.length === 1 && (await call("v1/folder", { path: path[0] }, signal).catch(() => null));
  if (listing?.snapshot) return { snapshot_path: listing.path || "." };
  return listing && listing.tfds.includes(listing.path) ? { tfds: listing.path || "." } : source;
}

/** Gives `schema`; or else `damage`, or `noSchema`, which is the error that says why there is none. */
async function readSchema(source, signal) {
  if (source.snapshot_path) return {};
  try {
    const schema = await call("v1/schema", source, signal);
    return { schema, damage: schema.damage, warnings: schema.warnings };
  } catch (error) {
    if (error.code === "data_loss") return { damage: error.message };
    if (error.code === "invalid_argument") return { noSchema: error };
    throw error;
  }
}

/** What the cards need to know. `isSmall` data was read whole for the sample, so it may be read again unasked. */
async function read(source, signal) {
  const described = await readSchema(source, signal);
  const present = Object.values(described.schema?.present_splits ?? {}).join("+");
  const whole = source.tfds ? { ...source, split: present || "all" } : source;
  const { files, warnings, batched } = await call("v1/files", whole, signal);
  const bytes = files.reduce((sum, file) => sum + file.size, 0);
  const isSmall = bytes <= SAMPLE_BYTES;
  const found = { source, files, bytes, warnings, batched, isSmall, features: [], fitting: (most) => most, ...described };
  if (!found.schema) return found;
  const { bytes: sampled, records, other_records } = found.schema.statistics;
  /** How many records to ask for at once, so that large ones do not swamp the browser. */
  const fitting = (most) => Math.min(Math.ceil((BYTES_PER_REQUEST * (records + other_records)) / sampled) || most, most);
  const one_in = isSmall ? Math.ceil(records / Math.max(fitting(1000), 8)) || 1 : 1;
  const limit = fitting(1000) * (one_in > 1 ? 2 : 1); // room for chance, so that the end is not cut off
  // The records' own card reports a failure.
  const some = await readRecords({ ...whole, one_in, limit }, signal).catch(() => ({ records: [] }));
  const samples = some.records.filter((record) => !record.error);
  return { ...found, samples, fitting, features: featuresOf(found.schema, samples) };
}

function damageText(dataset) {
  const unskippable = Object.values(dataset.schema?.unskippable ?? {});
  const remedy = !unskippable.length
    ? "skip what is damaged"
    : soundFiles(dataset)
      ? `leave out the ${plural(unskippable.length, "file")} that no stream can get past, and skip any other damage`
      : "stop there, since no stream can get past it";
  return `Damaged: ${unskippable[0] ?? dataset.damage}. The lines below ${remedy}. The command recordfeed verify lists it all.`;
}

function troubles(dataset) {
  const { damage, warnings, schema, noSchema } = dataset;
  const others = schema?.statistics.other_records;
  const allowing = ". A stream is refused for this unless its option allow says that it is meant, as the lines below do.";
  return [
    damage && problem({ message: damageText(dataset) }),
    others > 0 && notice(`The sample holds ${plural(others, "record")} of another type than Example. The lines below skip such records.`),
    warnings.map(({ code, message, needs_allow }) => notice(el("b", code), ": ", message, needs_allow && allowing)),
    noSchema && Object.assign(notice(`No schema: ${noSchema.message}.`), { id: "schema" }),
  ];
}

/** Counting reads everything, so for large data it waits to be asked. */
function recordCounter({ schema, isSmall }, item, onCount, explain) {
  const nextCount = latestOnly();
  return (choice) => {
    const signal = nextCount();
    const isAll = !choice.split && !choice.where;
    function show(total) {
      fill(item, plural(total, choice.snapshot_path ? "element" : "record"), !isAll && " chosen");
      onCount(total);
    }
    async function count() {
      fill(item, "counting…");
      try {
        show((await call("v1/files", { ...choice, count: true }, signal)).records);
      } catch (error) {
        if (signal.aborted) return;
        if (error.option) explain(error);
        const again = el("button.link", { onclick: count, title: error.message }, "not counted; try again");
        fill(item, error.code === "data_loss" ? "damage prevents a count" : again);
      }
    }
    if (isAll && schema?.statistics.complete) show(schema.statistics.records + schema.statistics.other_records);
    else if (isSmall || (choice.tfds && !choice.where)) count();
    else fill(item, el("button.link", { onclick: count }, "count the records"));
  };
}

/** Fills the page, and returns what brings it up to date with a place. */
function lay(dataset, facts, body, signal) {
  const { source, files, bytes, schema, features } = dataset;
  const hasRecords = !source.snapshot_path; // a snapshot's elements are shown only as a batch
  const choice = choiceCard(dataset);
  const batch = batchCards(dataset, choice.explain, signal);
  const records = recordsCard(dataset, choice.explain, signal);
  const total = el("li");
  const count = onChange(recordCounter(dataset, total, records.setTotal, choice.explain));
  const counts = [plural(files.length, "file"), size(bytes), schema && plural(features.length, "feature")];
  fill(facts, counts.map((text) => text && el("li", text)), total);
  fill(body, troubles(dataset), schema && schemaCard(dataset), hasRecords && choice.element, batch.elements, hasRecords && records.element);
  return (place) => {
    const chosen = choiceOf(dataset, place);
    choice.update(chosen);
    batch.update(chosen, place);
    if (hasRecords) records.update(chosen, place.at);
    count(chosen);
  };
}

const open = onChange(async (source) => {
  const signal = nextLoad();
  const name = source && visible(patternText(source.tfds ?? source.file_pattern));
  updateCards = null;
  document.title = name ? `${name} · recordfeed` : "recordfeed";
  if (!source) {
    const hint = "Pick a file or a set of shards from the list, or type a pattern above.";
    fill(byId("dataset"), el("div.welcome", el("h1", "What is in your records?"), el("p.quiet", hint)));
    return;
  }
  const facts = el("ul.facts");
  const body = el("div.cards", waiting("Reading…"));
  const title = el("h1.name", { tabIndex: 0 }, name);
  fill(byId("dataset"), title, facts, body).scrollTop = 0;
  try {
    const dataset = await read(await recognised(source, signal), signal);
    if (signal.aborted) return;
    const kind = dataset.source.tfds ? "TFDS" : dataset.source.snapshot_path && "snapshot";
    fill(title, name, kind && el("span.type.string", kind));
    updateCards = lay(dataset, facts, body, signal);
    updateCards(currentPlace());
  } catch (error) {
    fill(body, problem(error), el("div", el("button", { onclick: tryAgain }, "Try again")));
  }
});

export const forgetDataset = open.forget;

function tryAgain() {
  forgetDataset();
  showDataset(currentPlace());
}

export function showDataset(place) {
  open(place.tfds ? { tfds: place.tfds } : place.pattern ? { file_pattern: place.pattern } : null);
  updateCards?.(place);
}
