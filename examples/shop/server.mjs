// The shop's own server. It serves the page, knows who has signed in, and hands out tokens.
//
//   SHARDREC_ADMIN_KEY=... node examples/shop/server.mjs [PORT] [SHARDREC_URL] [MODEL]
//
// The model's items need the fields `title`, `price` and `stock`.

import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";

import { Client } from "../../client/js/index.js";

const [port = "3000", url = "http://127.0.0.1:8000", model = "shop"] = process.argv.slice(2);
const origin = `http://localhost:${port}`;

// A real shop does this once, and its server never has the admin key.
async function admin(method, path, body) {
  const headers = { Authorization: `Bearer ${process.env.SHARDREC_ADMIN_KEY}` };
  const reply = await fetch(`${url}/v1/${path}`, { method, headers, body: JSON.stringify(body) });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.status === 204 ? undefined : reply.json();
}
const shown = { k: 4, fields: ["title", "price"], filter: { column: "stock", at_least: 1 } };
const verbs = {
  home: "recommend",
  trending: "popular",
  alike: "similar",
  basket: "together",
  search: "search",
};
for (const [name, verb] of Object.entries(verbs)) {
  await admin("PUT", `models/${model}/scenarios/${name}`, { verb, ...shown });
}
const { id, key } = await admin("POST", "keys", {
  name: "example shop",
  scopes: ["lists", "events"],
  models: [model],
  fields: shown.fields,
  origins: [origin],
});
for (const signal of ["SIGINT", "SIGTERM"]) {
  process.once(signal, () => admin("DELETE", `keys/${id}`).finally(() => process.exit()));
}

const shardrec = new Client({ url, model, key });
const sessions = new Map();
const files = {
  "/": ["index.html", "text/html"],
  "/shop.js": ["shop.js", "text/javascript"],
  "/shardrec.js": ["../../client/js/index.js", "text/javascript"],
};

async function answer(request, response) {
  if (request.url === "/settings") return JSON.stringify({ url, model });
  if (request.url === "/token") {
    // The user comes from the shop's session, and never from what the page claims.
    const user = sessions.get(request.headers.cookie?.match(/session=([\w-]+)/)?.[1]);
    return shardrec.createToken({ user, visitor: await text(request) });
  }
  if (request.url === "/session") {
    const session = crypto.randomUUID();
    sessions.set(session, (await text(request)) || undefined); // a real shop checks a password
    response.setHeader("Set-Cookie", `session=${session}; HttpOnly; SameSite=Strict`);
    return "";
  }
  const [file, type] = files[request.url] ?? files["/"];
  response.setHeader("Content-Type", type);
  return readFile(new URL(file, import.meta.url));
}

createServer((request, response) =>
  answer(request, response).then(
    (body) => response.end(body),
    (error) => response.writeHead(502).end(error.message),
  ),
).listen(port, "localhost", () => console.log(`The shop is at ${origin}`));
