"""What a reader does on the page, and where things are."""

import csv


def refresh(page):
    """As when the reader comes back to the tab, which saves waiting for the next poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def headline(page):
    return page.locator("#headline h2")


def tab(page, name):
    page.locator("#views").get_by_role("link", name=name).click()
    return page.locator("#view")


def search(page, text):
    page.get_by_role("searchbox", name="Search").fill(text)
    page.keyboard.press("Enter")
    return page.locator("#view")


def verdicts(page):
    return page.locator("#view .verdict h2")


def card(page, title):
    return page.get_by_role("region", name=title)


def downloaded(page, box):
    """The rows of the CSV file that the button in `box` gives."""
    with page.expect_download() as waiting:
        box.get_by_role("button", name="Download CSV").click()
    return list(csv.DictReader(waiting.value.path().read_text().splitlines()))
