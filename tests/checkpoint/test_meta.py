import pytest

import shardwise as sw
from shardwise.checkpoint import open_model
from tests.checkpoint.by_rank import MetaLlama
from tests.checkpoint.common import assert_same_logits, edit_json, logits_of, strictly_loaded


@pytest.mark.parametrize(("tp", "embedding_dim"), [(1, 0), (2, 1), (2, 0), (4, 0)])
def test_an_export_gives_the_logits_of_the_ranks(tmp_path, convert, tp, embedding_dim):
    model = MetaLlama(tp, embedding_dim)
    export = convert(model.save(tmp_path / "meta"), to="hf")
    assert_same_logits(logits_of(strictly_loaded(export)), model.logits())


def test_a_missing_last_file_is_named(tmp_path, convert):
    (MetaLlama(4, 0).save(tmp_path / "meta") / "consolidated.03.pth").unlink()
    with pytest.raises(sw.UsageError, match=r"consolidated.03.pth is missing"):
        convert(tmp_path / "meta", to="hf")


def test_the_format_is_only_read(tmp_path, convert):
    with pytest.raises(sw.UsageError, match=r"only read.*--to"):
        convert(MetaLlama(1, 0).save(tmp_path / "meta"))


def test_a_scaling_factor_that_is_not_stored_is_reported(tmp_path):
    source = MetaLlama(1, 0).save(tmp_path / "meta")
    edit_json(source / "params.json", use_scaled_rope=True)
    assert "Llama 3.2 use 32" in sw.convert_checkpoint(source, tmp_path / "hf", to="hf").notes[0]
    assert open_model(source).config["rope_scaling"]["factor"] == 8
    edit_json(source / "params.json", rope_scaling_factor=32)
    assert open_model(source).config["rope_scaling"]["factor"] == 32
