"""Headless Chromium, which can reach only this machine."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import find_program

_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    program = find_program("chromium")
    with (
        sync_playwright() as tools,
        tools.chromium.launch(executable_path=program, args=_FLAGS) as it,
    ):
        yield it


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def saved(page):
    """The result's file."""
    with page.expect_download() as saving:
        page.get_by_text("Save picture").click()
    return saving.value.path().read_bytes()
