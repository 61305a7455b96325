import contextlib
import stat

import pytest
from tokenizers import Tokenizer, models

import kvoffload as kv
from kvoffload.keys import tenant_digest
from tests.cli.browser import Browser
from tests.cli.support import HOSTILE, hit
from tests.tiers.kit import chain, namespace, open_store, save

pytestmark = pytest.mark.slow
BOXES = """[...document.querySelectorAll("#icicle button")].map((box) => (
    {...box.getBoundingClientRect().toJSON(), text: box.textContent, colour: box.style.background}))"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with contextlib.closing(Browser(tmp_path_factory.mktemp("profile"))) as opened:
        yield opened


@pytest.fixture
def view(browser, cli, tmp_path):
    page = tmp_path / "report.html"

    def view(*flags):
        cli("report", "--output", page, *flags)
        browser.open(page)
        return boxes(browser)

    yield view
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert browser.seen("Runtime.exceptionThrown", "Log.entryAdded") == []
    assert [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")] == [page.as_uri()]


def boxes(browser):
    return {box["text"]: box for box in browser.evaluate(BOXES)}


def bars(browser, name):
    return dict(
        browser.evaluate(f"[...{name}.rows].map((row) => [row.cells[0].textContent, row.cells[2].textContent])")
    )


def test_the_icicle_shows_space_and_heat_and_zooms(store, browser, view):
    for each in (chain((1, 10), (2, 20)), chain((1, 10), (3, 40)), chain((4, 5), cache_salt="acme")):
        save(store, each)
    hit(store, chain((1, 10), (2, 20)), times=3)
    drawn = view()
    trunk, hot, cold = (drawn[f"{tokens} tokens"] for tokens in (40, 80, 160))
    assert trunk["width"] / drawn["All namespaces"]["width"] == pytest.approx(70 / 75, abs=0.02)
    assert cold["width"] / hot["width"] == pytest.approx(2, abs=0.05)
    assert hot["top"] == cold["top"] == trunk["bottom"] and trunk["left"] <= cold["left"] < hot["left"] < trunk["right"]
    assert trunk["colour"] == hot["colour"] == "rgb(178, 34, 44)" and cold["colour"] == "rgb(203, 216, 234)"
    assert bars(browser, "tenants") == {tenant_digest("acme")[:12]: "44.0 KiB", "no salt": "568.0 KiB"}
    assert (bars(browser, "reuse")["2 to 9 times"], bars(browser, "reuse")["never"]) == ("244.0 KiB", "368.0 KiB")
    assert bars(browser, "ages")["older"] == "0 B" and list(bars(browser, "namespaces").values()) == ["612.0 KiB"]

    browser.click(hot["left"] + 5, hot["top"] + 5)
    assert list(boxes(browser)) == ["80 tokens"] and "3 hits" in browser.evaluate("detail.textContent")
    browser.evaluate("out.click()")
    assert list(boxes(browser)) == ["40 tokens", "160 tokens", "80 tokens"]


def test_names_and_prompts_stay_text(path, browser, view, tmp_path):
    Tokenizer(models.WordLevel({"?": 0, "<!--<script>": 1}, "?")).save(str(tmp_path / "tokenizer.json"))
    with open_store(path, keep_tokens=True) as store:
        save(store, chain((1, 1), ns=namespace(model=HOSTILE), lora=kv.Lora(HOSTILE, "aa")))
        store.counters.add(f"miss.{HOSTILE}")
    assert not any("<!--" in text for text in view())
    _, model, prefix = view("--tokenizer", tmp_path)
    assert model.startswith(HOSTILE) and prefix == f"{HOSTILE}, {' '.join(['<!--<script>'] * 4)}"
    assert list(bars(browser, "adapters")) == [HOSTILE] and list(bars(browser, "misses")) == [f"miss.{HOSTILE}"]
    assert browser.evaluate("[document.title, document.images.length, document.scripts.length]") == [
        "kvoffload report",
        0,
        2,
    ]


def test_prefixes_beyond_the_limit_are_drawn_as_one(store, view, monkeypatch):
    monkeypatch.setattr("kvoffload.inspection.report.MOST_BOXES", 2)
    for token, blocks in enumerate((1, 2, 9, 3)):
        save(store, chain((token, blocks)))
    drawn = view()
    assert drawn["36 tokens"]["right"] == pytest.approx(drawn["3 smaller prefixes"]["left"], abs=1)
    assert drawn["3 smaller prefixes"]["right"] == pytest.approx(drawn["All namespaces"]["right"], abs=1)


def test_narrow_prefixes_open_on_a_click(store, browser, view):
    for token, blocks in enumerate((1200, 1, 1)):
        save(store, chain((token, blocks)))
    assert "4 tokens" not in view()
    browser.evaluate("""document.querySelector("[aria-label^='2 smaller']").click()""")
    drawn = boxes(browser)
    assert drawn["4 tokens"]["width"] == pytest.approx(drawn["The largest 2 of 2 smaller prefixes"]["width"] / 2, abs=1)


def test_an_empty_store(store, browser, view):
    assert view() == {} and "no blocks" in browser.evaluate("detail.textContent")
