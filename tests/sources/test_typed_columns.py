"""Values that a plain reading would miss: Hugging Face's class labels, Spark's maps and merged cells."""

import datasets
import openpyxl
import pyarrow.parquet
import pytest
from shown import outcome
from source_files import stored_samples

from energon_chatml.convert import convert


@pytest.mark.parametrize("way", ["parquet", "saved", "in memory", "streamed"])
def test_a_class_label_is_read_as_its_name(tmp_path, way):
    features = datasets.Features(
        question=datasets.Value("string"),
        answer=datasets.ClassLabel(names=["no", "yes"]),
        label=datasets.ClassLabel(names=["good", "bad"]),
    )
    columns = {"question": ["P", "Q", "R"], "answer": [1, 0, -1], "label": [0, 1, -1]}
    source = dataset = datasets.Dataset.from_dict(columns, features)
    if way == "parquet":
        dataset.to_parquet(source := tmp_path / "a.parquet")
    elif way == "saved":
        dataset.save_to_disk(source := tmp_path / "saved")
    elif way == "streamed":
        source = dataset.to_iterable_dataset()
    assert outcome(source, tmp_path / "out") == [
        "U P | A ⟦yes⟧ | good",
        "U Q | A ⟦no⟧ | bad",
        "rejected: unknown_dialect",
    ]


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    rows = [["question", "answer", "context"], ["P", "A", "Text"], ["Q", "B"], ["R", "C"]]
    for row in [[], *rows]:
        book.active.append([None, *row])
    book.active.merge_cells("D3:D4")
    book.save(tmp_path / "a.xlsx")
    shown = outcome(tmp_path / "a.xlsx", tmp_path / "out")
    assert shown == ["U P\nText | A ⟦A⟧", "U Q\nText | A ⟦B⟧", "U R | A ⟦C⟧"]


def test_tall_records_and_a_tall_header_make_no_further_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "answer"], [], ["P", "A"], [], [], ["Q", "B"]):
        book.active.append(row)
    for cells in ("A1:A2", "B1:B2", "A3:A5", "B3:B5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    assert outcome(tmp_path / "a.xlsx", tmp_path / "out") == ["U P | A ⟦A⟧", "U Q | A ⟦B⟧"]


def test_a_map_is_an_object(tmp_path):
    texts = pyarrow.map_(pyarrow.string(), pyarrow.string())
    tool = pyarrow.struct({"name": pyarrow.string(), "parameters": texts})
    messages = [[("role", "user"), ("content", "Q")], [("role", "assistant"), ("content", "A")]]
    columns = {
        "messages": pyarrow.array([messages], pyarrow.list_(texts)),
        "tools": pyarrow.array([[{"name": "f", "parameters": [("type", "object")]}]], pyarrow.list_(tool)),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    convert(tmp_path / "a.parquet", tmp_path / "out")
    [sample] = stored_samples(tmp_path / "out")
    assert [message["content"] for message in sample["json"]["conversations"]] == ["Q", "A"]
    assert sample["json"]["tools"][0]["function"]["parameters"] == {"type": "object"}
