// One dataset: what is wrong with it, its features, a batch, the lines to copy, and its records.

import { call, readRecords } from "./api.js";
import { batchCards } from "./batch.js";
import { choiceCard, choiceOf } from "./choice.js";
import { byId, el, fill, latestOnly, notice, onChange, problem, waiting } from "./dom.js";
import { plural, size, visible } from "./format.js";
import { currentPlace, patternText } from "./place.js";
import { recordsCard } from "./records.js";
import { featuresOf, schemaCard } from "./schema.js";

const BYTES_A_REQUEST = 2e6;
const SAMPLE_BYTES = 256 * 2 ** 20;
const nextLoad = latestOnly();
let updateCards = null;

/**
 * What the cards need to know. With no schema there is `noSchema`, the error that says why.
 * `isSmall` data has been read whole for the sample, so reading it again needs no asking.
 */
async function read(source, signal) {
  const whole = source.tfds ? { ...source, split: "all" } : source;
  const { files, warnings } = await call("v1/files", whole, signal);
  const bytes = files.reduce((sum, file) => sum + file.size, 0);
  const found = { source, files, bytes, warnings, isSmall: bytes <= SAMPLE_BYTES, features: [], fitting: (most) => most };
  let schema;
  try {
    schema = await call("v1/schema", source, signal);
  } catch (error) {
    if (error.code === "data_loss") return { ...found, damage: error.message };
    if (error.code === "invalid_argument") return { ...found, noSchema: error };
    throw error;
  }
  const { bytes: sampled, records, other_records } = schema.statistics;
  /** How many records to ask for at once, so that large ones do not swamp the browser. */
  const fitting = (most) => Math.min(Math.ceil((BYTES_A_REQUEST * (records + other_records)) / sampled) || most, most);
  // The records' own card reports a failure.
  const first = await readRecords({ ...whole, limit: fitting(1000) }, signal).catch(() => ({ records: [] }));
  const samples = first.records.filter((record) => !record.error);
  return { ...found, schema, samples, fitting, features: featuresOf(schema, samples), warnings: schema.warnings, damage: schema.damage };
}

function troubles({ damage, warnings, schema, noSchema }) {
  const others = schema?.statistics.other_records;
  const remedy = "The lines below skip what is damaged, and the command recordfeed verify lists it all.";
  return [
    damage && problem({ message: `Damaged: ${damage}. ${remedy}` }),
    others > 0 && notice(`The sample holds ${plural(others, "record")} of another type than Example. The lines below skip such records.`),
    warnings.map(({ code, message }) => notice(el("b", code), ": ", message)),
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
      fill(item, plural(total, "record"), !isAll && " chosen");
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
  const { files, bytes, schema, features } = dataset;
  const choice = choiceCard(dataset);
  const batch = batchCards(dataset, choice.explain, signal);
  const records = recordsCard(dataset, choice.explain, signal);
  const total = el("li");
  const count = onChange(recordCounter(dataset, total, records.setTotal, choice.explain));
  const counts = [plural(files.length, "file"), size(bytes), schema && plural(features.length, "feature")];
  fill(facts, counts.map((text) => text && el("li", text)), total);
  fill(body, troubles(dataset), schema && schemaCard(dataset), choice.element, batch.elements, records.element);
  return (place) => {
    const chosen = choiceOf(dataset, place);
    choice.update(chosen);
    batch.update(chosen, place);
    records.update(chosen, place.at);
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
  const title = el("h1.name", { tabIndex: 0 }, name, source.tfds && el("span.type.string", "TFDS"));
  fill(byId("dataset"), title, facts, body).scrollTop = 0;
  try {
    const dataset = await read(source, signal);
    if (signal.aborted) return;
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
