"""Serve the application from a thread, and drive Chromium with an audio file as its microphone."""

import os
import shutil
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PHONE_VIEWPORT = {"width": 320, "height": 568}
DESKTOP_VIEWPORT = {"width": 1000, "height": 800}
# Returns the elements that extend past their card or the window, and the controls whose label does not fit.
FIND_OVERFLOW_SCRIPT = """() => [...document.body.querySelectorAll("*")].filter((element) => {
  const box = element.getBoundingClientRect();
  const limits = (element.parentElement.closest(".card, dialog") ?? document.body).getBoundingClientRect();
  const isClipped = element.matches("nav a, button") && element.scrollWidth > element.clientWidth;
  return box.width > 0 && (box.left < limits.left || box.right > limits.right || isClipped);
}).map((element) => element.outerHTML.slice(0, 80))"""


@contextmanager
def serve_app(app):
    """Yield the base URL of `app` on the loopback interface."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="websockets-sansio"))
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        thread = threading.Thread(target=server.run, args=([server_socket],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server_socket.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def launch_chromium(microphone_path):
    """Chromium reads the WAV file `microphone_path` each time that a page opens the microphone."""
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone_path}%noloop",
    ]
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def check_layout(page, screenshot_name):
    """Assert that the page fits a small phone. Save screenshots if VOXKIN_SCREENSHOTS is a directory."""
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []
    screenshot_directory = os.environ.get("VOXKIN_SCREENSHOTS")
    if screenshot_directory:
        page.screenshot(path=Path(screenshot_directory, f"{screenshot_name}.png"), full_page=True)
        page.set_viewport_size(DESKTOP_VIEWPORT)
        page.screenshot(path=Path(screenshot_directory, f"{screenshot_name}-wide.png"))
        page.set_viewport_size(PHONE_VIEWPORT)
