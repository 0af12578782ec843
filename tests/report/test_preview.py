import json
import os
import pickle
import re
import shutil
import subprocess
import urllib.parse

import pytest
from chat_models import qwen_processor
from click.testing import CliRunner
from encoded import turns
from family_processors import small_processor
from shards import chat, jpeg, noise, sound, write_blend, write_dataset

from energon_chatml.cli import main
from energon_chatml.conversation import Box, Conversation, Media, Turn
from energon_chatml.convert import convert

SCRIPT = "</div><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"

# Run in a page of the test's own, which holds the preview in a frame.
INSPECTION = """<iframe src="page.html"></iframe><script>onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  document.body.textContent = encodeURIComponent(JSON.stringify({
    title: page.title, scripts: all("script, [onerror]").length, text: page.body.innerText,
    images: all("img").map(image => image.naturalWidth), marks: all("mark").map(mark => mark.textContent),
    sources: all("[src], [href]").map(node => (node.src || node.href).slice(0, 10)),
    packs: all(".pack").length,
    boxes: all(".box").map(box => {
      const own = box.getBoundingClientRect();
      const {left, top, width} = box.parentNode.firstElementChild.getBoundingClientRect();
      const sides = [own.left - left, own.top - top, own.right - left, own.bottom - top];
      return [box.textContent, ...sides.map(side => Math.round(side * 140 / width))];
    }),
  }));
}</script>"""


def preview(dataset, page, *options):
    result = CliRunner().invoke(
        main, ["preview", str(dataset), "-o", str(page), *map(str, options)], catch_exceptions=False
    )
    return page.read_text(encoding="utf-8") if result.exit_code == 0 else result.output


def in_chromium(folder):
    (folder / "inspect.html").write_text(INSPECTION)
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser, "This test needs Chromium on the PATH."
    flags = ["headless", "disable-gpu", "no-first-run", "allow-file-access-from-files", "dump-dom"]
    flags += [f"disable-{name}" for name in ("quic", "background-networking", "component-update", "sync")]
    command = [
        browser,
        *(f"--{flag}" for flag in flags),
        f"--user-data-dir={folder / 'profile'}",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [*command, (folder / "inspect.html").as_uri()], capture_output=True, text=True, check=True
    ).stdout
    return json.loads(urllib.parse.unquote(re.search("<body>(.*)</body>", dom)[1]))


def test_the_page_in_a_browser(tmp_path):
    qwen_processor().save_pretrained(tmp_path / "processor")
    samples = [
        chat(f"<image>{SCRIPT}", "你好", images=[jpeg(140, 112)], id=SCRIPT),
        chat("<video>", SCRIPT, videos=[[jpeg(), jpeg()]], video_timestamps=[[0, 2.5]]),
        chat("<audio>", "A hiss", audios=[sound(noise(1.5))]),
        chat("a", "b", images=[b"<b>junk"]),
    ]
    preview(
        write_dataset(tmp_path / "chats", samples),
        tmp_path / "page.html",
        "--processor",
        tmp_path / "processor",
    )
    page = in_chromium(tmp_path)
    assert (page["title"], page["scripts"], page["packs"]) == ("chats", 0, 1)
    assert page["images"] == [140, 64, 64]
    assert page["sources"] == ["data:image"] * 3 + ["data:audio"]
    assert page["marks"] == ["你好<|im_end|>", f"{SCRIPT}<|im_end|>"]
    for shown in (
        SCRIPT,
        "<|image_pad|> × 20",
        "2.5 s",
        "1.5 s at 16,000 Hz",
        "skips this sample: damaged image",
    ):
        assert shown in page["text"]


def test_split_chats_pairs_weights_and_boxes_are_shown(tmp_path):
    small_processor("qwen3_5").save_pretrained(tmp_path / "processor")
    grounded = Conversation(turns([Media.IMAGE, "Where?"], "<ref-object> <bbox>"))
    grounded.turns[1].refs, grounded.turns[1].boxes = [SCRIPT], [Box([14, 28, 70, 98])]
    weighted = Turn("assistant", ["Sure", " thing"], part_weights=[0.25, 1])
    samples = [
        {"json": grounded.to_json(), "jpgs": pickle.dumps([jpeg(140, 112)])},
        {"json": Conversation([*turns("a", "b", "c"), weighted]).to_json()},
        {"json": Conversation(turns("a", "Plum"), rejected=[Turn("assistant", ["Brick"])]).to_json()},
        {"json": Conversation(turns("a", "Slate"), label=False).to_json()},
        {"json": Conversation(document=["See ", Media.IMAGE]).to_json(), "jpgs": pickle.dumps([jpeg()])},
    ]
    dataset, options = write_dataset(tmp_path / "chats", samples), ["--processor", tmp_path / "processor"]
    preview(dataset, tmp_path / "page.html", *options)
    page = in_chromium(tmp_path)
    assert (page["boxes"], page["scripts"], page["images"]) == ([[SCRIPT, 14, 28, 70, 98]], 0, [140, 64])
    for shown in (
        "1 of 2: ",
        "2 of 2: ",
        "split: the chat is 2",
        "Sure×0.25",
        "(100,250),(500,875)",
        "Brick",
    ):
        assert shown in page["text"]
    assert "skips this sample: labelled bad" in page["text"] and "Brick" not in "".join(page["marks"])
    pairs = preview(dataset, tmp_path / "page.html", *options, "--task", "preference")
    assert re.findall(r"<h3>(\w+): .*?<mark>(\w+)", pairs, re.DOTALL) == [
        ("chosen", "Plum"),
        ("rejected", "Brick"),
    ]

    result = CliRunner().invoke(
        main, ["check", str(dataset), *map(str, options), "--seq-length=512", "--workers=1"]
    )
    for shown in ("split", "rejected.left.out", "labelled.bad", "2 with weights", "2 with a rejected"):
        assert re.search(shown, result.output)


def keys_on(page):
    return re.findall(r"<h2>(\d+)</h2>", page)


@pytest.mark.parametrize("has_database", [True, False])
def test_samples_are_chosen_by_key_or_by_seed(tmp_path, has_database):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": f"Row {n}"}) + "\n" for n in range(60)))
    dataset, page = tmp_path / "rows", tmp_path / "page.html"
    convert(tmp_path / "rows.jsonl", dataset, val=0.3, shard_rows=7, workers=1)
    if not has_database:
        (dataset / ".nv-meta/index.sqlite").unlink()
    keys = [f"{n:09}" for n in (59, 0, 31, 32, 33, 34)]
    assert keys_on(preview(dataset, page, *(f"--key={key}" for key in keys))) == keys
    first, again, other = (keys_on(preview(dataset, page, "-n", 5, "--seed", seed)) for seed in (1, 1, 2))
    assert first == again != other and len(first) == 5
    assert "no sample with the key 'x'" in preview(dataset, page, "--key=x")


def test_captioned_images_and_audio_in_a_metadataset(tmp_path):
    write_dataset(tmp_path / "pairs", [{"jpg": jpeg(), "txt": "A blur"}, {"jpg": jpeg()}], "captioned_image")
    write_dataset(tmp_path / "clips", [{"wav": sound(noise(1)), "txt": "A hiss"}], "audio_text")
    page = preview(write_blend(tmp_path / "blend.yaml", pairs=1, clips=1), tmp_path / "page.html")
    assert (page.count("<img"), page.count("<audio")) == (2, 1)
    assert "A blur" in page and "A hiss" in page and "Describe" not in page
