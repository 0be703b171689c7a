"""The server's page, in a real browser."""

import shutil

import pytest

from dist_rec import fit, load
from tests.serving import server

MARKUP = "<img src=x onerror=\"document.title='broken'\">"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def page():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--no-proxy-server"])
        yield browser.new_page()
        browser.close()


def results(page, count):
    page.get_by_role("button", name="Recommend").click()
    page.locator(f"tbody tr:nth-child({count}) td:last-child:not(:empty)").wait_for()
    return [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]


def test_a_basket_gets_titles_and_reasons_and_markup_stays_text(page):
    rows = [{"user_id": user, "item_id": item} for user in "uvw" for item in ("tea", MARKUP)]
    items = [{"item_id": "tea", "title": f"Tea {MARKUP}"}, {"item_id": MARKUP, "title": "<b>Pot</b>"}]
    model = fit("ease", rows, items=items, refit=True)
    with server(model.path, "sixteen-letters!") as client:
        page.goto(str(client.base_url))
        page.get_by_label("Token").fill("sixteen-letters!")
        page.get_by_role("button", name="Connect").click()
        page.get_by_label("Basket").fill("tea\n<i>nothing</i>")
        [(rank, name, _, reason)] = results(page, 1)
    assert (rank, name, reason) == ("1", f"<b>Pot</b>\n{MARKUP}", f"because of “Tea {MARKUP}”")
    assert page.get_by_role("status").inner_text() == "The model does not know: <i>nothing</i>"
    assert page.title() == "dist_rec" and not page.locator("img, b, i").count()


def test_a_text_gets_related_articles(page, trained_hybrid):
    with server(trained_hybrid) as client:
        page.goto(str(client.base_url))
        page.get_by_label("or a text").fill("glacier and monsoon rain")
        shown = results(page, 10)
    expected = load(trained_hybrid).related_to_text("glacier and monsoon rain", show="title").to_list()
    assert [name for _, name, _, _ in shown] == [f"{row['title']}\n{row['article_id']}" for row in expected]
