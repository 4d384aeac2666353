// Watches the open streams.

import { call } from "./api.js";
import { byId, el, fill, styled } from "./dom.js";
import { compact, plural, visible } from "./format.js";

const POLL_MILLISECONDS = 1000;
const MOST_SHOWN = 50;
const CAUSES = ["storage", "parsing", "client"];
const AT_START = { seconds: 0, records: 0, waited: { storage: 0, parsing: 0, client: 0 } };

/** Rates are over the time since `before`. */
function streamView(stream, before) {
  const seconds = Math.max(stream.seconds - before.seconds, 0.001);
  const waits = CAUSES.map((cause) => ({
    cause,
    share: Math.max(stream.waited[cause] - before.waited[cause], 0) / seconds,
  }));
  const longest = waits.reduce((a, b) => (b.share > a.share ? b : a));
  const part = ({ cause, share }) =>
    styled(el(`i.${cause}`, { title: `${cause}: ${Math.round(100 * share)}%` }), { flexGrow: 100 * share });
  const details = [
    plural(stream.records, "record"),
    stream.world_size > 1 && `rank ${stream.rank} of ${stream.world_size}`,
    stream.skipped > 0 && `${stream.skipped} skipped`,
  ];
  return el(
    "div.stream",
    el("div.name", visible(stream.source)),
    el("div", el("b", compact((stream.records - before.records) / seconds)), " records/s · bottleneck: ", el("b", longest.cause)),
    el("div.waits", waits.map(part)),
    el("div.quiet", details.filter(Boolean).join(" · ")),
  );
}

export async function watchStreams() {
  let earlier = new Map();
  for (;;) {
    if (!document.hidden) {
      let content;
      try {
        const { open } = await call("v1/streams");
        content = [
          open.slice(0, MOST_SHOWN).map((stream) => streamView(stream, earlier.get(stream.id) ?? AT_START)),
          open.length > MOST_SHOWN && el("p.quiet", `and ${open.length - MOST_SHOWN} more`),
          !open.length && el("p.quiet", "None. A running stream shows its rate here, and what it waits for."),
        ];
        earlier = new Map(open.map((stream) => [stream.id, stream]));
      } catch (error) {
        content = el("p.problem", error.message);
        earlier.clear();
      }
      fill(byId("streams"), el("h2", "Open streams"), content);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}
