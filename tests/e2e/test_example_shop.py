"""`client/js` against a real server: in the example shop in Chromium, and in Node."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from tests.support import orders
from tests.support.browser import card, chromium, field, press
from tests.support.clients import FaultyProxy
from tests.support.jobs import Home
from tests.support.processes import REPOSITORY, free_port, need, serving, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example-shop")
    home = Home(folder / "home", orders.write(folder))
    home.train(orders.JOB)
    with serving(home, "--workers=2", SHARDREC_ADMIN_KEY="secret") as running:
        yield running


@contextmanager
def example_shop(server):
    port = free_port()
    command = [need("node"), REPOSITORY / "examples/shop/server.mjs", str(port), server.url]
    with subprocess.Popen(command, env=os.environ | {"SHARDREC_ADMIN_KEY": "secret"}) as process:
        try:
            url = f"http://localhost:{port}"
            wait_for(lambda: process.poll() is not None or httpx.get(url, trust_env=False))
            yield url
        finally:
            process.terminate()


def events_of(server, user):
    history = server.http.get(f"/v1/models/shop/users/{user}").json().get("history", [])
    return [(each["type"], each["item"]) for each in history if each["type"] != "impression"]


def test_a_visitor_browses_searches_signs_in_and_buys(server):
    with example_shop(server) as url, chromium() as browser:
        page = browser.new_page()
        faults, credentials = [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda each: credentials.add(each.headers.get("authorization", "")[:11]))
        page.goto(url)
        expect(page.get_by_role("listitem")).to_have_count(8)
        assert len(set(page.get_by_role("listitem").all_inner_texts())) == 8
        visitor = page.evaluate("localStorage['shardrec.visitor']")

        field(page, "Search for").fill("teas")
        press(page, "Search")
        press(card(page, "Results"), "More")
        expect(card(page, "Results").get_by_role("listitem")).to_have_count(8)
        field(page, "Search for").fill("set0 piece1")
        press(page, "Search")
        expect(page.get_by_role("listitem")).to_have_count(1)
        press(page, "tea set0 piece1, 2")
        expect(card(page, "Like it")).to_contain_text("tea set0 piece")

        page.reload()
        field(page, "Customer").fill("account-1")
        press(page, "Sign in")
        expect(page.get_by_role("status")).to_have_text("Signed in as account-1.")
        assert page.evaluate("localStorage['shardrec.visitor']") == visitor
        assert events_of(server, "account-1") == [("click", "22697")]

        press(card(page, "For you"), "tea set0 piece2, 3")
        press(page, "Buy")
        page.goto("about:blank")  # before the queue's timer is due
        wait_for(lambda: events_of(server, "account-1")[-1] == ("purchase", "22698"))

        page.goto(url)
        press(page, "Sign out")
        expect(page.get_by_role("status")).to_have_text("Signed out.")
        following = page.evaluate("localStorage['shardrec.visitor']")
        page.goto("about:blank")
        wait_for(lambda: server.http.get(f"/v1/models/shop/users/{following}").is_success)
        assert following != visitor and events_of(server, following) == []
    assert faults == [] and credentials == {"", "Bearer srt_"}
    assert server.call("GET", "keys") == {"keys": []}

    def credits():
        scenarios = server.call("GET", "models/shop/online")["scenarios"]
        return {
            (each["scenario"], rate["type"]): [
                value["total"] for value in each["versions"][0]["values"]
            ]
            for each in scenarios
            for rate in each["versions"][0]["events"]
        }

    expected = {("search", "click"): [], ("home", "click"): [3], ("home", "purchase"): [3]}
    wait_for(lambda: credits() == expected)


SCRIPT = """
import { Client, ShardrecError } from "%s";
const [url, faulty] = process.argv.slice(1);
const refused = [];
const onError = (error, events) => refused.push([error.field, events.map((each) => each.item)]);
const shop = new Client({ url: faulty, model: "shop", key: "secret", onError });
for (const item of ["22423", " ", "22697"]) shop.track({ user: "from-node", item });
const failures = [];
for (let n = 0; n < 3; n++) await shop.flush().catch((error) => failures.push(error.name));

const direct = new Client({ url, model: "shop", key: "secret" });
await fetch(`${url}/v1/models/shop/scenarios/any`, {
  method: "PUT", body: "{}", headers: { Authorization: "Bearer secret" } });
let tokens = 0;
const token = (visitor) => (tokens++, direct.createToken({ visitor, seconds: 2 }));
const app = new Client({ url, model: "shop", token });
await Promise.all([app.popular({ scenario: "any" }), app.similar("22423", { scenario: "any" })]);
const early = tokens;
await new Promise((resolve) => setTimeout(resolve, 3000));
const error = await app.together(["22423"]).catch((error) => error);
const refusal = [error instanceof ShardrecError, error.status, error.field];

// Two tabs share their storage. One has no token yet when the other signs out.
const stored = new Map();
const storage = { getItem: (name) => stored.get(name), setItem: (...pair) => stored.set(...pair) };
let session = "first-person";
const shared = { url, model: "shop", storage, onError };
shared.token = async (visitor) => {
  if (!session) throw new Error("The shop's server is away.");
  return direct.createToken({ user: session, visitor });
};
const [tab, other] = [new Client(shared), new Client(shared)];
session = null;
tab.track({ item: "22698" });
await tab.flush().catch(() => {});
await other.signOut();
session = "next-person";
await tab.flush();
console.log(JSON.stringify({ failures, refused, early, tokens, refusal }));
"""


def test_in_node_events_are_retried_once_each_and_a_token_is_renewed(server):
    script = SCRIPT % (REPOSITORY / "client/js/index.js").as_uri()
    with FaultyProxy(server.url) as proxy:
        proxy.faults = ["502", None, "lost"]
        command = [need("node"), "--input-type=module", "--eval", script, server.url, proxy.url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "failures": ["ShardrecError", "TypeError"],
        "refused": [["events[1].item", [" "]], [None, ["22698"]]],
        "early": 1,
        "tokens": 2,
        "refusal": [True, 403, "scenario"],
    }
    assert events_of(server, "from-node") == [(None, "22423"), (None, "22697")]
    assert events_of(server, "next-person") == []


def test_the_example_shop_fits_the_client_s_types(tmp_path):
    shutil.copy(REPOSITORY / "client/js/index.d.ts", tmp_path)
    shop = (REPOSITORY / "examples/shop/shop.js").read_text().replace("/shardrec.js", "./index")
    (tmp_path / "shop.js").write_text(f'{shop}\nshop.recommend({{ k: "ten" }});')
    options = ["--noEmit", "--allowJs", "--checkJs", "--target", "es2022", "--module", "es2022"]
    done = subprocess.run(
        [need("tsc"), *options, "shop.js"], cwd=tmp_path, capture_output=True, text=True
    )
    (error,) = done.stdout.splitlines()
    assert error.endswith("Type 'string' is not assignable to type 'number'.")
