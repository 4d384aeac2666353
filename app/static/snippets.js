// The lines to copy, with users' names quoted for Python and for a shell.

import { hasToken } from "./api.js";
import { el } from "./dom.js";
import { escapeUnseen } from "./format.js";
import { featuresOf } from "./schema.js";

const hex = (number, digits) => number.toString(16).padStart(digits, "0");
const pythonEscape = (each) => `\\U${hex(each.codePointAt(0), 8)}`;
const jsonEscape = (each) => each.replace(/[^]/g, (unit) => `\\u${hex(unit.charCodeAt(0), 4)}`);

function literal(value, escape) {
  if (Array.isArray(value)) return `[${value.map((item) => literal(item, escape)).join(", ")}]`;
  return escapeUnseen(JSON.stringify(value), escape);
}

const python = (value) => literal(value, pythonEscape);
const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const serverUrl = () => new URL(".", location.href).href.slice(0, -1);

/** `auto`, unless it would be refused for a feature that no spec fits. */
function featureOptions(features) {
  const typed = features.filter(({ dtypes }) => dtypes.length);
  if (typed.length && typed.every(({ spec }) => spec)) return { features: "auto" };
  const options = {};
  for (const { section, name, spec } of typed) if (spec) (options[section] ??= []).push(name);
  return options;
}

function pythonLines(pattern, features) {
  const options = { batch_size: 256, ...featureOptions(features), num_epochs: 1 };
  const named = Object.entries(options).map(([name, value]) => `${name}=${python(value)}`);
  const first = features.find(({ spec }) => spec)?.name ?? "records";
  return `import recordfeed

client = recordfeed.Client(${python(serverUrl())})${hasToken() ? "  # reads RECORDFEED_TOKEN" : ""}
with client.stream(
    ${python(pattern)},
    ${named.join(", ")},
) as stream:
    for batch in stream:
        print(batch[${python(first)}])`;
}

function curlLines(pattern, features) {
  const options = { file_pattern: pattern, ...featureOptions(features), batch_size: 2, max_batches: 1 };
  const members = Object.entries(options).map(([name, value]) => `  "${name}": ${literal(value, jsonEscape)}`);
  const token = hasToken() ? ' -H "Authorization: Bearer $RECORDFEED_TOKEN"' : "";
  return `curl ${shell(`${serverUrl()}/v1/batches`)}${token} -d ${shell(`{\n${members.join(",\n")}\n}`)}`;
}

function snippet(id, title, text) {
  const code = el("pre", { id, tabIndex: 0 }, text);
  const button = el("button", { ariaLabel: `Copy ${title}` }, "Copy");
  button.onclick = () => {
    // navigator.clipboard exists only over HTTPS and on localhost.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return el("section.card", el("div.heading", el("h2", title), el("span.controls", button)), code);
}

export function snippetCards(pattern, schema) {
  const features = schema ? featuresOf(schema) : [];
  return el(
    "div.pair",
    snippet("python", "Python", pythonLines(pattern, features)),
    snippet("curl", "curl", curlLines(pattern, features)),
  );
}
