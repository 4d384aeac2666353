// The lines to copy, with users' names quoted for Python and for a shell.

import { hasToken } from "./api.js";
import { card, el } from "./dom.js";
import { escapeUnseen } from "./format.js";

const LINE_WIDTH = 60;

const hex = (number, digits) => number.toString(16).padStart(digits, "0");
const pythonEscape = (each) => `\\U${hex(each.codePointAt(0), 8)}`;
const jsonEscape = (each) => each.replace(/[^]/g, (unit) => `\\u${hex(unit.charCodeAt(0), 4)}`);

const PYTHON = { escape: pythonEscape, true: "True", false: "False" };
const JSON_TEXT = { escape: jsonEscape, true: "true", false: "false" };

/** A map that is too long for one line gets a line for each member. */
function literal(value, language, indent = "", step = language === PYTHON ? "    " : "  ") {
  if (typeof value === "boolean") return language[value];
  if (typeof value === "bigint") return String(value);
  if (typeof value !== "object" || value === null) return escapeUnseen(JSON.stringify(value), language.escape);
  if (Array.isArray(value)) return `[${value.map((item) => literal(item, language)).join(", ")}]`;
  const members = Object.entries(value).map(
    ([name, member]) => `${literal(name, language)}: ${literal(member, language, indent + step)}`,
  );
  const line = `{${members.join(", ")}}`;
  if (line.length <= LINE_WIDTH) return line;
  return `{\n${members.map((member) => indent + step + member).join(",\n")}\n${indent}}`;
}

const python = (value) => literal(value, PYTHON, "    ");
const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const serverUrl = () => new URL(".", location.href).href.slice(0, -1);

function pythonLines({ file_pattern, ...options }, output) {
  const named = Object.entries(options).map(([name, value]) => `${name}=${python(value)}`);
  const given = file_pattern ? [python(file_pattern), ...named] : named;
  return `import recordfeed

client = recordfeed.Client(${python(serverUrl())})${hasToken() ? "  # reads RECORDFEED_TOKEN" : ""}
with client.stream(
    ${given.join(",\n    ")},
) as stream:
    for batch in stream:
        print(${output === undefined ? "dict(batch)" : `batch[${python(output)}]`})`;
}

function curlLines(options) {
  const token = hasToken() ? ' -H "Authorization: Bearer $RECORDFEED_TOKEN"' : "";
  const body = literal({ ...options, max_batches: 1 }, JSON_TEXT);
  return `curl ${shell(`${serverUrl()}/v1/batches`)}${token} -d ${shell(body)}`;
}

function snippet(id, title) {
  const code = el("pre", { id, tabIndex: 0 });
  const button = el("button", { ariaLabel: `Copy ${title}` }, "Copy");
  // Pressing it leaves a box, whose new batch may move the button away before the click is complete.
  button.onpointerdown = ({ pointerId }) => button.setPointerCapture(pointerId);
  button.onclick = () => {
    // navigator.clipboard exists only over HTTPS and on localhost.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return { code, element: card(`${id}-lines`, title, el("span.controls", button), code) };
}

/** `update` takes a stream's options, and the output that the Python lines print, if one is known. */
export function snippetCards() {
  const [inPython, inCurl] = [snippet("python", "Python"), snippet("curl", "curl")];
  return {
    element: el("div.pair", inPython.element, inCurl.element),
    update(options, output) {
      inPython.code.textContent = pythonLines(options, output);
      inCurl.code.textContent = curlLines(options);
    },
  };
}
