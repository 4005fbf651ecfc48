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

/** The person that a call is for. A token already names its person, so only a key needs these. */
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
  // A token may not send the keys below. Put them in its scenario.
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
  /** In a browser: fetches a token from your own server for this visitor and any signed-in user. */
  token?: (visitor: string) => Promise<string>;
  /** On a server, in place of `token`. Never put a key in a page. */
  key?: string;
  /** Stores the visitor's id and recent clicks. The default is `localStorage`; null for memory. */
  storage?: Pick<Storage, "getItem" | "setItem"> | null;
  /** Called with events that could not be sent. The default is `console.error`. */
  onError?: (error: unknown, events: Event[]) => void;
}

/** An error response from the server. `field` names the input at fault. */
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
  /** Returns a list for each widget, with no item in more than one. */
  page(widgets: Widget[], person?: Person): Promise<List[]>;

  /** Queues an event. It is attributed to any list where its item was clicked in the last day. */
  track(event: Event): void;
  /** Queues an impression for each item of a list. `from` counts the items on earlier pages. */
  shown(list: List, more?: Person & { from?: number }): void;
  /** Queues a click on one of a list's items. */
  clicked(list: List, item: Id, more?: Person & { from?: number }): void;
  /** Sends the queued events now. It rejects if any remain queued for a retry. */
  flush(): Promise<void>;

  /** Merges a visitor's history into an account. In a browser, `token` must already name `user`. */
  signIn(user: Id, visitor?: Id): Promise<void>;
  /** Starts a new visitor, so that the next person on this device has no history. */
  signOut(): Promise<void>;
  /** Creates a token for one person's browser. It needs a client with a key. */
  createToken(person: Person & { seconds?: number }): Promise<string>;
}
