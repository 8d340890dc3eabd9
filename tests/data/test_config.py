import pytest

from shardwise import UsageError
from shardwise.data import DataOptions, read_config
from shardwise.train.config_file import merged_options

EXPECTED = {"lr": 1e-4, "seq_len": 10, "out": "café", "date": "2025-01-31", "more": {"A-b": True}}
FILES = {
    "a.toml": 'LR = 1e-4\nseq-len\xa0= 10\nout = "café"\ndate = 2025-01-31\n[more]\nA-b = true\n',
    "a.YML": "lr: 1e-4\t# low\nSeq-Len:\t010\nout:\xa0café\ndate: 2025-01-31\nmore:\n  A-b: true\n",
    "a.json.txt": '{"lr": 1e-4,\n"seq_len": 10, "out": "café", "date": "2025-01-31",'
    '"more": {"A-b": true}}',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, name, encoding):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline="\r\n")
    assert read_config(tmp_path / name) == EXPECTED


def test_yaml_numbers(tmp_path):
    (tmp_path / "a.yaml").write_text("a: [3E-4, .5, -2., 1_000, 1:30, '1e3', 1.2.3]")
    values = read_config(tmp_path / "a.yaml")["a"]
    assert repr(values) == repr([3e-4, 0.5, -2.0, 1000, "1:30", "1e3", "1.2.3"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "lr: 1\nlr: 2", "line 2: 'lr' is given twice"),
        ("a.yaml", "seq_len: 1\n\nSeq-Len: 2", "line 3: 'Seq-Len' is given twice"),
        ("a.toml", "lr = 1\nlr = 2\n", "line 2: .* given twice"),
        ("a.json", '{"lr": 1,\n"lr": 2}', "line 2: 'lr' is given twice"),
        ("a.toml", 'a = 1\nout = "C:\\Users"', "line 2: .* single quotes"),
        ("a.yaml", "a:\n\t- 1", "line 2: .* indent with spaces"),
        ("a.yaml", "lr = 1", "line 1: expected options"),
        ("a.yaml", "a: !!python/name:os.getcwd", "line 1: not valid YAML"),
        ("a.yaml", "a: 1\nb: café", "line 2: this is not UTF-8"),
        ("a.yaml", "&a {<<: *a}", "limit of 100 levels"),
        ("a.ini", "", "must end in .toml"),
        ("a.toml", None, "No such file"),
    ],
)
def test_faults(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content, encoding="cp1252")
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read_config(tmp_path / name)


@pytest.mark.parametrize(
    "options",
    [
        {"seq_len": 1},
        {"date": "31/01/2025"},
        {"encoding": "ansi-ish"},
        {"template_option": ("thinking",)},
        {"template_option": ("a={1",)},
        {"text_column": "a", "prompt_column": "b"},
    ],
)
def test_bad_options_name_their_flag(options):
    with pytest.raises(UsageError, match=next(iter(options)).replace("_", "-")):
        DataOptions(**options)


TEMPLATE = "a:\tb \t\n\t# c\n\xa0d:\xa0e\n"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.yaml", "out: 2025_01_31\nmodel: 007\ndata: [1.10, 1e3]", ("2025_01_31", "007")),
        ("a.yaml", "out: no\n\t\nmodel: 0x10\n\t# note\ndata:\n- 1.10\n- 1e3", ("no", "0x10")),
        ("a.toml", "out = 2025_01_31\nmodel = 0x10\ndata = [1.10, 1e3]", ("2025_01_31", "0x10")),
        ("a.json", '{"out": 1.50, "model": 7, "data": [1.10, 1e3]}', ("1.50", "7")),
    ],
)
def test_text_is_taken_as_it_was_typed(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    options, _ = merged_options(tmp_path / name, {})
    assert (str(options.out), options.model, options.data) == (*expected, ("1.10", "1e3"))


def test_an_inline_template_keeps_its_white_space(tmp_path):
    block = "".join(f"  {line}\n" for line in TEMPLATE.splitlines())
    (tmp_path / "a.yaml").write_text(f"chat_template: |\n{block}recompute: yes\n")
    options, data_options = merged_options(tmp_path / "a.yaml", {})
    assert (data_options.chat_template, options.recompute) == (TEMPLATE, True)


def test_yaml_merges_and_no_break_spaces_in_indented_lines(tmp_path):
    (tmp_path / "a.yaml").write_text("<<: {lr: 1, seed: 2}\nlr: 3\ndata:\n  -\xa0a\n")
    assert read_config(tmp_path / "a.yaml") == {"lr": 3, "seed": 2, "data": ["a"]}
