// One dataset: its size, features, code to stream it, and records.

import { call, readRecords } from "./api.js";
import { byId, el, fill, latestOnly, problem, waiting } from "./dom.js";
import { plural, size, visible } from "./format.js";
import { patternText } from "./place.js";
import { recordsCard } from "./records.js";
import { featuresOf, schemaCard } from "./schema.js";
import { snippetCards } from "./snippets.js";

const BYTES_A_REQUEST = 2e6;
const nextLoad = latestOnly();

/** How many records to ask for at once, so that large ones do not swamp the browser. */
const fitting = (recordBytes, most) => Math.min(Math.ceil(BYTES_A_REQUEST / recordBytes), most);

/** Counting reads everything, so it waits to be asked unless the sample has done it. */
function recordCount(options, statistics, signal) {
  if (statistics?.complete) return el("li", plural(statistics.records + statistics.other_records, "record"));
  const item = el("li", el("button.link", { onclick: countAll }, "count the records"));
  async function countAll() {
    fill(item, "counting…");
    try {
      fill(item, plural((await call("v1/files", { ...options, count: true }, signal)).records, "record"));
    } catch (error) {
      fill(item, problem(error));
    }
  }
  return item;
}

async function load(pattern, facts, signal) {
  const options = { file_pattern: pattern };
  const { files } = await call("v1/files", options, signal);
  const bytes = files.reduce((sum, file) => sum + file.size, 0);
  facts.append(el("li", plural(files.length, "file")), el("li", size(bytes)));
  const schema = await call("v1/schema", options, signal).catch((error) => {
    if (error.code !== "invalid_argument") throw error;
    return { error };
  });
  const { statistics } = schema;
  facts.append(recordCount(options, statistics, signal));
  if (!statistics) {
    const note = el("p.notice", { id: "schema" }, `No schema: ${schema.error.message}.`);
    return [note, snippetCards(pattern, null), recordsCard(pattern, 5, signal)];
  }
  facts.append(el("li", plural(featuresOf(schema).length, "feature")));
  const recordBytes = statistics.bytes / (statistics.records + statistics.other_records);
  const first = await readRecords({ ...options, limit: fitting(recordBytes, 1000) }, signal).catch(() => null);
  return [
    schemaCard(schema, first?.records ?? []), // the records' own card reports a failure
    snippetCards(pattern, schema),
    recordsCard(pattern, fitting(recordBytes, 5), signal),
  ];
}

export async function showDataset(pattern) {
  const signal = nextLoad();
  const name = pattern && visible(patternText(pattern));
  document.title = name ? `${name} · recordfeed` : "recordfeed";
  if (!pattern) {
    const hint = "Pick a file or a set of shards from the list, or type a pattern above.";
    fill(byId("dataset"), el("div.welcome", el("h1", "What is in your records?"), el("p.quiet", hint)));
    return;
  }
  const facts = el("ul.facts");
  const body = el("div.cards", waiting("Reading…"));
  fill(byId("dataset"), el("h1.name", name), facts, body).scrollTop = 0;
  fill(body, await load(pattern, facts, signal).catch(problem));
}
