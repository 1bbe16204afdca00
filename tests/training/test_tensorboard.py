"""TensorBoard in a real browser: make test ARGS='-m browser'. It leaves screenshots in pytest's temporary folder."""

import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from breaks import finish, start
from markets import train_predictor
from parallel import reversed_numbers, train_translator, write_aligned
from playwright.sync_api import expect, sync_playwright
from texts import train_text, write

pytestmark = pytest.mark.browser

MARKUP = "<b>a</b> **b** [c](d)"
expect.set_options(timeout=60_000)


@pytest.fixture
def _no_pictures():
    """These runs keep theirs."""


@contextmanager
def board(folder):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    line = [sys.executable, "-m", "tensorboard.main", f"--logdir={folder}", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            assert any("CTRL+C" in said for said in server.stderr)
            time.sleep(3)  # it reads the runs after it starts to serve
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
            page.goto(f"http://127.0.0.1:{port}")
            yield page
        finally:
            server.terminate()


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def photograph(page, name):
    page.wait_for_timeout(2000)  # charts fade in
    page.screenshot(path=f"{name}.png")


def test_a_run_of_each_model_shows_its_curves_pictures_and_text(trained, candle_file):
    shutil.copytree(trained.path / "tensorboard", "runs/kline_tokenizer/tensorboard")
    train_predictor(candle_file, "runs/kline_predictor", f"tokenizer={trained}")
    for name in ("transformer_lm", "transformer_mlm", "mor_lm"):
        train_text(name, write("marked.txt", [f"{MARKUP} {number}" for number in range(300)]), f"runs/{name}")
    pairs = [(f"{source} {MARKUP}", target) for source, target in reversed_numbers(300)]
    train_translator(write_aligned("corpus", pairs), "runs/seq2seq")

    with board("runs") as page:
        open_tab(page, re.compile(r"^\s*scalars", re.IGNORECASE))
        groups = page.locator("tf-scalar-dashboard .category-name")
        expect(groups.filter(visible=True)).to_have_text(["optim", "test", "throughput", "train", "val"])

        open_tab(page, "Custom Scalars")
        expect(page.locator("tf-custom-scalar-multi-line-chart-card")).to_have_count(2)
        photograph(page, "curves")

        open_tab(page, "Images")
        pictures = page.locator("tf-image-loader img")
        expect(pictures).to_have_count(len([*trained.path.glob("pictures/*"), *Path("runs").glob("*/pictures/*")]))
        photograph(page, "pictures")

        open_tab(page, "Text")
        texts = page.locator("tf-markdown-view")
        expect(texts.filter(has_text=MARKUP).first).to_be_visible()
        expect(texts.locator("b, strong, a")).to_have_count(0)
        photograph(page, "text")


def test_hparams_ranks_a_sweeps_jobs(candle_file):
    finish(start(candle_file, "sweep", "-m", "optim.lr=1e-5,3e-2,3e-3"))
    with board("sweep") as page:
        open_tab(page, "HParams")
        page.locator("paper-dropdown-menu[label='Sort by']").click()
        page.locator("paper-item", has_text="best/mse").filter(visible=True).click()
        page.locator("paper-dropdown-menu[label='Direction']").click()
        page.locator("paper-item", has_text="Ascending").click()
        rates = page.locator("tf-hparams-table-view").get_by_text(re.compile(r"^\s*optim\.lr=")).filter(visible=True)
        folders = [Path(folder).name for folder in pd.read_csv("sweep/sweep.csv")["folder"]]
        photograph(page, "hparams")
        expect(rates).to_contain_text(folders)
