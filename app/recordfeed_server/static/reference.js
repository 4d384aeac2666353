// Shows openapi.json, and sends a request to try. Every address is relative, for a proxy's prefix.

import { byId, el, fill, problem } from "./dom.js";

const MOST_SHOWN = 50_000; // characters of a response, which may be an endless stream

/** Descriptions mark code with backticks. */
const prose = (text = "") => text.split("`").map((part, n) => (n % 2 ? el("code", part) : part));
const either = (parts) => parts.flatMap((part, n) => (n ? [" | ", part] : [part]));

function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return el("a", { href: `#${name}`, onclick: () => (byId(name).open = true) }, name);
  }
  if (schema.anyOf) return either(schema.anyOf.filter((each) => each.type !== "null").map(typeOf));
  if (schema.enum) return either(schema.enum.map((word) => JSON.stringify(word)));
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.items) return ["[", typeOf(schema.items), "]"];
  if (schema.additionalProperties?.constructor === Object) {
    return ["{name: ", typeOf(schema.additionalProperties), "}"];
  }
  return either([schema.type ?? "any"].flat());
}

function memberRow({ name, schema, required, description = schema.description }) {
  const preset = (schema.default ?? null) === null ? "" : JSON.stringify(schema.default);
  return el(
    "tr",
    el("td.name", name),
    el("td.quiet", typeOf(schema)),
    el("td.quiet", required ? "required" : preset),
    el("td", prose(description)),
  );
}

const table = (members) => members.length > 0 && el("table.members", members.map(memberRow));

const membersOf = ({ properties = {}, required = [] }) =>
  Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) }));

async function send(method, address, body, shown) {
  // A header holds bytes, which the server compares with the token's UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(byId("token").value.trim()));
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`./${address.replace(/^\/+/, "")}`, { method, body, headers });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let text = `${response.status} ${response.statusText}\n`;
  while (reader && text.length < MOST_SHOWN) {
    const { value, done } = await reader.read();
    if (done) break;
    text += value;
  }
  fill(shown, text.slice(0, MOST_SHOWN), text.length >= MOST_SHOWN && "…");
  await reader?.cancel();
}

function trial(method, path, content) {
  const example = content && (Object.values(content.examples ?? {})[0]?.value ?? {});
  const address = el("input", { value: path, ariaLabel: "Path and query", spellcheck: false });
  const value = JSON.stringify(example, null, 2);
  const body = content && el("textarea", { value, rows: 8, ariaLabel: "Body", spellcheck: false });
  const shown = el("pre");
  const onsubmit = (event) => {
    event.preventDefault();
    send(method, address.value, body?.value, shown).catch((error) => fill(shown, problem(error)));
  };
  return el("form.trial", { onsubmit }, address, body, el("button.primary", "Send"), shown);
}

function operationEntry({ method, path, operation }, schemas) {
  const content = operation.requestBody?.content["application/json"];
  const body = content ? membersOf(schemas[content.schema.$ref.split("/").pop()]) : [];
  const [lead = operation.summary, ...rest] = operation.description?.split("\n\n") ?? [];
  const answers = Object.entries(operation.responses);
  return el(
    "details.entry",
    el("summary", el("span.verb", method), el("span.name", path), el("span.quiet", prose(lead))),
    rest.map((paragraph) => el("p", prose(paragraph))),
    table([...(operation.parameters ?? []), ...body]),
    el("ul", answers.map(([status, { description }]) => el("li", `${status}: `, prose(description)))),
    trial(method, path, content),
  );
}

function schemaEntry([name, schema]) {
  const summary = el("summary", el("span.name", name), el("span.quiet", prose(schema.description)));
  return el("details.entry", { id: name }, summary, table(membersOf(schema)));
}

async function show() {
  const { paths, components } = await (await fetch("openapi.json")).json();
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ method: method.toUpperCase(), path, operation })),
  );
  const topics = Map.groupBy(operations, ({ operation }) => operation.tags?.[0] ?? "other");
  fill(
    byId("reference"),
    [...topics].map(([topic, each]) => [el("h2", topic), each.map((one) => operationEntry(one, components.schemas))]),
    el("h2", "Schemas"),
    Object.entries(components.schemas).map(schemaEntry),
  );
}

show().catch((error) => fill(byId("reference"), problem(error)));
