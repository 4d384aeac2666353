// Watches the streams: those that are open, and those that have just ended.

import { call } from "./api.js";
import { byId, el, fill, styled } from "./dom.js";
import { compact, count, plural, visible } from "./format.js";
import { Pace } from "./pace.js";

const POLL_MILLISECONDS = 1000;
const MOST_OPEN = 50;
const MOST_ENDED = 5;
const GOOD_ENDS = { exhausted: "finished", max_batches: "reached max_batches", source_exhausted: "a source ran out", left: "the client left" };

/** Such as this page's own, which would push the others off the list. */
const isPreview = ({ reason, batches }) => reason === "max_batches" && batches === 1;

function details(stream, ...more) {
  const parts = [
    `${plural(stream.records, "record")} sent`,
    stream.world_size > 1 && `rank ${stream.rank} of ${stream.world_size}`,
    stream.skipped > 0 && `${count(stream.skipped)} skipped`,
    ...more,
  ];
  return el("div.quiet", parts.filter(Boolean).join(" · "));
}

function openView(stream, pace) {
  const { rate, waits } = pace;
  const longest = waits.reduce((a, b) => (b.share > a.share ? b : a));
  const part = ({ cause, share }) =>
    styled(el(`i.${cause}`, { title: `${cause}: ${Math.round(100 * share)}%` }), { flexGrow: 100 * share });
  return el(
    "div.stream",
    el("div.name", visible(stream.source)),
    el("div", rate === null ? "no rate yet" : [el("b.rate", compact(rate)), " records/s"], " · bottleneck: ", el("b", longest.cause)),
    el("div.waits", waits.map(part)),
    details(stream, pace.isStill && `none for ${count(Math.round(pace.stillSeconds))} s`),
  );
}

/** It has no rate, since a short stream may have gone whole into its socket. */
function endedView(stream) {
  const ending = GOOD_ENDS[stream.reason] ?? el("span.failed", `failed: ${stream.reason}`);
  return el("div.ended", el("div.name", visible(stream.source)), el("div", ending), details(stream, plural(stream.batches, "batch", "batches")));
}

export async function watchStreams() {
  let paces = new Map();
  for (;;) {
    if (document.hidden) {
      paces.clear(); // a leap's time is known only while the looks are regular
    } else {
      let content;
      try {
        const { open, ended = [] } = await call("v1/streams");
        paces = new Map(open.map((stream) => [stream.id, (paces.get(stream.id) ?? new Pace()).see(stream)]));
        const recent = ended.filter((stream) => !isPreview(stream)).slice(-MOST_ENDED).reverse();
        content = [
          open.slice(0, MOST_OPEN).map((stream) => openView(stream, paces.get(stream.id))),
          open.length > MOST_OPEN && el("p.quiet", `and ${open.length - MOST_OPEN} more`),
          !open.length && el("p.quiet", "None. A running stream shows its rate here, and what it waits for."),
          recent.length > 0 && [el("h2", "Last to end"), recent.map(endedView)],
        ];
      } catch (error) {
        content = el("p.problem", error.message);
        paces.clear();
      }
      fill(byId("streams"), el("h2", "Open streams"), content);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}
