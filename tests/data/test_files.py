import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys
import tracemalloc
from pathlib import Path

import pytest

from shardwise import UsageError
from shardwise.data import DataOptions, prepare
from shardwise.data.read import json_file, plain_file
from tests.data.helpers import chat, shown, texts
from tests.tokenizer import merging_tokenizer

PAIRS = [("Größe, bitte?", 'Say "hi";\n\nthen\tgo'), ("007", " 1.50"), ("柯\u2028", "NA")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
EXPECTED = [f"<|begin|><|user|>{q}<|end|><|assistant|>«{a}<|end|>»" for q, a in PAIRS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def table(delimiter=",", header=("prompt", "completion"), rows=PAIRS, **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


FILES = {
    "lines.jsonl": "\n".join(LINES),
    "blank_lines.JSONL": "\n \n" + "\n\n".join(LINES) + "\n\n",
    "joined.jsonl": "\n\ufeff".join(LINES),
    "lines.json": "\n".join(LINES),
    "notepad.jsonl.txt": "\n".join(LINES),
    "array.json": json.dumps(ROWS),
    "indented.jsonl": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "commas.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(";", (" Prompt", "COMPLETION")),
    "sep.csv": "sep=;\n" + table(";"),
    "title.csv": "Our data, second export;;\n;;\n\n" + table(";") + ";;\n\n",
    "one_word_title.csv": "Text\n\n" + table(),
    "notepad.csv.txt": table(),
    "old.csv.bak": table(),
    "cells.csv": table(
        rows=[[json.dumps([message]) for message in chat(*pair)["messages"]] for pair in PAIRS]
    ),
    "margin.csv": table(
        header=("", "prompt", "completion", ""), rows=[("", *p, "") for p in PAIRS]
    ),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "tabs.tsv": table("\t"),
    "excel.txt": table("\t"),
}
SAVES = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_variants_of_a_file_give_the_same_tokens(load, tokenizer, name):
    for how, save in SAVES.items():
        assert shown(load(save(FILES[name]), name), tokenizer) == EXPECTED, how


def test_variants_of_plain_text(load):
    for how, save in SAVES.items():
        dataset = load(save("\n\n  Größe\nb\n\nc d\n\n"), "a.txt.gz")
        assert texts(dataset) == ["  Größe\nb\n\nc d"], how
    assert texts(load("a\nb\n\n\nc d\n", "a.txt", text_unit="paragraph")) == ["a\nb", "c d"]
    assert texts(load("a\nb\n\n\nc d\n", "a.txt", text_unit="line")) == ["a", "b", "c d"]


def test_tables_that_people_type(load):
    assert texts(load('text\na, b; c\n"d, e"\n"Hi," I said', "a.csv")) == [
        *("a, b; c", "d, e", '"Hi," I said')
    ]
    for title in ("Export, May", "Author,Sales\n,"):
        assert texts(load(f"{title}\nid,text\n1,ab", "a.csv")) == ["ab"]
    assert texts(load("text\nSee, text\n```", "a.csv")) == ["See, text", "```"]
    assert texts(load('prompt\tcompletion\nq\t[{"role": 1}]', "a.tsv")) == ['q[{"role": 1}]']
    assert texts(load('prompt, completion\na, "b, c"', "a.csv")) == ["ab, c"]
    assert texts(load('prompt\tcompletion\n"Hi," I said\tb', "a.tsv")) == ['"Hi," I saidb']
    assert texts(load("text\ncafé".encode("cp1252"), "a.csv", encoding="cp1252")) == ["café"]
    assert "".join(texts(load("text\n" + "a" * 200_000, "a.csv"))) == "a" * 200_000


def test_an_array_is_read_across_any_chunk_boundary(load, monkeypatch):
    rows = [{**row, "id": 1.5e10, "ok": True} for row in ROWS]
    for size in range(1, 24):
        monkeypatch.setattr(json_file, "_CHUNK", size)
        text = io.StringIO(json.dumps(rows, indent=1))
        records = list(json_file.read_json(text, 1000))
        assert [x[:2] for x in records] == [
            (f"line {2 + 6 * n}", row) for n, row in enumerate(rows)
        ]


def test_parquet(load, tmp_path, tokenizer, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    def saved(rows):
        out = io.BytesIO()
        parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=2)
        return out.getvalue()

    assert shown(load(saved(ROWS), "a.parquet")) == EXPECTED
    assert shown(load(saved([chat(*pair) for pair in PAIRS]), "a.parquet")) == EXPECTED
    rows = [chat("q", "a", tools=[{"name": "f", "parameters": {key: 1}}]) for key in "xy"]
    options = {"chat_template": "{{ tools | tojson }}" + tokenizer.chat_template}
    assert shown(load(saved(rows), "a.parquet", **options)) == shown(load(rows, **options))
    with pytest.raises(UsageError, match=r"row 2: .* found null"):
        load(saved([{"text": "a"}, {"text": None}]), "a.parquet")
    with pytest.raises(UsageError, match=r"row 2: .* over the limit"):
        load(saved([{"text": "a"}, {"text": "a" * 1_100_000}]), "a.parquet", max_record_mb=1)
    with pytest.raises(UsageError, match="not a whole Parquet file"):
        load(saved(ROWS)[:-20], "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match="pip install pyarrow"):
        load(saved(ROWS), "a.parquet")


def test_a_folder_is_read_in_order_of_names(tmp_path, tokenizer):
    files = {
        "b/2.csv": table(rows=PAIRS[1:2]),
        "a.jsonl": LINES[0],
        "a.jsonl.bak": LINES[0],
        "c.json": LINES[2],
        "empty.jsonl": "",
        "README.md": "About",
        "photo.png": "",
        ".hidden.jsonl": "{",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    dataset = prepare([tmp_path], tokenizer, DataOptions())
    assert shown(dataset) == EXPECTED
    passed_over = ("README.md", "a.jsonl.bak", "photo.png")
    assert dataset.report.passed_over == [str(tmp_path / name) for name in passed_over]
    named = [tmp_path / name for name in ("a.jsonl", "b", "c.json")]
    assert prepare(named, tokenizer, DataOptions()).fingerprint == dataset.fingerprint
    with pytest.raises(UsageError, match=r"does not exist. Did you mean .*a\.jsonl"):
        prepare([tmp_path / "a.jsonI"], tokenizer, DataOptions())


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draft = Path("~my draft.jsonl")
    draft.write_text("\n".join(LINES), encoding="utf-8")
    assert shown(prepare([draft], tokenizer, DataOptions())) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\nok\ncafé".encode("cp1252"), "line 3: the byte 0xe9 .*--encoding"),
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2: the byte 0xe9"),
        ("a.json", '[\n{"text":\n"é"}]'.encode("cp1252"), "line 3: the byte 0xe9"),
        ("a.txt", "a\n\ncafé".encode("cp1252"), "line 3: the byte 0xe9"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f', "line 4: expected 2 cells"),
        ("a.csv", "prompt,completion\na", "line 2: expected 2 cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "Title\nquestion;answer\na;b", "line 2: .* 'question', 'answer'"),
        ("a.csv", "ask,reply,kind\na,b,text\nc,d,code", "line 1: .* 'ask', 'reply', 'kind'"),
        ("a.json", '{"text": ["ab", "cd"]}', "'text' .* a list of 2 texts"),
        ("a.jsonl", '{"prompt": "q", "response": ["a", "A"]}', "'response' .* a list of 2 texts"),
        ("a.csv", "text,Text\na,b", "two columns are named 'text'"),
        ("a.csv", "```csv\ntext\na\n```", "code fence"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: .* the end of the file"),
        ("a.json", '[{"text": "a"},\n\n{"text" "b"}]', "line 3: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 9999)[:-30], "damaged or incomplete"),
        ("a.json", '[{"text": "a"}, {"text": null}]', "line 1, item 2: .* null"),
        ("a.jsonl", "", "no samples"),
        ("a.csv", b"PK\x03\x04", "Office file"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.dat", "hello", "--file-type"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_faults_name_the_file_and_the_cause(load, name, content, message):
    with pytest.raises(UsageError, match=message) as caught:
        load(content, name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", '{"text": "', "a"),
        ("a.json", '[{"text": "', "a"),
        ("a.csv", 'text\n"', "a" * 99 + "\n"),
    ],
)
def test_a_huge_record_is_refused_without_being_held(tmp_path, tokenizer, name, start, filler):
    (tmp_path / name).write_text(start + filler * (40_000_000 // len(filler)))
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"line [12]: .* limit of 1 MB"):
            prepare([tmp_path / name], tokenizer, DataOptions(max_record_mb=1))
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()


def test_a_huge_line_can_be_skipped(load):
    rows = [{"text": "a" * 2_500_000}, {"text": "ok"}]
    assert texts(load(rows, max_record_mb=1, skip_bad_rows=True)) == ["ok"]


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_text_read_in_blocks_has_the_tokens_of_the_whole(load, monkeypatch, separator):
    monkeypatch.setattr(plain_file, "BLOCK", 50)
    tokenizer = merging_tokenizer()
    text = separator.join(["yes the assistant"] * 40)
    dataset = load(text, "a.txt", tokenizer=tokenizer)
    ids = [id_ for n in range(dataset.report.documents) for id_ in dataset.document(n)[0]]
    assert dataset.report.documents > 5
    assert ids == [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert (dataset.report.samples, dataset.report.counts["split"]) == (1, 1)


def pairs(dataset):
    return [tuple(re.findall(r"(?s)user\|>(.*?)<.*«(.*?)<", text)[0]) for text in shown(dataset)]


def test_zstd(load):
    from xopen import xopen

    packed = io.BytesIO()
    with xopen(packed, "wb", format="zst", threads=0) as file:
        file.write(FILES["lines.jsonl"].encode())
    assert shown(load(packed.getvalue() * 2, "a.jsonl.zst")) == EXPECTED * 2
    with pytest.raises(UsageError, match="damaged or incomplete"):
        load(packed.getvalue()[:-9], "a.jsonl.zst")


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.dat"])
@pytest.mark.parametrize("delimiter", "\t,;")
def test_column_flags_make_a_table_of_a_text_file(load, name, delimiter):
    content = "Export\n\n" + table(delimiter, ("Question", "Answer"))
    assert (
        shown(load(content, name, prompt_column="question", completion_column="answer")) == EXPECTED
    )
    with pytest.raises(UsageError, match=r"--prompt-column is 'questoin'|--file-type"):
        load(content, name, prompt_column="questoin", completion_column="answer")


def test_a_flag_without_effect_is_named(load):
    options = {"text_unit": "line", "ignore_column": ("lable",), "template_option": ("role=1",)}
    notes = load([{"text": "ab"}], **options).report.notes()
    assert [note.split()[0] for note in notes] == [
        "--ignore-column",
        "--text-unit",
        "--template-option",
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [('"What is 5', "a"), ("b", "c"), ('size 6"', "d")],
        [("a", '"Never closed'), ("b", "c")],
        [("a", '"one'), ("b", '"two'), ("c", 'three "3"')],
        [('"5 inch', '6"'), ('"', "x"), ("y", '"')],
    ],
)
def test_a_lone_quote_in_a_tsv_merges_no_rows(load, rows):
    content = "\n".join(map("\t".join, [("prompt", "completion"), *rows]))
    assert pairs(load(content, "a.tsv")) == rows


def test_a_quoted_cell_of_several_lines_in_a_tsv_stays_one(load):
    rows = [("a", "def f():\n\treturn 1"), ("b\nc", "d"), ("e", 'x\n"y"\tz')]
    for some in (rows, rows[:1], [("a", "x:\n  y\tz")], [("a", "x\ny\tz"), ("b\nc", "d")]):
        assert pairs(load(table("\t", rows=some), "a.tsv")) == some


def test_every_row_of_one_column_is_kept(load):
    assert texts(load("text\nab\nText\ntext", "a.csv")) == ["ab", "Text", "text"]


@pytest.mark.parametrize("edge", ["|", ""])
def test_a_markdown_table(load, edge):
    lines = ["prompt | completion", ":--- | ---:", r'"a | b \| c"', "--- | -"]
    content = "# Title\n\n" + "".join(f"{edge} {line} {edge}\n" for line in lines)
    for name, flags in (("a.csv", {}), ("a.md", {"prompt_column": "prompt"})):
        twice = content + content.removeprefix("# Title")
        assert pairs(load(twice, name, **flags)) == [('"a', 'b | c"'), ("---", "-")] * 2


def test_a_number_is_trained_as_it_was_written(load):
    lines = [f'{{"prompt": "q", "completion": {number}}}' for number in ("3.10", "1e3", "7")]
    assert texts(load("\n".join(lines))) == ["q3.10", "q1e3", "q7"]


def test_what_is_not_used_does_not_get_in_the_way(load):
    notes = load("prompt,completion,,id,ID\nq,a,check this,1,2\nq,b,,1,2", "a.csv")
    assert (texts(notes), notes.report.unused_columns) == (["qa", "qb"], ["unnamed_3", "id"])
    assert texts(load("prompt,completion,\nq,a,check this", "a.csv")) == ["qa"]
    assert texts(load('{"ID": 1, "id": 2, "x": {"a": 1, "a": NaN}, "text": "ab"}')) == ["ab"]
    for prose in ('{"Hello," she said.\nHi.', '{"text": "a"} is a row.\nSo.', '{"a": 1}\nis JSON.'):
        assert texts(load(prose, "a.txt")) == [prose]
    with pytest.raises(UsageError, match="the columns are 'ask'"):
        load('{"ask": "q"}\n{"ask": "r"}', "a.txt")


def test_times_in_parquet_are_not_read(load):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    def saved(**columns):
        out = io.BytesIO()
        parquet.write_table(pyarrow.table(columns), out)
        return out.getvalue()

    time, text = pyarrow.timestamp("ns"), pyarrow.string()
    kind = pyarrow.list_(pyarrow.struct({"role": text, "content": text, "at": time}))
    messages = [[message | {"at": 1} for message in chat(*pair)["messages"]] for pair in PAIRS]
    columns = {"made": pyarrow.array([1, 2, 3], time), "messages": pyarrow.array(messages, kind)}
    dataset = load(saved(**columns), "a.parquet")
    assert (shown(dataset), dataset.report.unused_columns) == (EXPECTED, ["made"])
    with pytest.raises(UsageError, match="the columns are 'ask', 'say'"):
        load(saved(ask=["q"], say=["a"]), "a.parquet")


def test_a_damaged_line_costs_only_itself(load):
    damaged = ['{"text": "a', '{"text": "a"', '{"text":', "text", '{"text": "a"} b', "[1,", '"']
    for line in damaged:
        for at in range(3):
            lines = ['{"text": "ab"}', '{"text": "cd"}']
            lines.insert(at, line)
            if at or not line.startswith("["):
                dataset = load("\n".join(lines), skip_bad_rows=True)
                assert (texts(dataset), dataset.report.counts["skipped"]) == (["ab", "cd"], 1)
