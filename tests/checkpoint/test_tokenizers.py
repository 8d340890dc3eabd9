"""An export's tokenizer gives the ids of the library that the source's was made for."""

import base64
import io
import json
from pathlib import Path

import pytest
import yaml
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer

import shardwise as sw
from shardwise.checkpoint import tokenizer
from shardwise.checkpoint.hf.classes import CLASSES
from tests.checkpoint.by_rank import LegacyNemo
from tests.checkpoint.common import edit_rank_files, members, pack, safetensors_in, saved_model

CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
TEXTS = [
    *CORPUS[5:60:3],
    "Licensor's  work,\tnaïve 12345 日本語 🙂\n\n  indented ",
    " the <sep>Work<sep> ﬁne",
    "",
]


def loaded(tmp_path, files, begins=False):
    for name, data in tokenizer.for_transformers(files, begins=begins).items():
        (tmp_path / name).write_bytes(data)
    return AutoTokenizer.from_pretrained(tmp_path)


def sentencepiece_model(**options):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(model := io.BytesIO()),
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return model.getvalue(), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {"user_defined_symbols": ["<sep>"], "pad_id": 3},
        {
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
        {"byte_fallback": True, "add_dummy_prefix": False, "bos_id": -1},
    ],
)
def test_sentencepiece(tmp_path, model_type, options):
    data, original = sentencepiece_model(model_type=model_type, vocab_size=500, **options)
    exported = loaded(tmp_path, {"tokenizer.model": data})
    assert len(exported) == tokenizer.size({"tokenizer.model": data}) == 500
    assert exported.eos_token_id == original.eos_id()
    for text in TEXTS:
        assert exported.encode(text, add_special_tokens=False) == original.encode(text), text
    assert exported.decode(original.encode("the Work")) == "the Work"


@pytest.fixture(scope="module")
def byte_level():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    return trained


def test_a_vocabulary_with_merges_goes_with_the_model(tmp_path, convert, byte_level):
    byte_level.save_model(str(tmp_path), "gpt2")
    saved_model(tmp_path / "hf", "llama", vocab_size=400)
    archive = convert(tmp_path / "hf", to="nemo", tokenizer=tmp_path / "gpt2-vocab.json")
    exported = AutoTokenizer.from_pretrained(convert(convert(archive, to="megatron"), to="hf"))
    for text in [*TEXTS, "a<|endoftext|>b"]:
        assert exported.encode(text) == byte_level.encode(text).ids


def test_llama_3(tmp_path, byte_level):
    tiktoken = pytest.importorskip("tiktoken")
    from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = byte_level.get_vocab()
    ranks = {bytes(map(byte_of.get, token)): n - 1 for token, n in vocabulary.items() if n}
    pattern = TikTokenConverter().pattern
    original = tiktoken.Encoding("llama", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    exported = loaded(tmp_path, {"tokenizer.model": b"".join(lines)}, begins=True)
    assert len(exported) == 399 + 256
    assert exported.convert_tokens_to_ids("<|eot_id|>") == 399 + 9
    for text in TEXTS:
        assert exported.encode(text) == [399, *original.encode(text)]


def test_nemos_sentencepiece_model_trims_the_padding_and_names_the_end_token(tmp_path, convert):
    data, original = sentencepiece_model(vocab_size=45, character_coverage=0.98)
    files = LegacyNemo(tokenizer={"model": "nemo:ab12_mine.model"}).files() | {
        "ab12_mine.model": data
    }
    export = convert(pack(tmp_path / "model.nemo", files), to="hf")
    config = json.loads((export / "config.json").read_text())
    assert (config["vocab_size"], config["eos_token_id"]) == (45, original.eos_id())
    assert AutoTokenizer.from_pretrained(export).encode("the work") == original.encode("the work")


def test_a_tokenizer_that_is_too_large_is_refused(tmp_path, convert, llama, byte_level):
    byte_level.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(sw.UsageError, match="400 tokens, but the model has only 101"):
        convert(llama, tokenizer=tmp_path / "tokenizer.json")


def test_megatrons_tokenizer_is_found_by_the_path_in_its_arguments(tmp_path, convert, byte_level):
    vocabulary, _ = byte_level.save_model(str(tmp_path), "gpt2")
    saved_model(tmp_path / "hf", "llama", vocab_size=400)
    source = convert(tmp_path / "hf", to="megatron")
    (source / "shardwise.json").unlink()
    named = {"vocab_size": None, "vocab_file": vocabulary, "tokenizer_model": __file__}
    edit_rank_files(source, lambda saved: vars(saved["args"]).update(named))
    config = json.loads(((export := convert(source, to="hf")) / "config.json").read_text())
    assert (config["vocab_size"], config["eos_token_id"]) == (400, 0)
    assert AutoTokenizer.from_pretrained(export).encode(TEXTS[1]) == byte_level.encode(TEXTS[1]).ids
    assert not (export / "tokenizer.model").exists()  # That file is no tokenizer.


@pytest.mark.parametrize("model_type", CLASSES)
def test_no_model_class_puts_its_own_tokenizer_in_the_place_of_ours(tmp_path, model_type):
    data, original = sentencepiece_model(model_type="bpe", vocab_size=200)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert loaded(tmp_path, {"tokenizer.model": data}).encode(TEXTS[1]) == original.encode(TEXTS[1])


@pytest.fixture
def megatron_of_410(tmp_path, convert):
    """Makes a checkpoint as Megatron leaves it: 410 tokens in 512 rows, and only `args` to say."""
    saved_model(tmp_path / "hf", "llama", vocab_size=410)

    def make(**args):
        (source := convert(tmp_path / "hf", to="megatron")).joinpath("shardwise.json").unlink()
        edit_rank_files(source, lambda saved: vars(saved["args"]).update(vocab_size=None))
        edit_rank_files(source, lambda saved: vars(saved["args"]).update(args))
        return source

    return make


def rows_of(export):
    return len(safetensors_in(export)["lm_head.weight"])


@pytest.mark.parametrize("stated", [None, 400])
@pytest.mark.parametrize("kept_in", ["added_tokens.json", "tokenizer_config.json"])
def test_added_tokens_are_not_padding(
    tmp_path, convert, byte_level, megatron_of_410, kept_in, stated
):
    (folder := tmp_path / "tokenizer").mkdir()
    byte_level.save_model(str(folder))
    added = {f"<added{n}>": n for n in range(400, 410)}
    config = {"tokenizer_class": "GPT2Tokenizer"}
    if kept_in == "added_tokens.json":
        (folder / kept_in).write_text(json.dumps(added))
    else:
        config["added_tokens_decoder"] = {n: {"content": text} for text, n in added.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    source = megatron_of_410(
        vocab_size=stated, tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder)
    )
    export = convert(source, to="hf")
    assert rows_of(export) == len(AutoTokenizer.from_pretrained(export)) == 410


def test_a_given_tokenizer_trims_only_what_padding_explains(tmp_path, byte_level, megatron_of_410):
    byte_level.save(str(file := tmp_path / "tokenizer.json"))
    for multiple, rows in ((128, 400), (8, 512)):
        source, export = megatron_of_410(make_vocab_size_divisible_by=multiple), tmp_path / "out"
        report = sw.convert_checkpoint(source, export, to="hf", tokenizer=file, force=True)
        assert rows_of(export) == rows
    assert "has 400 tokens" in report.notes[0]


def test_a_vocabulary_goes_with_its_own_merges_or_is_not_converted(
    tmp_path, convert, byte_level, megatron_of_410
):
    source = megatron_of_410()
    vocabulary, merges = map(Path, byte_level.save_model(str(tmp_path)))
    vocabulary = vocabulary.rename(tmp_path / "gpt_vocab")
    fewer = "".join(merges.read_text().splitlines(keepends=True)[:5])
    merges = merges.rename(tmp_path / "gpt_merges")
    for name in ("another-merges.txt", "mergekit_config.yml"):
        (tmp_path / name).write_text(fewer)
    exported = AutoTokenizer.from_pretrained(convert(source, to="hf", tokenizer=vocabulary))
    assert exported.encode(TEXTS[1]) == byte_level.encode(TEXTS[1]).ids

    merges.unlink()
    (tmp_path / "another-merges.txt").unlink()
    report = sw.convert_checkpoint(source, tmp_path / "out", to="hf", tokenizer=vocabulary)
    assert "needs its merges" in report.notes[0]
    assert not (tmp_path / "out/tokenizer.json").exists()


def test_nemo_is_told_the_library_that_reads_the_tokenizer(tmp_path, convert, byte_level):
    def library_of(archive):
        return yaml.safe_load(members(archive)["model_config.yaml"])["tokenizer"]["library"]

    saved_model(source := tmp_path / "hf", "llama", vocab_size=512)
    lines = (b"%s %d\n" % (base64.b64encode(bytes([n])), n) for n in range(256))
    (source / "tokenizer.model").write_bytes(b"".join(lines))
    assert library_of(convert(source, to="nemo")) == "huggingface"

    (source / "tokenizer.model").write_bytes(sentencepiece_model(vocab_size=200)[0])
    assert library_of(archive := convert(source, to="nemo")) == "sentencepiece"
    vocabulary, _ = byte_level.save_model(str(tmp_path))
    assert library_of(convert(archive, tokenizer=vocabulary)) == "megatron"


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
def test_files_in_an_iterations_folder_are_carried_or_reported(tmp_path, convert, llama, to):
    source = convert(llama, to=to)
    (source / "release/tokenizer.model").write_bytes(b"pieces")
    (source / "release/dataloader.pt").touch()
    for tracked in (True, False):
        if not tracked:
            (source / "latest_checkpointed_iteration.txt").unlink()
        export = tmp_path / f"out-{tracked}"
        report = sw.convert_checkpoint(source / "release", export, to="hf")
        assert f"other contents of {source / 'release'}: dataloader.pt" in report.left_behind
        assert (export / "tokenizer.model").read_bytes() == b"pieces"
        assert not (export / "metadata.json").exists()
