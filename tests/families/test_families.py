import pytest

from shardwise import Mesh, UsageError
from shardwise.families import FAMILIES, family_of, lookup, matches
from shardwise.layout import Layout
from tests.models import FAMILY_NAMES, tiny_model


def test_every_family_has_a_test_model():
    assert set(FAMILY_NAMES) == set(FAMILIES)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_the_table_fits_transformers_model_and_splits_every_matrix(name):
    model = tiny_model(name)
    config = model.config.to_dict()
    family = family_of(config)
    table = family.table(config)
    if family.experts:
        widths = family.experts.width_table(family.sizes(config))
        table |= {f"{family.experts.module}.{key}": shard for key, shard in widths.items()}
    for key, parameter in model.named_parameters():
        placement = lookup(table, key)
        if placement is not None:
            assert (
                Layout(parameter.shape, Mesh(tp=2), [placement]).part(0).local_shape
                < parameter.shape
            )
        else:
            assert parameter.ndim == 1 or matches(key, f"{family.experts.router}.weight")


def test_a_pattern_matches_whole_components():
    assert matches("model.layers.0.mlp.up_proj.weight", "up_proj.weight")
    assert not matches("model.layers.0.mlp.gate_up_proj.weight", "up_proj.weight")


def test_an_unknown_family_is_named_beside_the_known():
    with pytest.raises(UsageError, match=r"'gpt2'.*llama"):
        family_of({"model_type": "gpt2"})


def test_a_mistral_whose_layers_alternate_is_refused():
    config = {"model_type": "mistral", "layer_types": ["sliding_attention"] * 2}
    assert family_of(config) is FAMILIES["mistral"]
    with pytest.raises(UsageError, match="layer_types"):
        family_of(config | {"layer_types": ["full_attention", "sliding_attention"]})
