// Talks to the server, and asks for its token when it wants one.

import { byId } from "./dom.js";
import { messagesIn } from "./safetensors.js";

const TOKEN = "recordfeed-token";
let asking = null;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

function askForToken(refusal) {
  asking ??= new Promise((resolve) => {
    const dialog = byId("login");
    byId("login-note").textContent = hasToken()
      ? "That token was refused. Try again."
      : `The server says: ${refusal.message}. A token is the value of RECORDFEED_TOKEN, and only this tab keeps it.`;
    dialog.onclose = () => asking && !dialog.open && dialog.showModal();
    dialog.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(TOKEN, byId("token").value.trim());
      byId("token").value = "";
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

/** A header holds bytes, which the server compares with the token's UTF-8. */
const headerText = (text) => String.fromCharCode(...new TextEncoder().encode(text));

function unanswered() {
  throw new Error("The server does not answer.");
}

/** The response's body. An error has the server's `code` and `option`, if it came from the server. */
async function request(route, options, signal) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const response = await fetch(route, {
      method: options ? "POST" : "GET",
      body: options && JSON.stringify(options),
      headers: token === null ? {} : { Authorization: `Bearer ${headerText(token)}` },
      signal,
    }).catch(unanswered);
    if (response.ok) return response.arrayBuffer().catch(unanswered);
    const { error } = await response.json().catch(unanswered); // a proxy's page is not JSON
    if (response.status !== 401) throw failure(error);
    if (token === sessionStorage.getItem(TOKEN)) await askForToken(error);
  }
}

const failure = (error) => Object.assign(new Error(error.message), error);
const text = (bytes) => new TextDecoder().decode(bytes);

/** An int64 past 2**53 would be rounded as a Number. */
function exactly(_, value, context) {
  const rounded = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return rounded && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
}

const parse = (json) => JSON.parse(json, /\d{16}/.test(json) ? exactly : undefined);

export const call = async (...what) => parse(text(await request(...what)));

/** Whether asking again may help. */
export const mayPass = (error) => !error.code || ["unavailable", "resource_exhausted"].includes(error.code);

/** Records, among which a damaged spot has an `error`; and the error that ended them early, if one did. */
export async function readRecords(options, signal) {
  const body = await request("v1/records", { ...options, on_error: "skip" }, signal);
  const records = text(body).split("\n").filter(Boolean).map(parse);
  const error = records.length && !("file" in records.at(-1)) ? failure(records.pop().error) : null;
  return { records, error };
}

/** The first message of a stream, with the warnings of all. JSON would be slow for pixels. */
export async function readBatch(options, signal) {
  const messages = messagesIn(await request("v1/batches", { ...options, format: "safetensors" }, signal));
  if (messages[0].fields.error) throw failure(JSON.parse(messages[0].fields.error));
  return { ...messages[0], warnings: messages.flatMap(({ fields }) => JSON.parse(fields.warnings ?? "[]")) };
}
