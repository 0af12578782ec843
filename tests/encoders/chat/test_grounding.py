"""Boxes and points, against ms-swift."""

import copy
import re

import pytest
import transformers
from converted import load
from encoded import sequences, stored, turns
from family_processors import build_processor
from shards import jpeg
from source_files import write_jsonl

from energon_chatml import ChatMLTaskEncoder, Conversation
from energon_chatml.conversation import Box, Media
from energon_chatml.convert import convert

SIZES = [(641, 479), (1900, 333), (45, 37)]
OBJECTS = [
    {"ref": ["kettle", "cup"], "bbox": [[10, 12, 333, 478], [5.5, 7.25]]},
    {"ref": ["kettle", "cup"], "bbox": [[0, 0, 1900, 333], [3, 4, 44, 30]], "image_id": [1, 2]},
    {
        "ref": ["kettle", "cup"],
        "bbox": [[0.1, 0.2, 0.75, 1], [0.5, 0.33]],
        "bbox_type": "norm1",
        "image_id": [0, 1],
    },
]


def objects_in(text):
    return re.findall(r"<\|(?:box|object_ref)_start\|>.*?_end\|>", text)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("qwen2_vl", "Qwen2VLConfig"), ("qwen2_5_vl", "Qwen2_5_VLConfig"), ("qwen3_vl", "Qwen3VLConfig")],
)
def test_boxes_equal_ms_swifts(model_type, config, tmp_path):
    from swift.model import get_processor
    from swift.template import get_template

    processor = build_processor(model_type, small=False)
    processor.save_pretrained(tmp_path / "model")
    getattr(transformers, config)().save_pretrained(tmp_path / "model")
    theirs = get_template(
        get_processor(str(tmp_path / "model"), model_type=model_type), template_type=model_type
    )
    theirs.set_mode("train")

    images = [tmp_path / f"{width}.jpg" for width, _ in SIZES]
    for path, size in zip(images, SIZES, strict=True):
        path.write_bytes(jpeg(*size))
    chat = [
        {"role": "user", "content": "<image><image><image>Where is the <ref-object>?"},
        {"role": "assistant", "content": "At <bbox>, beside the <ref-object><bbox>."},
    ]
    rows = [{"messages": chat, "images": list(map(str, images)), "objects": objects} for objects in OBJECTS]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    convert(tmp_path / "rows.jsonl", tmp_path / "rows", val=0, workers=1)
    samples = sorted(load(tmp_path / "rows"), key=lambda sample: sample.__key__)

    for budget in ({}, {"max_pixels": 100_000}):
        encoder = ChatMLTaskEncoder(processor, seq_length=4096, **budget)
        for row, sample in zip(rows, samples, strict=True):
            expected = theirs.encode({**copy.deepcopy(row), "chat_template_kwargs": dict(budget)})[
                "input_ids"
            ]
            [ours] = encoder.items_of(sample)
            found = objects_in(processor.tokenizer.decode(ours.ids))
            assert len(found) == 4 and found == objects_in(processor.tokenizer.decode(expected))


def test_a_box_follows_its_datasets_pixel_budget_and_must_lie_on_an_image():
    encoder = ChatMLTaskEncoder(build_processor("qwen2_5_vl", small=False), seq_length=4096)
    chat = Conversation(turns([Media.IMAGE, "Where?"], "<bbox>"))
    chat.turns[1].boxes = [Box([280, 140, 560, 560])]
    samples = (stored(chat, [jpeg(560, 560)], tags=tags) for tags in ({}, {"max_pixels": 280 * 280}))
    assert [objects_in(encoder.tokenizer.decode(one.ids)) for one in sequences(encoder, *samples)] == [
        ["<|box_start|>(280,140),(560,560)<|box_end|>"],
        ["<|box_start|>(140,70),(280,280)<|box_end|>"],
    ]
    chat.turns[1].boxes[0].image = 1
    assert not sequences(encoder, stored(chat, [jpeg()])) and encoder.counts == {"media_mismatch": 1}
