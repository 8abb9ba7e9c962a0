// Requests to the daemon, and answers that follow its data.
//
// Every path is relative to the page, so that it works wherever it is mounted. An answer is only ever shown
// for the question that it belongs to, and it knows when the data has moved on since it was asked for.

/** The daemon said no, and gave its reason. */
export class Refusal extends Error {}

/** It has no data for the answer, which time alone may change: a journal grows, for example. */
class Unavailable extends Refusal {}

/** The API has a bearer token, and we did not send it. */
export class Unauthorized extends Error {}

const TOKEN = `token ${location.pathname}`;
const GRACE_MS = 1000; // most answers are renewed within this time, and marking those would only flicker
const RETRY_MS = 2000;
const PAUSE_PER_CPU = 20;

/** Sends the token from now on. It is kept for this tab only. */
export const useToken = (token) => sessionStorage.setItem(TOKEN, token.trim());

export async function request(path, query = {}, { seconds = 5, read = "json" } = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const options = { cache: "no-store", headers: {}, signal: AbortSignal.timeout(seconds * 1000) };
  if (sessionStorage.getItem(TOKEN)) options.headers.authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  let response, value;
  try {
    response = await fetch(parameters.size ? `${path}?${parameters}` : path, options);
    value = await response[response.ok ? read : "json"]();
  } catch (error) {
    if (error.name === "TimeoutError") throw new Error(`no reply within ${seconds} s`);
    throw new Error(response && !response.ok ? `HTTP ${response.status}, not from the daemon` : "the connection failed");
  }
  if (response.ok) return value;
  if (value?.error === "unauthorized") throw new Unauthorized(options.headers.authorization ? "the token is wrong" : "the daemon needs its token");
  if (value?.error === "data_unavailable") throw new Unavailable(value.message);
  throw new (value?.message && response.status !== 429 ? Refusal : Error)(value?.message ?? `HTTP ${response.status}`);
}

/** A plain link could not carry the token, so the file is fetched first and then saved. */
export async function download(path, query, name) {
  const file = URL.createObjectURL(await request(path, query, { seconds: 300, read: "blob" }));
  Object.assign(document.createElement("a"), { href: file, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(file), 60_000);
}

/** Fires "answer" when any `LiveAnswer` has news. */
export const answers = new EventTarget();

/** The answer to one kind of request, which is asked again whenever the data that it rests on has changed. */
export class LiveAnswer {
  #path;
  #state = {};

  constructor(path) {
    this.#path = path;
  }

  /**
   * Gives what is known now: a `value` with the `time` at which it was asked for, an `error`, or neither.
   * `stale` says that the value belongs to an earlier `version` of the data.
   */
  follow(query, version, time) {
    const [key, now] = [JSON.stringify(query), performance.now()];
    if (key !== this.#state.key) this.#state = { key, notBefore: 0 };
    const state = this.#state;
    for (const asking of [state.shown, state.pending]) {
      if (asking && asking.version !== version) asking.outdatedAt ??= now;
    }
    const due = !state.shown || state.shown.outdatedAt != null;
    // One request at a time, or no answer to a slow question would ever be shown while the data keeps changing.
    if (due && !state.pending && now >= state.notBefore && !document.hidden) this.#ask(state, query, { version, time });
    const { value, refusal, outdatedAt = Infinity } = state.shown ?? {};
    return { value, error: refusal ?? (value ? null : state.failure), time: state.shown?.time, stale: now - outdatedAt > GRACE_MS };
  }

  async #ask(state, query, asking) {
    state.pending = asking;
    try {
      asking.value = await request(this.#path, query, { seconds: 60 });
      state.notBefore = performance.now() + (asking.value.cpu_seconds ?? 0) * 1000 * PAUSE_PER_CPU;
    } catch (error) {
      if (error instanceof Refusal) asking.refusal = error;
      else state.failure = error;
      if (error instanceof Unavailable) asking.outdatedAt = performance.now();
      state.notBefore = performance.now() + RETRY_MS;
    }
    if (asking.value || asking.refusal) [state.shown, state.failure] = [asking, null];
    state.pending = null;
    answers.dispatchEvent(new Event("answer"));
  }
}
