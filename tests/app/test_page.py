"""The page, in headless Chromium."""

import io
import json
import lzma
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from recordfeed_server.sample_data import write_sample
from tests.pipeline.catalog.test_partial_tfds import write_dataset
from tests.support.http import Server
from tests.support.pictures import saved
from tests.support.records import example, flip_bit, frame, write_ids, write_records

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

QUIET = "background-networking", "component-update", "sync", "quic"
TFDS = Path(__file__).parents[1] / "fixtures" / "tfds"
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


@pytest.fixture(scope="module")
def shapes(server):
    """A pattern for the demo's data."""
    (server.root / "page-shapes").mkdir()
    write_sample(server.root / "page-shapes")
    return "page-shapes"


def visit(page, server, **place):
    page.goto(f"{server.url}/#{quote(json.dumps(place))}")


def cells(page, feature):
    row = page.locator("#schema tr", has=page.get_by_role("rowheader", name=feature, exact=True))
    row.wait_for()
    return row.locator("td").all_inner_texts()


def hurry(page):
    """Makes the page's timers fifty times as fast."""
    page.add_init_script("const wait = setTimeout; setTimeout = (act, ms) => wait(act, ms / 50)")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def expect_records(page, numbers):
    expect(page.locator(".record h3")).to_have_text([re.compile(rf"#{n}(\D|$)") for n in numbers])


def output(page, name, shape):
    shown = page.locator(".output", has=page.get_by_text(name, exact=True))
    expect(shown.locator(".shape")).to_have_text(shape)
    return shown


def values_in(batch, name):
    tensor = batch["features"][name]
    return np.reshape(tensor["values"], tensor["tensor_shape"])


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
    for place in ("h1", "#schema th.name", ".record h3", ".record dt", ".record dd", ".output"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert page.locator("main img, aside img, body script").count() == 0
    page.get_by_text("1 other file").click()
    page.locator(".side a").click()
    expect(page.get_by_role("alert").first).to_contain_text("<img src=x")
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


def test_paging_stays_within_the_records_and_in_the_address(page, server, folder):
    write_ids(folder, [7, 6])
    visit(page, server, pattern=folder.name)
    expect(page.locator("#records .controls")).to_contain_text("of 13")
    page.route("**/v1/records", lambda route: route.abort(), times=1)
    button(page, "Next").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    button(page, "Next").click()
    expect_records(page, range(5, 10))
    page.reload()
    expect_records(page, range(5, 10))
    button(page, "Next").dblclick()
    expect_records(page, range(10, 13))
    expect(button(page, "Next")).to_be_disabled()
    page.go_back()
    expect_records(page, range(5, 10))
    enter(page, "First record", "900")
    expect(page.locator("#records")).to_contain_text("past the last record")
    button(page, "Previous").click()
    expect_records(page, range(8, 13))


@pytest.mark.parametrize(
    ("harm", "message", "lost"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 50), "truncated", {4, 5}),
        (lambda path: flip_bit(path, 14), "checksum is wrong", {3}),
    ],
)
def test_damage_shows_on_opening_and_is_passed(page, server, folder, capsys, harm, message, lost):
    write_ids(folder, [3, 3, 3])
    harm(folder / "part-00001")
    visit(page, server, pattern=folder.name)
    expect(page.locator(".cards > .problem")).to_contain_text(message)
    expect(page.locator(".record .problem")).to_contain_text(message)
    button(page, "Next").click()
    expect(page.locator(".record").last).to_contain_text("part-00002")
    printed, batch = run_snippets(page, capsys)
    assert set(map(int, re.findall(r"\d+", printed))) == set(range(9)) - lost
    assert batch["skipped"] == 1


def test_a_file_that_is_cut_in_its_first_record_shows_as_damaged(page, server, folder):
    os.truncate(write_records(folder / "data", [example(id=[1])]), 20)
    visit(page, server, pattern=folder.name)
    expect(page.locator(".cards > .problem")).to_contain_text("truncated")


def test_warnings_and_strangers_show_on_opening(page, server, folder, capsys):
    records = [example(id=[n]) for n in range(200)] + [b"\xff\x01"] * 150
    write_records(folder / "a-00000-of-00002", records)
    visit(page, server, pattern=folder.name)
    notices = page.locator(".cards > .notice")
    expect(notices).to_contain_text(["150 records of another type", "missing_shards"])
    assert 'allow=["missing_shards"]' in page.text_content("#python")
    printed, _ = run_snippets(page, capsys)
    assert sorted(map(int, re.findall(r"\d+", printed))) == list(range(200))


def test_summaries_hide_nothing(page, server, folder):
    records = [
        example(
            rare=[np.nan if n else 1.0],
            close=[1000.01 + 0.01 * (n % 4)],
            blob=[bytes(range(128, 256))],
        )
        for n in range(30)
    ]
    write_records(folder / "data", records)
    visit(page, server, pattern=folder.name)
    assert cells(page, "rare")[4] == "1 · 29 NaN or infinite"
    assert cells(page, "close")[4] == "1000.01 to 1000.04 · mean 1000.024"
    record = page.locator(".record").nth(1)
    expect(record.locator("dd").last).to_have_text("NaN")
    record.get_by_role("button", name="all 128 B").click()
    expect(record).to_contain_text(bytes(range(128, 256)).hex(" "))


def test_the_keyboard_reaches_a_dataset_among_many_files(page, server, folder):
    for n in range(600):
        write_records(folder / f"file{n:03}", [example(id=[n])])
    visit(page, server, folder=folder.name)
    page.locator(".row").first.focus()
    for key in "End", "ArrowUp", "Enter":
        page.keyboard.press(key)
    assert cells(page, "id")[4] == "598"
    expect(page.locator(".row[aria-current]")).to_be_focused()
    for _ in range(2):  # the list of streams is a stop too, if it scrolls
        page.keyboard.press("Tab")
    expect(page.locator("main :focus")).to_have_count(1)


def test_a_phone_shows_whole_names_and_histograms(page, server, folder):
    names = [f"{'steps/observation/' * 5}{ending}" for ending in "ab"]
    write_records(folder / "data", [example(dict.fromkeys(names, np.arange(50) / 7))])
    visit(page, server, pattern=folder.name)
    expect(page.locator(".record .bars")).to_have_count(2)
    expect(page.locator(".output")).to_have_count(2)
    is_cut = """(each) => each.scrollWidth > each.clientWidth + 1 && each.clientWidth > 0
        || each.getBoundingClientRect().right > innerWidth"""
    for width in 1280, 1210, 1024, 768, 380:
        page.set_viewport_size({"width": width, "height": 800})
        shown = page.locator("html, main, main :is(.name, .histogram, .scroll, .controls, label)")
        assert shown.evaluate_all(f"(all) => all.filter({is_cut}).map((e) => e.className)") == []


def test_the_list_has_only_datasets_and_outlasts_a_network_cut(page, server, folder):
    write_ids(folder, [1])
    (folder / "README.md").write_text("About these records")
    (folder / "empty").mkdir()
    hurry(page)
    page.route("**/v1/folder", lambda route: route.abort())
    visit(page, server, folder=folder.name, pattern=folder.name)
    expect(page.locator("#folder")).to_contain_text("does not answer")
    page.unroute("**/v1/folder")
    expect(page.locator(".row .name")).to_have_text(["Everything here", "empty", "part-00000"])
    expect(page.locator("#schema")).to_be_visible()
    page.get_by_role("link", name="empty").click()
    expect(page.locator("#folder")).to_contain_text("no record files")
    expect(page.locator("#schema")).to_have_count(0)


def test_a_tfds_folder_shows_its_splits_and_class_names(page, server, folder, capsys):
    shutil.copytree(TFDS, folder, dirs_exist_ok=True)
    visit(page, server, folder=folder.name)
    page.get_by_role("link", name="pictures TFDS").click()
    expect(page.locator(".splits button")).to_have_text(["train 35", "test 8"])
    expect(page.locator(".classes .item")).to_have_text(['"cat"', '"dog"', '"fox"'])
    button(page, "test 8").click()
    expect(page.locator(".facts")).to_contain_text("8 records chosen")
    expect(page.locator(".record").first).to_contain_text(re.compile(r"0 \(cat|1 \(dog|2 \(fox"))
    captions = output(page, "image", "uint8 [8, 6, 7, 3]").locator("figcaption")
    _, batch = run_snippets(page, capsys)
    labels = values_in(batch, "label")
    assert captions.all_inner_texts() == [["cat", "dog", "fox"][n] for n in labels]

    visit(page, server, tfds=f"{folder.name}/episodes", crop="center", side=4, batch=2)
    output(page, "steps/observation/range", "float32 [2, ragged, 4, 4, 1]")

    visit(page, server, tfds=f"{folder.name}/tensors", batch=2)
    half, big = output(page, "half", "float16 [2, 4]"), output(page, "big", "uint64 [2]")
    _, batch = run_snippets(page, capsys)
    shown = np.float16([row.split(", ") for row in half.locator(".item").all_inner_texts()])
    assert (shown == np.float16(values_in(batch, "half"))).all()
    expect(big.locator(".item")).to_have_text(
        ", ".join(map(str, batch["features"]["big"]["values"]))
    )


def test_where_chooses_the_count_the_records_and_the_lines(page, server, folder, capsys):
    write_ids(folder, [10, 10])
    visit(page, server, pattern=folder.name, at=10)
    enter(page, "where", "di > 3")
    expect(page.get_by_role("alert")).to_contain_text("'id'")
    page.get_by_label("split").fill("[5:]")
    enter(page, "where", 'id % 4 == 0 and pad != "it\'s"')
    expect(page.locator(".facts")).to_contain_text("3 records chosen")
    expect(page.locator(".record dd:first-of-type .item:not(.text)")).to_have_text(
        ["8", "12", "16"]
    )
    expect(page.get_by_role("alert")).to_have_count(0)
    printed, batch = run_snippets(page, capsys)
    ids = values_in(batch, "id")
    assert sorted(ids) == [8, 12, 16] and printed == f"{ids}\n"
    expect(output(page, "id", "int64 [3]")).to_contain_text(", ".join(map(str, ids)))


def test_the_pictures_are_the_pixels_that_the_lines_get(page, server, shapes, capsys):
    visit(page, server, pattern=shapes, where="radius > 12.9")
    page.get_by_label("Images").select_option("random")
    page.get_by_label("Shuffle").select_option("global")
    for label, text in ("Batch size", "3"), ("Seed", "7"), ("Image size", "20"):
        enter(page, label, text)
    canvases = output(page, "image", "uint8 [3, 20, 20, 3]").locator("canvas")
    read = "(all) => all.map((each) => [...each.getContext('2d').getImageData(0, 0, 20, 20).data])"
    shown = np.reshape(canvases.evaluate_all(read), (3, 20, 20, 4))[..., :3]
    printed, batch = run_snippets(page, capsys)
    assert (shown == values_in(batch, "image")).all()
    assert printed.startswith(str(values_in(batch, "image")))
    for option in '"flip": True', 'shuffle="global"', "file_random_seed=7":
        assert option in page.text_content("#python")


def test_packed_rows_are_coloured_by_segment(page, server, folder, capsys):
    write_records(folder / "data", [example(tokens=[n] * n) for n in (5, 4, 2, 3)])
    visit(page, server, pattern=folder.name, order="stored")
    page.get_by_label("Pack", exact=True).select_option("tokens")
    enter(page, "eos", "9")
    enter(page, "Row length", "10")
    segments = output(page, "tokens", "int64 [2, 10]").locator(".segment")
    expect(segments).to_have_text(["5 5 5 5 5 9", "4 4 4 4", "9", "2 2 9", "3 3 3 9", ""])
    colours = segments.evaluate_all("(all) => all.map((e) => getComputedStyle(e).backgroundColor)")
    assert len(set(colours[2:])) == 4 and colours[:2] == colours[2:4]
    expect(page.locator("#batch")).to_contain_text("Padding: 10.0%")
    printed, batch = run_snippets(page, capsys)
    assert values_in(batch, "segment_ids")[1].tolist() == [1, 2, 2, 2, 3, 3, 3, 3, 0, 0]
    assert printed == f"{values_in(batch, 'tokens')}\n"


def test_clips_show_each_of_their_frames(page, server, folder, capsys):
    frames = [saved(Image.new("RGB", (4, 4), (red, 0, 0))) for red in (10, 20, 30)]
    steps = [{"camera": [[each] for each in frames[:n]], "move": [[1, 2]] * n} for n in (3, 2)]
    write_records(folder / "data", [example({"id": [7]}, own) for own in steps])
    visit(page, server, pattern=folder.name, order="stored", crop="center", side=4)
    page.get_by_label("Clips of").select_option("camera")
    enter(page, "Frames after", "1")
    shown = output(page, "camera", "uint8 [5, 3, 4, 4, 3]").locator("canvas")
    reds = "(all) => all.map((e) => e.getContext('2d').getImageData(0, 0, 1, 1).data[0])"
    assert shown.evaluate_all(reds) == [10, 10, 20, 10, 20, 30, 20, 30, 30]
    output(page, "move", "int64 [5, 3, 2]")
    output(page, "id", "int64 [5]")
    assert values_in(run_snippets(page, capsys)[1], "move_is_pad")[0].tolist() == [1, 0, 0]


def test_clips_of_real_robot_episodes(page, real_server):
    visit(page, real_server, tfds="octo-bridge-tfds/bridge_dataset/1.0.0", batch=2)
    page.get_by_label("Clips of").select_option("steps/action")
    output(page, "steps/action", "float32 [2, 2, 7]")
    output(page, "steps/language_instruction", "string [2, 2]")
    output(page, "episode_metadata/file_path", "string [2]")


def test_large_data_is_counted_and_previewed_only_on_request(page, server, folder):
    def enlarged(route):
        route.fulfill(json={"files": [{"path": "large", "size": 10**12}], "warnings": []})

    write_ids(folder, [20])
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.route("**/v1/files", enlarged, times=1)
    visit(page, server, pattern=folder.name, where="id < 9")
    expect_records(page, range(5))
    assert [url.endswith(("files", "batches")) for url in asked].count(True) == 1
    button(page, "count the records").click()
    expect(page.locator("#records .controls")).to_contain_text("of 9")
    button(page, "Show a batch").click()
    output(page, "id", "int64 [9]")


def test_other_messages_show_as_bytes(page, server, folder, capsys):
    write_records(folder / "data", [b"\xff\x01\x02"])
    page.goto(server.url)
    page.get_by_label("File pattern").fill(f"{folder.name}/d*")
    page.keyboard.press("Enter")
    expect(page.locator("#schema")).to_contain_text("not Examples")
    expect(page.locator(".record dd")).to_have_text("ff 01 02 3 B")
    assert list(run_snippets(page, capsys)[1]["features"]) == ["records"]


def test_a_stream_shows_its_bottleneck_and_then_its_end(page, server, folder):
    write_ids(folder, [100])
    hurry(page)
    page.goto(server.url)
    shown = page.locator(".stream", has_text=folder.name)
    with server.socket() as socket:
        socket.send(json.dumps({"file_pattern": folder.name, "batch_size": 7, "window": 1}))
        expect(shown).to_contain_text("bottleneck: client")
        expect(shown).to_contain_text("records sent")
        expect(shown).to_contain_text("rate not known")
    expect(shown).to_have_count(0)
    assert len(server.ids(file_pattern=folder.name, batch_size=50)) == 100
    ended = page.locator(".ended", has_text=folder.name)
    expect(ended).to_contain_text(["all sent100 records sent · 2 batches", "the client left"])


def test_a_real_slow_clients_rate_is_true_from_its_first_seconds(page, server, client, folder):
    """The whole stream fits in its socket, so the server is done with it at once."""

    def train():
        times = []
        for _ in client.stream(folder.name, batch_size=16, num_epochs=1):
            times.append(time.monotonic())
            time.sleep(0.25)
        return times

    write_ids(folder, [384])
    page.goto(server.url)
    shown, rates = page.locator(".stream", has_text=folder.name), []
    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(train)
        while not trainer.done():
            rates += map(float, shown.locator(".rate").all_inner_texts())
            time.sleep(0.2)
    slowest = 16 / np.diff(trainer.result()).max()  # 64 as well, unless the machine is busy
    assert rates and 0.95 * slowest <= min(rates) <= max(rates) <= 64
    expect(page.locator(".ended", has_text=folder.name)).to_contain_text("all sent")


def test_previews_are_not_listed_and_a_named_stream_has_its_name(page, server, client, folder):
    write_records(folder / "data", [example(id=[1, 2])] * 100)
    visit(page, server, pattern=folder.name, where="id > 1")
    expect(page.locator("#batch .quiet").last).to_contain_text("nothing to show")
    visit(page, server, pattern=folder.name)
    output(page, "id", "int64 [16, 2]")
    with client.queue(f"named-{folder.name}", file_pattern=folder.name) as queue:
        expect(page.locator(".stream", has_text=f"named-{folder.name}")).to_be_visible()
        assert page.locator(".ended", has_text=folder.name).count() == 0
        queue.delete()


@pytest.mark.parametrize("extra_bytes", [0, 5])
def test_paging_goes_on_past_a_cut_tfds_shard(page, server, folder, extra_bytes):
    first, *_ = write_dataset(folder, 3)
    os.truncate(first, 3 * len(frame(example(id=[0]))) + extra_bytes)
    visit(page, server, tfds=folder.name)
    expect(page.locator(".splits button")).to_have_text(["train 30"])
    assert cells(page, "id")[0] == "int64"
    expect_records(page, [0, 1, 2, 3, 10])
    expect(page.locator(".record h3").nth(3)).to_have_text("#3 to #9")
    button(page, "Next").click()
    expect(page.locator(".record dd")).to_have_text(["11", "12", "13", "14", "15"])


def test_a_typed_tfds_folder_opens_as_one_with_the_shards_that_it_has(page, server, folder, capsys):
    for path in write_dataset(folder, 8)[2:]:
        path.unlink()
    page.goto(server.url)
    enter(page, "File pattern", folder.name)
    expect(page.locator("h1")).to_contain_text("TFDS")
    expect(page.locator(".cards > .notice")).to_contain_text("missing_shards")
    with pytest.warns(match="absent_feature"):
        printed, _ = run_snippets(page, capsys)
    assert sorted(map(int, re.findall(r"\d+", printed))) == list(range(20))


@pytest.mark.parametrize(("label", "text"), [("Batch size", "3"), ("where", "id < 3")])
def test_copy_gives_what_was_typed_but_not_entered(page, server, folder, label, text):
    write_records(folder / "data", [example(id=[n], more=[n] * n or None) for n in range(40)])
    page.context.grant_permissions(["clipboard-read"])
    visit(page, server, pattern=folder.name)
    output(page, "id", "int64 [16]")
    page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Copy Python").click(delay=400)  # while the batch changes
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "batch_size=3," in copied or 'where="id < 3"' in copied


def test_the_crop_lines_keep_a_masks_classes(page, server, folder, capsys):
    def png(picture):
        picture.save(stored := io.BytesIO(), "PNG")
        return [stored.getvalue()]

    classes = np.random.default_rng(0).choice(np.uint8([0, 1, 15, 255]), (30, 30))
    palette = Image.fromarray(classes)
    palette.putpalette(np.random.default_rng(0).bytes(768))
    colours = Image.fromarray(np.dstack([classes] * 3))
    record = example(photo=png(colours), truth=png(palette), rgb_mask=png(colours))
    write_records(folder / "data", [record])
    visit(page, server, pattern=folder.name, crop="random", side=17)
    output(page, "truth", "uint8 [1, 17, 17, 1]")
    _, batch = run_snippets(page, capsys)
    for name in "truth", "rgb_mask":
        assert set(values_in(batch, name).flat) == {0, 1, 15, 255}
    assert len(set(values_in(batch, "photo").flat)) > 4


def test_the_lines_run_past_much_damage_and_an_xz_shard(page, server, folder, capsys):
    damaged = frame(example(id=[999]))[:-1] + b"!"
    (folder / "a").write_bytes(frame(example(id=[1])) + damaged * 150 + frame(example(id=[2])))
    (folder / "b").write_bytes(lzma.compress(frame(example(id=[3]))))
    visit(page, server, pattern=folder.name, order="stored")
    expect(page.locator(".cards > .problem")).to_contain_text("leave out the 1 file")
    assert run_snippets(page, capsys)[0] == "[1 2]\n"


def test_a_damaged_length_says_that_the_rest_is_lost(page, server, folder):
    write_ids(folder, [3])
    flip_bit(folder / "part-00000", len(frame(example(id=[0], pad=[b""]))) + 1)
    visit(page, server, pattern=folder.name)
    expect(page.locator(".record .problem")).to_contain_text("rest of the file")


def test_a_link_scrolls_to_its_record_and_failed_records_can_be_tried_again(page, server, shapes):
    visit(page, server, pattern=shapes, at=40)
    output(page, "label", "int64 [16]")
    expect(page.locator(".record h3").first).to_be_in_viewport()
    page.route("**/v1/records", lambda route: route.abort(), times=1)
    button(page, "Next").click()
    button(page, "Try again").click()
    expect_records(page, range(45, 50))


def test_values_and_the_reference_are_in_sight(page, server, shapes):
    def check(selector):
        rightmost = "(all) => Math.max(...all.map((each) => each.getBoundingClientRect().right))"
        for width in 768, 1024, 1280:
            page.set_viewport_size({"width": width, "height": 800})
            assert 0 < page.locator(selector).evaluate_all(rightmost) < width

    visit(page, server, pattern=shapes)
    cells(page, "tokens")
    check("#schema .summary")
    page.goto(f"{server.url}/docs")
    page.locator("details").first.wait_for()
    page.locator("details").evaluate_all("(all) => all.forEach((each) => (each.open = true))")
    check(".members")


@pytest.mark.parametrize("name", ["legacy_gzip_batched", "snapshot_default"])
def test_a_snapshot_has_its_count_a_batch_and_lines(page, server, folder, capsys, name):
    shutil.copytree(TFDS.parent / "snapshots" / name, folder / name)
    elements = server.messages(snapshot_path=f"{folder.name}/{name}", batched=True, num_epochs=1)
    visit(page, server, folder=f"{folder.name}/{name}")
    expect(page.locator(".facts")).to_contain_text(f"{len(elements) - 1} element")
    expect(page.locator(".output")).to_have_count(len(elements[0]["features"]))
    assert run_snippets(page, capsys)[0] and page.get_by_role("alert").count() == 0


def test_shards_named_like_side_files_are_a_dataset(page, server, folder):
    for n in range(2):
        write_records(folder / f"data-0000{n}-of-00002.pb", [example(id=[n])])
    (folder / "graph.pb").write_bytes(b"not records, though long enough")
    visit(page, server, folder=folder.name)
    expect(page.locator(".row")).to_contain_text("2 shards")
    expect(page.locator(".facts")).to_contain_text("2 records")


def test_ranges_bars_and_orders_tell_the_truth(page, server, folder):
    records = [example(label=[n // 1500], pay=[[12345.5, 32245.5][n % 2]]) for n in range(3000)]
    write_records(folder / "data", records, "GZIP")
    visit(page, server, pattern=folder.name)
    assert cells(page, "pay")[4] == "12345.5 to 32245.5 · mean 22295.5"
    bars = page.locator("#schema tr", has_text="label").locator(".bars i")
    heights = bars.evaluate_all("(all) => all.map((each) => parseFloat(each.style.height))")
    assert len(heights) == 2 and min(heights) > 80
    expect(page.get_by_label("Shuffle").locator("option")).to_have_text(["buffer", "none"])


def test_text_is_tokenized_and_packed(page, server, folder, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    words = {"?": 0, "a": 5, "b": 6}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "?"}
    described = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    assert tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    write_records(folder / "data", [example(text=[b"a b a"]), example(text=[b"b"])])
    visit(page, server, pattern=folder.name, order="stored")
    page.get_by_label("Tokenize", exact=True).select_option("text")
    enter(page, "Tokenizer", f"{folder.name}/tokenizer.json")
    expect(output(page, "text", "int64 [2, ragged]").locator(".item")).to_have_text(
        ["5, 6, 5", "6"]
    )
    page.get_by_label("Pack the text").select_option("yes")
    enter(page, "Row length", "4")
    expect(output(page, "text", "int64 [1, 4]").locator(".segment")).to_have_text(["5 6 5", "6"])
    assert run_snippets(page, capsys)[0] == "[[5 6 5 6]]\n"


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
