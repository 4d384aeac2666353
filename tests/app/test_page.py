"""The page, in headless Chromium."""

import json
import os
import shutil
import subprocess
from urllib.parse import quote

import pytest

from app.sample_data import write_sample
from tests.support.http import Server
from tests.support.records import example, flip_bit, write_ids, write_records

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

QUIET = "background-networking", "component-update", "sync", "quic"
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1<\\script>'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        arguments = ["--no-first-run", *(f"--disable-{name}" for name in QUIET)]
        yield driver.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    yield page
    page.context.close()
    assert not faults


def visit(page, server, **place):
    page.goto(f"{server.url}/#{quote(json.dumps(place))}")


def cells(page, feature):
    row = page.locator("#schema tr", has=page.get_by_role("rowheader", name=feature, exact=True))
    row.wait_for()
    return row.locator("td").all_inner_texts()


def run_snippets(page, capsys):
    """What the Python lines print, and the first message that the curl line gets."""
    exec(page.text_content("#python"), {})
    env = os.environ | {"no_proxy": "*"}
    answer = subprocess.check_output(["sh", "-c", page.text_content("#curl")], env=env)
    return capsys.readouterr().out, json.loads(answer.splitlines()[0])


def test_browsing_to_a_dataset_shows_its_schema_and_thumbnails(page, server, folder):
    write_sample(folder)
    write_records(folder / "train-more-00000-of-00004.tfrecord", [example(stranger=[1])])
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(server.url)
    page.get_by_role("link", name=folder.name).click()
    page.get_by_role("link", name="4 shards").click()
    assert cells(page, "tokens")[:4] == ["int64", "ragged", "1\u20137", "100%"]
    expect(page.locator(".facts")).to_contain_text("2,000 records")
    expect(page.locator("#schema tr", has_text="label").locator(".bars i")).to_have_count(3)
    thumbnail = page.locator(".record .thumbnail img").first
    expect(thumbnail).to_have_js_property("naturalWidth", 32)
    thumbnail.click()
    expect(page.locator("#zoom")).to_contain_text("image/png, 32 \u00d7 32")
    assert all(url.startswith((server.url, "data:")) for url in asked)


def test_markup_in_records_and_names_stays_text(page, server, folder):
    write_records(folder / MARKUP / MARKUP, [example({MARKUP: [MARKUP.encode()]})])
    (folder / MARKUP / f"{MARKUP}.txt").write_text("not records")
    visit(page, server, folder=folder.name)
    page.locator(".row.folder").click()
    expect(page.locator(".crumbs")).to_contain_text(MARKUP)
    page.locator(".row.file").nth(1).click()
    for place in ("h1", "#schema th.name", ".record h3", ".record dt", ".record dd"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert page.locator("main img, aside img, body script").count() == 0
    page.locator(".row.file").last.click()
    expect(page.get_by_role("alert")).to_contain_text("<img src=x")
    assert page.evaluate("window.ran") is None
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_large_integers_are_exact(page, server, folder):
    features = {"id": [2**53 + 1, 2**53], "low": [-(2**63)], "__proto__": [3], "constructor": [4]}
    write_records(folder / "data", [example(features), example(low=[-(2**63)])])
    visit(page, server, pattern=folder.name)
    assert cells(page, "id")[4] == f"{2**53} to {2**53 + 1}"
    assert [cells(page, name)[4] for name in list(features)[1:]] == [str(-(2**63)), "3", "4"]
    expect(page.locator(".record").first).to_contain_text(f"{2**53 + 1}, {2**53}")


def test_copied_lines_run_whatever_the_names(page, server, folder, capsys):
    name = 'it\'s "a", $HOME `b` [0]*\\ é😀\n\u202e'
    stem = name + os.fsdecode(b"\xff")
    for shard in range(2):
        mixed = [[1], [0.5]][shard]
        write_records(folder / f"{stem}-0000{shard}-of-00002", [example({name: [7], "z": mixed})])
    visit(page, server, folder=folder.name)  # a folder's only dataset opens by itself
    printed, batch = run_snippets(page, capsys)
    assert printed == "[7 7]\n"
    assert {key: value["values"] for key, value in batch["features"].items()} == {name: [7, 7]}
    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("button", name="Copy curl").click()
    assert page.evaluate("navigator.clipboard.readText()") == page.text_content("#curl")


def test_paging_reaches_the_end_or_the_damage(page, server, folder):
    write_ids(folder, [7, 3])
    visit(page, server, pattern=folder.name)
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".record h3")).to_contain_text([f"#{n}" for n in range(5, 10)])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    flip_bit(folder / "part-00001", 14)
    page.get_by_label("First record").fill("6")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("checksum is wrong")
    expect(page.locator(".record")).to_have_count(1)


def test_other_messages_show_as_bytes(page, server, folder, capsys):
    write_records(folder / "data", [b"\xff\x01\x02"])
    page.goto(server.url)
    page.get_by_label("File pattern").fill(f"{folder.name}/d*")
    page.keyboard.press("Enter")
    expect(page.locator("#schema")).to_contain_text("not Examples")
    expect(page.locator(".record dd")).to_have_text("ff 01 02 3 B")
    assert list(run_snippets(page, capsys)[1]["features"]) == ["records"]


def test_an_open_stream_shows_its_bottleneck(page, server, folder):
    write_ids(folder, [100])
    page.goto(server.url)
    shown = page.locator(".stream", has_text=folder.name)
    with server.socket() as socket:
        socket.send(json.dumps({"file_pattern": folder.name, "window": 1}))
        expect(shown).to_contain_text("0 records/s · bottleneck: client")
    expect(shown).to_have_count(0)


def test_it_asks_for_the_token(page, tmp_path, capsys, monkeypatch):
    write_ids(tmp_path, [1])
    with Server(tmp_path, env={"RECORDFEED_TOKEN": "open-sesame"}) as server:
        page.goto(server.url)
        for token, note in (("wrong", "RECORDFEED_TOKEN"), ("open-sesame ", "refused")):
            expect(page.locator("#login[open]")).to_contain_text(note)
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
        assert cells(page, "id")[0] == "int64"
        assert "sesame" not in page.content() + page.url
        monkeypatch.setenv("RECORDFEED_TOKEN", "open-sesame")
        printed, batch = run_snippets(page, capsys)
        assert (printed, batch["type"]) == ("[0]\n", "batch")
