// The whole front end. It calls shardrec directly, with a token from the shop's own server.

import { Client } from "/shardrec.js";

const { url, model } = await (await fetch("/settings")).json();
const shop = new Client({
  url,
  model,
  token: async (visitor) => (await fetch("/token", { method: "POST", body: visitor })).text(),
});
const main = document.querySelector("main");
const say = (text) => (document.querySelector("[role=status]").textContent = text);
const typed = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id)).value;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** `more` gets the next page of the same list, given its cursor. */
function shelf(title, list, more) {
  const tiles = element("ul");
  const next = element("button", {}, "More");
  const add = (page) => {
    const from = tiles.children.length;
    shop.shown(page, { from });
    for (const item of page.items) {
      const onclick = () => (shop.clicked(page, item.id, { from }), showProduct(item));
      const label = `${item.fields.title}, ${item.fields.price}`;
      tiles.append(element("li", {}, element("button", { onclick }, label)));
    }
    next.hidden = !(more && page.next);
    next.onclick = async () => add(await more(page.next));
  };
  add(list);
  return element("section", { ariaLabel: title }, element("h2", {}, title), tiles, next);
}

async function showHome() {
  const [yours, trending] = await shop.page([{ scenario: "home" }, { scenario: "trending" }]);
  main.replaceChildren(shelf("For you", yours), shelf("Trending", trending));
}

async function showProduct({ id, fields }) {
  const [alike, withIt] = await shop.page([
    { scenario: "alike", item: id },
    { scenario: "basket", items: [id] },
  ]);
  const onclick = () => {
    shop.track({ type: "purchase", item: id, value: Number(fields.price) });
    say(`Bought ${fields.title}.`);
  };
  main.replaceChildren(
    element("h1", {}, fields.title),
    element("button", { onclick }, "Buy"),
    shelf("Like it", alike),
    shelf("Goes with it", withIt),
  );
}

document.getElementById("search").onsubmit = async (event) => {
  event.preventDefault();
  const query = typed("query");
  const search = (cursor) => shop.search(query, { scenario: "search", cursor });
  main.replaceChildren(shelf("Results", await search(), search));
};

document.getElementById("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  const user = typed("user");
  await fetch("/session", { method: "POST", body: user });
  await shop.signIn(user);
  await showHome();
  say(`Signed in as ${user}.`);
};

document.getElementById("sign-out").onclick = async () => {
  await shop.signOut();
  await fetch("/session", { method: "POST", body: "" });
  await showHome();
  say("Signed out.");
};

await showHome();
