// Talks to the server, and asks for its token when it wants one.

import { byId } from "./dom.js";

const TOKEN = "recordfeed-token";
let asking = null;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

function askForToken() {
  asking ??= new Promise((resolve) => {
    const dialog = byId("login");
    byId("login-note").textContent = hasToken()
      ? "That token was refused. Try again."
      : "It is the value of RECORDFEED_TOKEN, and only this tab keeps it.";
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

async function request(route, options, signal) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const response = await fetch(route, {
      method: options ? "POST" : "GET",
      body: options && JSON.stringify(options),
      headers: token === null ? {} : { Authorization: `Bearer ${headerText(token)}` },
      signal,
    }).catch(() => {
      throw new Error("The server does not answer.");
    });
    if (response.ok) return response.text();
    if (response.status !== 401) {
      const { error } = await response.json();
      throw Object.assign(new Error(error.message), { code: error.code });
    }
    if (token === sessionStorage.getItem(TOKEN)) await askForToken();
  }
}

export const call = async (...what) => JSON.parse(await request(...what));

/** An int64 past 2**53 would be rounded as a Number. */
function exactly(_, value, context) {
  const rounded = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return rounded && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
}

/** The records, and the error that ended them early, if one did. */
export async function readRecords(options, signal) {
  const lines = (await request("v1/records", options, signal)).split("\n").filter(Boolean);
  const records = lines.map((line) => JSON.parse(line, /\d{16}/.test(line) ? exactly : undefined));
  const error = records.at(-1)?.error ? records.pop().error : null;
  return { records, error };
}
