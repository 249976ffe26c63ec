"""Uses the dashboard in Chromium. Its arguments: the URL, the password, and the command that changes a route.

With SCREENSHOTS set to a directory, it leaves pictures there.
"""

import os
import shutil
import subprocess
import sys

from playwright.sync_api import expect, sync_playwright

url, password, *change = sys.argv[1:]
expect.set_options(timeout=30_000)
# The browser is to look no name up, and to go nowhere of its own accord.
FLAGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"]


def log_in(page, user, password):
    page.get_by_label("Name").fill(user)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()


def picture(page, name):
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png", full_page=True)


def background(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
    page = browser.new_page(ignore_https_errors=True, viewport={"width": 1280, "height": 800})
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    log_in(page, "root", "a wrong one")
    expect(page.get_by_role("alert")).to_have_text("the name or the password is wrong")
    expect(page.locator("main")).to_be_empty()

    log_in(page, "root", password)
    for section, text in [
        ("routes", "healthy 127.0.0.1"),
        ("routes", "through n1"),
        ("routes", "down"),
        ("apps", "sleeping"),
        ("apps", "<img src=x>"),
        ("nodes", "leader"),
        ("certificates", "safe.test"),
        ("alerts", "deploy-failed"),
        ("events", "alert.fired"),
    ]:
        expect(page.locator(f"#{section}")).to_contain_text(text)
    expect(page.locator("#traffic polyline")).to_have_count(3)
    expect(page.locator("img")).to_have_count(0)
    subprocess.run(change, check=True, capture_output=True)
    expect(page.locator("#routes")).to_contain_text("live.test")
    picture(page, "light")
    write = """async () => (await fetch("v1/routes?host=live.test", {
        method: "DELETE", headers: { authorization: `Bearer ${sessionStorage.token}` },
    })).status"""
    assert page.evaluate(write) == 403

    light = background(page)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 740})
    assert background(page) != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    picture(page, "phone")

    page.get_by_role("button", name="Log out").click()
    log_in(page, "ana", password)
    expect(page.locator("#routes")).to_contain_text("blog.test")
    expect(page.locator("main")).not_to_contain_text("web.test")
    expect(page.locator("#nodes")).to_have_count(0)
    assert not errors, errors
    assert all(request.startswith(url) for request in requests), requests
