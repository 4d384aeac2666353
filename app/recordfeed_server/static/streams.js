// Watches the streams: those that are open, and those that have just ended.

import { call } from "./api.js";
import { byId, el, fill, styled } from "./dom.js";
import { compact, count, plural, visible } from "./format.js";

const POLL_MILLISECONDS = 1000;
const MOST_OPEN = 50;
const MOST_ENDED = 5;
const RECENT_SECONDS = 5;
const CAUSES = ["storage", "parsing", "client"];
const AT_START = { seconds: 0, records: 0, waited: { storage: 0, parsing: 0, client: 0 } };
const GOOD_ENDS = { exhausted: "all sent", max_batches: "reached max_batches", source_exhausted: "a source ran out", left: "the client left" };

/** Whether the client's loop has taken a batch lately, by its own reports. */
const isTaking = ({ taken }) => Boolean(taken) && taken.seconds_ago < Math.max(3 * taken.interval, 3);

/** A stream that was sent whole into its socket lasts as long as its client goes on taking it. */
const isDraining = (stream) => stream.reason in GOOD_ENDS && stream.reason !== "left" && isTaking(stream);

const title = ({ name, source }) => el("div.name", name && [el("b", visible(name)), " · "], visible(source));

function details(stream, ...more) {
  const parts = [
    `${plural(stream.records, "record")} sent`,
    stream.world_size > 1 && `rank ${stream.rank} of ${stream.world_size}`,
    stream.skipped > 0 && `${count(stream.skipped)} skipped`,
    ...more,
  ];
  return el("div.quiet", parts.filter(Boolean).join(" · "));
}

/**
 * The server sees only what it has sent, and sockets hold megabytes. So the rate is the client's own,
 * or else that of sending, if the client has been keeping up for some seconds.
 */
function rateView(stream, before, clientShare) {
  const rate = (value, unit) => [el("b.rate", compact(value)), unit];
  if (stream.taken) return rate(isTaking(stream) ? stream.taken.rate : 0, " records/s");
  const seconds = stream.seconds - before.seconds;
  if (seconds < RECENT_SECONDS || clientShare > 0.5) return "rate not known";
  return rate((stream.records - before.records) / seconds, " sent/s");
}

/** `before` is the same stream as it was a few seconds ago. */
function openView(stream, before) {
  const seconds = Math.max(stream.seconds - before.seconds, 0.001);
  const shareOf = (cause) => (stream.reason ? Number(cause === "client") : (stream.waited[cause] - before.waited[cause]) / seconds);
  const longest = CAUSES.reduce((a, b) => (shareOf(b) > shareOf(a) ? b : a));
  const part = (cause) =>
    styled(el(`i.${cause}`, { title: `${cause}: ${Math.round(100 * shareOf(cause))}%` }), { flexGrow: 100 * shareOf(cause) });
  return el(
    "div.stream",
    title(stream),
    el("div", rateView(stream, before, shareOf("client")), " · bottleneck: ", el("b", longest)),
    el("div.waits", CAUSES.map(part)),
    details(stream, stream.taken && `${count(stream.taken.records)} taken`),
  );
}

function endedView(stream) {
  const ending = GOOD_ENDS[stream.reason] ?? el("span.failed", `failed: ${stream.reason}`);
  return el("div.ended", title(stream), el("div", ending), details(stream, plural(stream.batches, "batch", "batches")));
}

/** The recent looks at a stream, oldest first, with this one added. */
function withLook(looks = [AT_START], stream) {
  const oldest = looks.findLastIndex(({ seconds }) => stream.seconds - seconds >= RECENT_SECONDS);
  return stream.reason ? looks : [...looks.slice(Math.max(oldest, 0)), stream];
}

export async function watchStreams() {
  let looks = new Map();
  for (;;) {
    if (!document.hidden) {
      let content;
      try {
        const { open, ended } = await call("v1/streams");
        const running = [...open, ...ended.filter(isDraining)];
        const recent = ended.filter((stream) => !isDraining(stream)).slice(-MOST_ENDED).reverse();
        looks = new Map(running.map((stream) => [stream.id, withLook(looks.get(stream.id), stream)]));
        content = [
          running.slice(0, MOST_OPEN).map((stream) => openView(stream, looks.get(stream.id)[0])),
          running.length > MOST_OPEN && el("p.quiet", `and ${running.length - MOST_OPEN} more`),
          !running.length && el("p.quiet", "None. A running stream shows its rate here, and what it waits for."),
          recent.length > 0 && [el("h2", "Last to end"), recent.map(endedView)],
        ];
      } catch (error) {
        content = el("p.problem", error.message);
        looks.clear();
      }
      fill(byId("streams"), el("h2", "Open streams"), content);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}
