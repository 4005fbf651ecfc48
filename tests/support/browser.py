"""Chromium, and the steps that the dashboard's tests share."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import need

KEY = "clé ключ 🔑"
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    path = need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        expect.set_options(timeout=90_000)
        yield browser
        browser.close()


@contextmanager
def watched_page(browser, url, **options):
    """It must throw nothing, break no rule of its policy, and ask nothing of another host."""
    page = browser.new_page(base_url=url, viewport={"width": 1280, "height": 720}, **options)
    page.set_default_timeout(90_000)
    faults = []

    def note_request(request):
        if not request.url.startswith((url, "data:")):
            faults.append(request.url)

    def note_message(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    page.on("request", note_request)
    page.on("console", note_message)
    page.on("pageerror", lambda error: faults.append(error))
    yield page
    page.close()
    assert not faults


def sign_in(page, key=KEY):
    page.get_by_label("Admin key").fill(key)
    press(page, "Sign in")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).first.click()


def confirm(page, question, button):
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(question)
    press(dialog, button)
    expect(dialog).to_have_count(0)


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def field(page, label):
    return page.get_by_label(label, exact=True)


def expect_error_at(page, label, text):
    control = field(page, label)
    expect(control).to_have_attribute("aria-invalid", "true")
    message = page.locator(".field", has=control).get_by_role("alert")
    expect(message).to_contain_text(text)
    expect(message).to_be_in_viewport()


def pick(page, label, typed):
    """Enter comes before the matches do, as it does for a quick typist."""
    box = page.get_by_role("combobox", name=label)
    box.fill(typed)
    box.press("Enter")


def wait_for_poll(page):
    page.wait_for_event("requestfinished", lambda request: "model-summaries" in request.url)
