// The keys of requests and replies are those of the REST API.

export type Id = string | number;
export type Fields = Record<string, string | null>;
export type Verb = "recommend" | "similar" | "together" | "popular" | "search";

export interface Condition {
  column: string;
  in?: (Id | boolean | null)[];
  not_in?: (Id | boolean | null)[];
  at_least?: number | string;
  at_most?: number | string;
  missing?: boolean;
  separator?: string;
}
export type Filter = (Condition | { any: Condition[] })[];

/** Whom a call is for. A token has its own person, so only a key needs these. */
export interface Person {
  user?: Id;
  visitor?: Id;
}

export interface ListKeys {
  scenario?: string;
  k?: number;
  cursor?: string | null;
  exclude?: Id[];
  candidates?: Id[];
  filter?: Filter;
  fields?: string[];
  item?: Id;
  items?: Id[];
  query?: string;
  history?: Id[];
  // A token may send none of the rest. They belong in its scenario.
  offset?: number;
  max_per?: Record<string, number>;
  diversity?: number;
  boost?: { filter: Filter; factor: number }[];
  pin?: { id: Id; position: number }[];
  explore?: number;
  frequency_cap?: { views: number; per: string };
  because?: boolean;
  maximize?: string;
  context?: Record<string, unknown>;
  exclude_seen?: boolean;
  rerank?: string;
  objective?: Record<string, number>;
  window?: string;
}
export type ListRequest = ListKeys & Person & { preview?: boolean };
export type Widget = ListKeys & { verb?: Verb };

export interface Item {
  id: string;
  score: number;
  fields?: Fields;
  because?: { source: string; item: string | null; fields?: Fields };
}

export interface List {
  version: number;
  items: Item[];
  fallback: boolean;
  unknown: string[];
  unmatched: Record<string, string[]>;
  /** The `cursor` of the next page, or null at the end. */
  next: string | null;
  list: string;
  rerank_version?: number;
}

export interface Event extends Person {
  item: Id;
  type?: string;
  time?: string | number;
  basket?: Id;
  id?: Id;
  list?: string;
  value?: number;
  position?: number;
  context?: Record<string, unknown>;
}

export interface Options {
  url: string;
  model: string;
  /** In a browser: asks your own server for a token for this visitor, and any signed-in user. */
  token?: (visitor: string) => Promise<string>;
  /** On a server, in place of `token`. Never put a key in a page. */
  key?: string;
  /** Keeps the visitor's id and the last clicks. `localStorage` unless given; null for memory. */
  storage?: Pick<Storage, "getItem" | "setItem"> | null;
  /** Is told of events that could not be sent. `console.error` unless given. */
  onError?: (error: unknown, events: Event[]) => void;
}

/** A refusal by the server, with the `field` at fault. */
export class ShardrecError extends Error {
  status: number;
  field?: string;
}

export class Client {
  constructor(options: Options);
  /** This browser's id. A client with a key has none. */
  readonly visitor: string | undefined;

  recommend(request?: ListRequest): Promise<List>;
  similar(item: Id, request?: ListRequest): Promise<List>;
  together(items: Id[], request?: ListRequest): Promise<List>;
  popular(request?: ListRequest): Promise<List>;
  search(query: string, request?: ListRequest): Promise<List>;
  /** A list for each widget, with no item twice. */
  page(widgets: Widget[], person?: Person): Promise<List[]>;

  /** Queues an event. It credits the list in which its item was clicked within the last day. */
  track(event: Event): void;
  /** Queues an impression for each of a list's items. `from` items were on earlier pages. */
  shown(list: List, more?: Person & { from?: number }): void;
  /** Queues a click on one of a list's items. */
  clicked(list: List, item: Id, more?: Person & { from?: number }): void;
  /** Sends the queue now. It rejects if any event still waits. */
  flush(): Promise<void>;

  /** Joins a visitor's history to an account. In a browser, `token` must know of it by now. */
  signIn(user: Id, visitor?: Id): Promise<void>;
  /** Becomes a new visitor, so that the next person on this device starts afresh. */
  signOut(): Promise<void>;
  /** With a key: makes a token for one person's browser. */
  createToken(person: Person & { seconds?: number }): Promise<string>;
}
