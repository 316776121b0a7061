import json

import pytest

from narrowgauge import DataError, OptionError
from tests.data.support import port, read_all, word_model
from tests.support import needs
from tests.support.opening import open_samples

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
        ("a.jsonl", json.dumps([{"label": y, "text": x} for x, y in ROWS], indent=1)),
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


TEXTS, LABELS = (list(each) for each in zip(*ROWS, strict=True))
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


@pytest.mark.parametrize(
    "document",
    [
        {"text": TEXTS, "label": LABELS},
        {"text": dict(enumerate(TEXTS)), "label": dict(enumerate(LABELS))},
        dict(enumerate(RECORDS)),
        {"columns": ["text", "label"], "index": [0, 1, 2], "data": ROWS},
        {"version": 2, "data": RECORDS},
        {"schema": {"fields": []}, "data": [{"index": n} | row for n, row in enumerate(RECORDS)]},
        RECORDS,
        ROWS,
    ],
    ids=["lists", "columns", "index", "split", "wrapped", "table", "records", "values"],
)
def test_json_whichever_way_round(model, document):
    samples = table(model, "a.json", [document])
    assert [(each.details["text"], each.label) for each in samples] == ROWS


def test_squads_own_file(model):
    question = {"id": "1", "question": "how good", "answers": [{"text": "very"}]}
    article = {"title": "Film", "paragraphs": [{"context": "very good", "qas": [question]}]}
    [sample] = table(model, "a.json", [{"version": "1.1", "data": [article]}])
    assert (sample.details["texts"], sample.label) == (("how good", "very good"), ("very",))


@pytest.mark.parametrize("header", ["text,text_pair", "question,answer", "question,passage"])
def test_a_second_text_is_kept_and_the_columns_are_shown(model, header, caplog):
    [sample] = table(model, "a.csv", f"{header},label\nhow good,very good,1\n")
    assert (sample.details["texts"], sample.label) == (("how good", "very good"), 1)
    first, second = header.split(",")
    shown = f"the text from `{first}`, the second text from `{second}`, the label from `label`"
    assert shown in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "text,sentiment,score\na b,pos,0\nc d,neg,1\ne f,pos,1", "--label-column"),
        ("a.csv", "text,reply,label\na b,so it is,0\nc d,so it was,1", "--pair-column"),
        ("a.csv", 'text,label\ngood,1\n"dull,0\nfine,1\nat 12",0\nbad,0', "line 3, opens a quote"),
        ("a.csv", 'label,text\npos,good\nneg,"dull\npos,at 12"\nneg,bad', "line 3, opens a quote"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "text has 2, label has 1"),
        ("a.csv", 'text,label\n"a, b",1\n"dull,0\nbad,0', "line 3, opens a quote"),
        ("a.csv", '"text","label"\n"at 12" it is","0"\n"bad","0"', "line 2, opens a quote"),
        ("a.csv", "text,mood,score\na b,up,0\nc d,low,1\ne f,up,1\ng h,up,0", "`score` or `mood`"),
        ("a.json", '{"pos": ["a b", "c d"], "neg": ["e f", "g h"]}', "name columns"),
        ("a.json", '{"text": ["a", "b"], "label": [1, "n/a"]}', "record 2: the label"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "lists or records"),
    ],
)
def test_what_could_be_read_in_two_ways_is_asked(model, name, text, message):
    with pytest.raises(DataError, match=message):
        table(model, name, text)


@pytest.mark.parametrize(
    "cell", ["good " * 28_000 + "film", "good, very\nbad, very\n\nfine"], ids=["long", "lines"]
)
@pytest.mark.parametrize("separator", ",;\t")
def test_long_cells_and_cells_of_several_lines(model, cell, separator):
    samples = table(model, "a.csv", f'text{separator}label\n"{cell}"{separator}1\nbad{separator}0')
    assert [(each.details["text"], each.label) for each in samples] == [(cell, 1), ("bad", 0)]


@pytest.mark.parametrize("header", [",text,sentiment", "Unnamed: 0,text,label", ",phrase,mood"])
def test_pandas_index_is_neither_a_label_nor_hides_the_header(model, header):
    options = {"label_column": "3"} if "mood" in header else {}
    samples = table(model, "a.csv", f"{header}\n0,very good,pos\n1,very bad,neg\n", **options)
    assert [(each.details["text"], each.label) for each in samples] == [
        ("very good", 1),
        ("very bad", 0),
    ]


def test_a_header_of_unknown_words_is_no_class(model):
    rows = [f"film {n} is good,{'pos' if n % 2 else 'neg'}" for n in range(4)]
    text = "\n".join(["phrase,mood", *rows])
    with pytest.raises(DataError, match=r"line 1 .* is a header\. Give --label-column 'mood'"):
        table(model, "a.csv", text)
    assert [each.label for each in table(model, "a.csv", text, label_column="mood")] == [0, 1] * 2
    assert len(table(model, "a.csv", text, label_column=2)) == 5


def test_a_table_saved_as_txt_keeps_its_labels(model):
    samples = table(model, "a.txt", "text,label\nvery good,1\nvery bad,0\n")
    assert [each.label for each in samples] == [1, 0]


def test_a_row_that_is_left_out_is_named(model, caplog):
    assert len(table(model, "a.csv", "text,label\ngood,1\n,0\nbad,\nvery,0\ntext,label\n")) == 2
    assert "a.csv:3 (no text), a.csv:4 (no label)" in caplog.text
    assert "header repeated in line 6" in caplog.text


RANKED = (
    "query,passage,relevance,site\nhow good,very good,1,a\nhow bad,very good,0,a\n"
    "how good,very bad,0,b\nhow bad,very bad,1,b\nhow odd,odd,1,c\n"
)


@pytest.mark.parametrize("pairs", ["joined", "separate"])
def test_ranking_data_names_each_rows_query(model, pairs):
    samples = table(model, "a.csv", RANKED, pairs=pairs)
    assert [each.details["query"][4:] for each in samples] == ["good", "bad", "good", "bad", "odd"]
    assert [each.label for each in samples] == [1, 0, 0, 1, 1]


@pytest.mark.parametrize(("column", "groups"), [(None, [0, 1, 0, 1, 2]), ("site", [0, 0, 1, 1, 2])])
def test_a_querys_rows_are_one_group_unless_a_column_says_otherwise(model, column, groups):
    model.with_name("a.csv").write_text(RANKED)
    with open_samples(model.with_name("a.csv"), IDS, model, group_column=column) as samples:
        assert samples.groups() == groups


def test_pairs_that_seldom_repeat_are_not_ranked(model):
    pairs = [(first, f"very {n}", n % 2) for n, first in enumerate("aabcd")]
    assert not any("query" in each.details for each in read_all(pairs, IDS, model))


def test_a_model_without_a_mask_sees_no_padding_unless_asked(model):
    def ids(**options):
        samples = read_all(["very good", "bad " * 200], IDS[:1], model, **options)
        return [sample.inputs["input_ids"][0].tolist() for sample in samples]

    assert ids() == [[4, 2], [3] * 128]
    assert ids(max_length=3) == [[4, 2, 1], [3, 3, 3]]


@pytest.mark.parametrize(("output", "most"), [((1, 2), 4096), ((1, None, 250_000), 2147)])
def test_a_length_that_would_exhaust_the_memory_is_refused(model, output, most):
    def length(**options):
        (sample,) = read_all(["good"], IDS, model, outputs=[port(*output)], **options)
        return sample.inputs["input_ids"].shape[1]

    assert length(max_length=most) == most
    with pytest.raises(OptionError, match=f"at most {most:,}, or .* --shape"):
        length(max_length=most + 1)
    assert length(shapes={"input_ids": (1, 8192)}) == 8192


def test_only_the_start_of_a_huge_text_is_tokenized(model):
    (sample,) = read_all(["good " * 300_000], IDS, model)
    assert len(sample.details["text"]) == 1_000_000


@pytest.mark.parametrize(("last", "count"), [("total,1", 4), ("Total,2", 3), ("Total,", 3)])
def test_a_sample_is_not_taken_for_a_total(model, last, count):
    model.with_name("a.csv").write_text(f"text,label\ngood,1\nbad,0\nvery good,1\n{last}\n")
    assert len(read_all(model.with_name("a.csv"), IDS, model)) == count
