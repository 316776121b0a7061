import json

import pytest

from narrowgauge import DataError, OptionError
from tests.data.support import port, read_all, word_model
from tests.support import needs

IDS = [port(None, None, name=name, dtype="int64") for name in ("input_ids", "attention_mask")]
ROWS = [("good, very good", 1), ('"bad" film', 0), ("very bad", 0)]


@pytest.fixture
def model(tmp_path):
    return word_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", 'sentence\tlabel\ngood, very good\t1\n"bad" film\t0\nvery bad\t0\n'),
        ("a.txt", '1\tgood, very good\n0\t"bad" film\n0\tvery bad\n'),
        (
            "a.csv",
            '\ufeffid,Text,Label\r\n7,"good, very good",1\r\n8,"""bad"" film",0\r\n9,very bad,0',
        ),
        ("a.csv", 'Reviews;\n;\ntext;label\ngood, very good;1\n"""bad"" film";0\n\nvery bad;0\n'),
        ("a.jsonl", "\n".join(json.dumps({"label": y, "text": x}) for x, y in ROWS)),
    ],
)
def test_tables_as_people_save_them(model, name, text):
    model.with_name(name).write_bytes(text.encode())
    samples = read_all(model.with_name(name), IDS, model)
    assert [(each.details["text"], each.label) for each in samples] == ROWS


def test_text_is_padded_and_cut_to_the_deployed_length(model):
    ports = [*IDS, port(1, None, name="position_ids", dtype="int32")]
    short, long = read_all(["very good", "bad " * 9], ports, model, shapes={"input_ids": (8, 3)})
    assert [each.tolist() for each in short.inputs.values()] == [
        [[4, 2, 1]],
        [[1, 1, 0]],
        [[0, 1, 2]],
    ]
    assert short.details["token_mask"].tolist() == [[True, True, False]]
    assert long.inputs["input_ids"].tolist() == [[3, 3, 3]]


def test_named_labels_follow_the_models_config(model):
    model.with_name("config.json").write_text('{"id2label": {"0": "POS", "1": "NEG"}}')
    samples = read_all([("good", "x", "pos"), ("bad", "x", "neg")], IDS, model)
    assert [each.label for each in samples] == [0, 1]


def test_unclear_columns_are_asked_for(model):
    file = model.with_name("a.csv")
    file.write_text("text,stars,year\nvery good,5,2020\nvery bad,1,2021\n")
    with pytest.raises(DataError, match="Give --label-column"):
        read_all(file, IDS, model)
    with pytest.raises(OptionError, match="text, stars, year"):
        read_all(file, IDS, model, label_column="rating")
    assert [each.label for each in read_all(file, IDS, model, label_column="Stars")] == [5, 1]


def test_pairs_are_joined_for_scores_and_separate_for_embeddings(tmp_path):
    needs.hub("hf://Xenova/all-MiniLM-L6-v2/tokenizer.json")
    model = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    (tmp_path / "a.csv").write_text("a man;a dog;4,5\na dog;a cat;0,25\n")
    ports = [*IDS, port(None, None, name="token_type_ids", dtype="int64")]

    def first(*output):
        return read_all(tmp_path / "a.csv", ports, model, outputs=[port(*output)], max_length=7)[0]

    joined, separate = first(None, 1), first(None, None, 384)
    assert joined.inputs["input_ids"].tolist() == [[101, 1037, 2158, 102, 1037, 3899, 102]]
    assert joined.inputs["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1]]
    assert separate.second.inputs["input_ids"].tolist() == [[101, 1037, 3899, 102, 0, 0, 0]]
    assert (joined.second, separate.label) == (None, 4.5)


def table(model, name, rows, **options):
    text = rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
    model.with_name(name).write_text(text, "utf-8")
    return read_all(model.with_name(name), IDS, model, **options)


@pytest.mark.parametrize(
    ("answers", "label"),
    [
        ({"text": ["good", "very good"], "answer_start": [9, 4]}, ("good", "very good")),
        ({"text": [], "answer_start": []}, ()),
        ([{"text": "good", "answer_start": 9}], ("good",)),
        (["007", "bad"], ("007", "bad")),
        ("1969", ("1969",)),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_question_is_joined_with_its_context(model, name, answers, label):
    row = {"id": "q1", "title": "A film", "context": "bad very  good", "question": "good film"}
    rows = [row | {"answers": answers}]
    if name == "a.csv":
        rows = ",".join(rows[0]) + "\n" + ",".join(f'"{each}"' for each in rows[0].values())
    [sample] = table(model, name, rows, max_length=6, outputs=[port(None, None, name="output_0")])
    assert (sample.label, sample.second) == (label, None)
    assert sample.details["texts"] == ("good film", "bad very  good")
    offsets = [[-1, -1], [-1, -1], [0, 3], [4, 8], [10, 14], [-1, -1]]
    assert sample.details["offsets"].tolist() == offsets


@pytest.mark.parametrize("tags", [["O", "B-X", "I-X", "O"], [0, 1, 2, 0]])
def test_tagged_words(model, tags):
    row = {"tokens": ["very", "good-bad", "odd", "odder"], "pos_tags": [1] * 4, "ner_tags": tags}
    [sample] = table(model, "a.jsonl", [row], max_length=7, outputs=[port(None, None, 3)])
    assert sample.label == tuple(tags)
    assert sample.details["word_ids"].tolist() == [0, 1, 1, 1, 2, 3, -1]
    with pytest.raises(DataError, match="line 1, has 4 words and 3 tags"):
        table(model, "a.jsonl", [row | {"ner_tags": tags[1:]}])


def test_offsets_pass_over_accents_unknown_words_and_special_tokens():
    needs.hub("hf://Xenova/all-MiniLM-L6-v2/tokenizer.json")
    model, second = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "Café 🤖 🦊 quantizes it, twice"
    [sample] = read_all([("it", second)], IDS, model, pairs="joined", max_length=12)
    found = [second[start:end] for start, end in sample.details["offsets"]]
    assert found == ["", "", "", "Café", "🤖", "🦊", "quan", "ti", "zes", "it", ",", ""]
