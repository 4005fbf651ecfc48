// A client for a shardrec server. index.d.ts describes what is public.

/** @import { Event, Id, List, ListRequest, Options, Person, Widget } from "./index.d.ts" */

const EVENTS_A_CALL = 100; // the most that a token may send
const MOST_QUEUED = 10_000;
const SEND_AFTER_MS = 1000;
const LONGEST_PAUSE_MS = 60_000;
const MOST_ATTEMPTS = 10;
const TIMEOUT_MS = 10_000;
const TOKEN_MARGIN_MS = 30_000;
// Browsers let a closing page finish requests of 64 KiB in all.
const KEEPALIVE_CHARACTERS = 30_000;
const REMEMBERED_CLICKS = 50;
const CLICK_LIFE_MS = 86_400_000;

export class ShardrecError extends Error {
  /** @param {number} status @param {{detail?: string, field?: string}} problem */
  constructor(status, problem) {
    super(problem.detail ?? `The server answered ${status}.`);
    this.name = "ShardrecError";
    this.status = status;
    this.field = problem.field;
  }
}

/** Returns 32 random hex digits. `crypto.randomUUID` exists only on HTTPS pages. */
function randomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * Returns a token's lifetime. Unlike its expiry time, that does not depend on the browser's clock.
 * @param {string} token
 */
function lifetimeMs(token) {
  const claims = JSON.parse(atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/")));
  return 1000 * claims.seconds;
}

/** @param {unknown} error */
function mayRetry(error) {
  return !(error instanceof ShardrecError) || error.status === 429 || error.status >= 500;
}

/** @param {Options} options */
function storageOf(options) {
  try {
    return options.storage === undefined ? localStorage : options.storage;
  } catch {
    return null; // Node has none, and a browser may forbid it
  }
}

/** One person's calls and queued events. A sign-out starts a new session, so people never mix. */
class Session {
  /** @type {Event[]} */
  #queue = [];
  /** @type {Set<Promise<void>>} */
  #sending = new Set();
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;
  #failures = 0;
  /** @type {{value: string, until: number} | undefined} */
  #token;
  /** @type {Promise<string> | undefined} */
  #renewal;

  /** @param {Options} options @param {string | undefined} visitor @param {() => boolean} isOver */
  constructor(options, visitor, isOver) {
    this.isOver = isOver;
    this.options = options;
    this.visitor = visitor;
    this.modelPath = `models/${encodeURIComponent(options.model)}`;
  }

  forgetToken() {
    this.#token = this.#renewal = undefined;
  }

  /** Returns the key or a token. A cached token is not a promise: a closing page cannot wait. */
  #credential() {
    const { token, key } = this.options;
    if (!token) return key;
    if (this.#token && (this.isOver() || Date.now() < this.#token.until)) return this.#token.value;
    if (this.isOver()) throw new ShardrecError(401, { detail: "The person has signed out." });
    const renewal = (this.#renewal ??= token(String(this.visitor))
      .then((value) => {
        const life = lifetimeMs(value);
        const until = Date.now() + Math.max(life / 2, life - TOKEN_MARGIN_MS);
        if (this.#renewal === renewal) this.#token = { value, until };
        return value;
      })
      .finally(() => {
        if (this.#renewal === renewal) this.#renewal = undefined;
      }));
    return renewal;
  }

  /** @param {string} path @param {object} request @returns {Promise<any>} */
  async post(path, request, mayRenew = true) {
    const pending = this.#credential();
    const credential = pending instanceof Promise ? await pending : pending;
    const body = JSON.stringify(request);
    const response = await fetch(`${this.options.url.replace(/\/$/, "")}/v1/${path}`, {
      method: "POST",
      headers: credential ? { Authorization: `Bearer ${credential}` } : {},
      body,
      keepalive: "events" in request && body.length < KEEPALIVE_CHARACTERS,
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.status === 401 && this.options.token && mayRenew) {
      this.forgetToken();
      return this.post(path, request, false);
    }
    if (!response.ok) {
      throw new ShardrecError(response.status, await response.json().catch(() => ({})));
    }
    return response.status === 204 ? undefined : response.json();
  }

  /** @param {Event} event */
  add(event) {
    if (this.#queue.length >= MOST_QUEUED) {
      return this.#report(new Error("Too many events are waiting."), [event]);
    }
    this.#queue.push(event);
    this.#sendLater();
    // The token is renewed now, while the page can still wait for it.
    Promise.resolve(this.#credential()).catch(() => {});
  }

  /** Flushes, but leaves retries to the timer. A busy page would use up the attempts at once. */
  async flushUnlessFailing() {
    if (!this.#failures) await this.flush().catch(() => {});
  }

  #sendLater() {
    const pause = Math.min(SEND_AFTER_MS * 2 ** this.#failures, LONGEST_PAUSE_MS);
    this.#timer ??= setTimeout(() => this.flush().catch(() => {}), pause);
  }

  async flush() {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    while (this.#queue.length) {
      const events = this.#queue.splice(0, EVENTS_A_CALL);
      const sent = this.#send(events).finally(() => this.#sending.delete(sent));
      this.#sending.add(sent);
    }
    await Promise.all(this.#sending);
  }

  /**
   * Sends one batch. Each event has an id, so a retry cannot count it twice.
   * @param {Event[]} events
   */
  async #send(events) {
    try {
      await this.post(`${this.modelPath}/events`, { events });
      this.#failures = 0;
    } catch (error) {
      const named = error instanceof ShardrecError && error.field?.match(/^events\[(\d+)]/);
      if (named) {
        // The server refuses a whole batch for one bad event. Report that one and resend the rest.
        this.#report(error, events.splice(Number(named[1]), 1));
        if (events.length) await this.#send(events);
      } else if (!mayRetry(error) || this.#failures >= MOST_ATTEMPTS) {
        this.#failures = 0;
        this.#report(error, events);
      } else {
        this.#failures += this.#timer ? 0 : 1;
        this.#queue.unshift(...events);
        this.#sendLater();
        throw error;
      }
    }
  }

  /** @param {unknown} error @param {Event[]} events */
  #report(error, events) {
    (this.options.onError ?? console.error)(error, events);
  }
}

export class Client {
  #options;
  #storage;
  #session;
  /** @type {Record<string, string>} */
  #memory = {};

  /** @param {Options} options */
  constructor(options) {
    this.#options = options;
    this.#storage = options.token ? storageOf(options) : null;
    this.#session = this.#newSession(this.#read("visitor"));
    if (typeof document === "undefined") return;
    const send = () => this.flush().catch(() => {});
    addEventListener("pagehide", send);
    document.addEventListener("visibilitychange", () => document.hidden && send());
  }

  get visitor() {
    return this.#session.visitor;
  }

  /** @param {ListRequest} [request] */
  recommend(request) {
    return this.#ask("recommend", { ...request });
  }

  /** @param {Id} item @param {ListRequest} [request] */
  similar(item, request) {
    return this.#ask("similar", { ...request, item });
  }

  /** @param {Id[]} items @param {ListRequest} [request] */
  together(items, request) {
    return this.#ask("together", { ...request, items });
  }

  /** @param {ListRequest} [request] */
  popular(request) {
    return this.#ask("popular", { ...request });
  }

  /** @param {string} query @param {ListRequest} [request] */
  search(query, request) {
    return this.#ask("search", { ...request, query });
  }

  /** @param {Widget[]} widgets @param {Person} [person] */
  async page(widgets, person) {
    return (await this.#ask("page", { ...person, widgets })).widgets;
  }

  /** @param {Event} event */
  track(event) {
    const click = this.#clicks().find((each) => each.item === String(event.item));
    this.#current().add({ id: randomId(), list: click?.list, ...event });
  }

  /** @param {List} list @param {Person & {from?: number}} [more] */
  shown({ items, list }, { from = 0, ...person } = {}) {
    items.forEach(({ id }, place) =>
      this.track({ ...person, type: "impression", item: id, list, position: from + place + 1 }),
    );
  }

  /** @param {List} list @param {Id} item @param {Person & {from?: number}} [more] */
  clicked({ items, list }, item, { from = 0, ...person } = {}) {
    const place = items.findIndex(({ id }) => id === String(item));
    const position = place < 0 ? undefined : from + 1 + place;
    this.track({ ...person, type: "click", item, list, position });
    if (!this.#options.token) return; // a server-side client mixes many people's clicks
    const clicks = [{ item: String(item), list, at: Date.now() }, ...this.#clicks()];
    this.#write("clicks", JSON.stringify(clicks.slice(0, REMEMBERED_CLICKS)));
  }

  flush() {
    return this.#session.flush();
  }

  /** @param {Id} user @param {Id} [visitor] */
  async signIn(user, visitor) {
    const session = this.#current();
    await session.flush().catch(() => {});
    session.forgetToken();
    const path = `${session.modelPath}/users/${encodeURIComponent(user)}/merge`;
    await session.post(path, { visitor: visitor ?? session.visitor });
  }

  async signOut() {
    const sent = this.flush().catch(() => {});
    this.#session = this.#newSession(null);
    this.#write("clicks", "[]");
    await sent;
  }

  /** @param {Person & {seconds?: number}} person */
  async createToken(person) {
    return (await this.#session.post("tokens", { model: this.#options.model, ...person })).token;
  }

  /**
   * Requests a list. In a browser, queued events are sent first, so that the list reflects them.
   * @param {string} verb @param {object} request
   */
  async #ask(verb, request) {
    const session = this.#current();
    if (this.#options.token) await session.flushUnlessFailing();
    return session.post(`${session.modelPath}/${verb}`, request);
  }

  /** Returns the session, switching to the new visitor if another tab has signed out. */
  #current() {
    const visitor = this.#read("visitor");
    if (this.#session.isOver()) this.#session = this.#newSession(visitor);
    return this.#session;
  }

  /** @param {string | null} known */
  #newSession(known) {
    if (!this.#options.token) return new Session(this.#options, undefined, () => false);
    const visitor = known ?? randomId();
    this.#write("visitor", visitor);
    return new Session(this.#options, visitor, () => this.#read("visitor") !== visitor);
  }

  /** @returns {{item: string, list: string, at: number}[]} */
  #clicks() {
    const clicks = JSON.parse(this.#read("clicks") ?? "[]");
    return clicks.filter((/** @type {{at: number}} */ { at }) => Date.now() - at < CLICK_LIFE_MS);
  }

  /** @param {string} name */
  #read(name) {
    return this.#storage?.getItem(`shardrec.${name}`) ?? this.#memory[name] ?? null;
  }

  /** @param {string} name @param {string} value */
  #write(name, value) {
    this.#memory[name] = value;
    try {
      this.#storage?.setItem(`shardrec.${name}`, value);
    } catch {
      this.#storage = null; // the storage is full, so use memory only
    }
  }
}
