// A stream's rate and bottleneck, from the counts that polling finds.
//
// The server counts records as it sends them, and sockets hold megabytes. So a slow client's count leaps
// at the start, and then stands still and leaps by turns. The rate is taken from one leap to a later one.

const RATE_SECONDS = 30;
const LEAST_LEAPS = 4; // kept however old they are
const WAIT_SECONDS = 5;
const STALL_SECONDS = 5;
const CAUSES = ["storage", "parsing", "client"];
const AT_START = { seconds: 0, waited: { storage: 0, parsing: 0, client: 0 } };

export class Pace {
  #looks = [AT_START];
  #leaps = []; // the looks that found more records than the one before
  #stillSince;
  #hasStood = false;

  /** Takes the stream as /v1/streams describes it now. */
  see(stream) {
    const before = this.#looks.at(-1);
    if (stream.records !== before.records) this.#stillSince = stream.seconds;
    if (stream.records > before.records) this.#leaps.push(stream);
    if (stream.records === before.records && stream.records && !this.#hasStood) {
      this.#hasStood = true;
      // The few leaps before the first standstill were filling the socket, at the server's own pace.
      if (this.#leaps.length < LEAST_LEAPS) this.#leaps = this.#leaps.slice(-1);
    }
    this.#looks.push(stream);
    while (this.#leaps.length > LEAST_LEAPS && stream.seconds - this.#leaps[0].seconds > RATE_SECONDS) this.#leaps.shift();
    while (stream.seconds - this.#looks[1].seconds >= WAIT_SECONDS) this.#looks.shift();
    return this;
  }

  get stillSeconds() {
    return this.#looks.at(-1).seconds - this.#stillSince;
  }

  /** Records a second: 0 once a leap is long overdue, and null until enough have been seen. */
  get rate() {
    if (this.#leaps.length < (this.#hasStood ? 2 : LEAST_LEAPS)) return null;
    const [first, last] = [this.#leaps[0], this.#leaps.at(-1)];
    const seconds = last.seconds - first.seconds;
    const usualGap = seconds / (this.#leaps.length - 1);
    return this.stillSeconds > Math.max(3 * usualGap, STALL_SECONDS) ? 0 : (last.records - first.records) / seconds;
  }

  get isStill() {
    return !this.rate && this.stillSeconds > STALL_SECONDS;
  }

  /** Each cause's share of the last few seconds. */
  get waits() {
    const [first, last] = [this.#looks[0], this.#looks.at(-1)];
    const seconds = Math.max(last.seconds - first.seconds, 0.001);
    return CAUSES.map((cause) => ({ cause, share: Math.max(last.waited[cause] - first.waited[cause], 0) / seconds }));
  }
}
