// Calls to the REST API, and the key that goes with them.

import { shared } from "./view.js";

const KEY_NAME = "shardrec-admin-key";
const SECONDS = 30;
export const SLOW_SECONDS = 600; // for calls that read data or load a model

// `refusal` is the server's last 401 or 403. While there is one, the sign-in form is shown.
export const access = shared({ key: sessionStorage.getItem(KEY_NAME), refusal: null });

export function setKey(key) {
  if (key) sessionStorage.setItem(KEY_NAME, key);
  else sessionStorage.removeItem(KEY_NAME);
  access.set({ key, refusal: null });
}

// `status` is 0 where no reply came from shardrec. `reason` is the message without its field.
export class ApiError extends Error {
  constructor(message, status = 0, field = null) {
    super(message);
    this.status = status;
    this.field = field;
    const prefix = `${field}: `;
    this.reason = field && message.startsWith(prefix) ? message.slice(prefix.length) : message;
  }

  // The same error, for a form that holds only this section of the request.
  below(section) {
    if (!this.field?.startsWith(`${section}.`)) return this;
    const field = this.field.slice(section.length + 1);
    return new ApiError(`${field}: ${this.reason}`, this.status, field);
  }
}

// Relative, so that the page also works under a proxy's prefix.
export function address(parts, query = {}) {
  const search = queryString(query);
  return `v1/${parts.map(encodeURIComponent).join("/")}${search}`;
}

export function queryString(query) {
  const search = new URLSearchParams();
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values].flat()) {
      if (value != null && value !== "") search.append(name, value);
    }
  }
  return search.size ? `?${search}` : "";
}

export const get = (parts, query, options) => call("GET", parts, { query, ...options });

/** Like `get`, but gives null for a resource that does not exist. */
export async function getOrNull(parts, query, options) {
  try {
    return await get(parts, query, options);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

export async function call(method, parts, { body, query, headers, seconds = SECONDS } = {}) {
  const { key } = access.get();
  let response;
  let text;
  try {
    response = await fetch(address(parts, query), {
      method,
      body: body && JSON.stringify(body),
      headers: { ...headers, ...keyHeader(key) },
      cache: "no-store",
      signal: AbortSignal.timeout(seconds * 1000),
    });
    text = await response.text();
  } catch (error) {
    const isLate = ["TimeoutError", "AbortError"].includes(error.name);
    throw isLate ? new ApiError(`The server has not answered for ${seconds} seconds.`) : lost();
  }
  return readReply(response.status, response.headers.get("content-type"), text, key);
}

// XMLHttpRequest, because fetch tells nothing of an upload's progress.
export async function upload(file, path, onProgress, replace = null) {
  const { key } = access.get();
  const request = new XMLHttpRequest();
  request.open("PUT", address(["data", ...path.split("/")], { replace }));
  Object.entries(keyHeader(key)).forEach((header) => request.setRequestHeader(...header));
  request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
  await new Promise((resolve, reject) => {
    request.onload = resolve;
    request.onerror = () => reject(lost());
    request.send(file);
  });
  const kind = request.getResponseHeader("content-type");
  return readReply(request.status, kind, request.responseText, key);
}

const lost = () => new ApiError("The server cannot be reached.");

// The server compares UTF-8 bytes, and a browser sends each character of a header as one byte.
function keyHeader(key) {
  if (!key) return {};
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

function readReply(status, contentType, text, key) {
  const kind = contentType?.split(";")[0];
  if (status === 204) return null;
  if (status < 300 && kind === "text/plain") return text;
  if (status < 300 && kind === "application/json") return JSON.parse(text);
  if (kind !== "application/problem+json") {
    throw new ApiError(`The server cannot be reached: a proxy answered ${status} in its place.`);
  }
  const { detail, field } = JSON.parse(text);
  const error = new ApiError(detail, status, field);
  if ([401, 403].includes(status) && key === access.get().key) access.set({ key, refusal: error });
  throw error;
}
