"""The trainer beside transformers, PEFT and torch's own AdamW."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from shardwise.data import DataOptions, byte_tokenizer, prepare
from tests.models import FAMILY_NAMES
from tests.train.common import DEFAULTS, MOE, column, documents_of, load, mean_loss, metrics


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_the_trajectory_is_that_of_a_plain_loop(shop, family):
    steps = 10 if family in ("llama", "mixtral") else 3
    out = shop.train(shop.model(family), steps=steps, router_loss=0.0, eps=1e-4)
    model = load(shop.model(family))
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, DEFAULTS["weight_decay"]), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-4)
    for record in metrics(out):
        loss = mean_loss(model, shop.documents(record["step"]))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        for group in optimizer.param_groups:
            group["lr"] = record["lr"]
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        load(out / "model").state_dict(), model.state_dict(), rtol=0, atol=1e-5
    )


def test_the_router_loss_is_transformers_for_each_row_and_layer(shop):
    (record,) = metrics(shop.train(shop.model("mixtral"), steps=1, router_loss=2.0))
    model, rows, losses = load(shop.model("mixtral")), shop.documents(1), []
    for row in rows:
        outputs = [model(ids[None], output_router_logits=True).router_logits for ids, _ in row]
        for layer in zip(*outputs, strict=True):
            losses.append(load_balancing_loss_func((torch.cat(layer),), 5, top_k=2))
    balance = torch.stack(losses).mean()
    (mean_loss(model, rows) + 2.0 * balance).backward()
    assert record["aux_loss"] == pytest.approx(balance.item(), rel=1e-5)
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    real_tokens = sum(len(ids) for row in rows for ids, _ in row)
    assert [sum(load) for load in record["expert_load"].values()] == [2 * real_tokens] * 3


def test_the_held_out_loss_is_that_of_the_exported_model(shop):
    out = shop.train(shop.model(MOE), steps=2, eval_data=(shop.held_out,))
    dataset = prepare(shop.held_out, byte_tokenizer(), DataOptions(seq_len=DEFAULTS["seq_len"]))
    expected = mean_loss(load(out / "model"), documents_of(dataset.batch(range(len(dataset)))))
    assert column(out, "eval_loss") == [None, pytest.approx(expected.item(), rel=1e-5)]


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("mixtral", ()),
        ("granitemoe", ("experts",)),
        ("qwen3_moe", ()),
        ("olmoe", ("down_proj,q_proj",)),
        ("phi3", ()),
    ],
)
def test_the_adapter_in_peft_equals_the_merged_model_and_the_run(shop, family, targets):
    base, layout = shop.model(family), {} if family == "phi3" else {"ep": 2}
    options = {"lora": 3, "lora_targets": targets, "lr": 2e-2, "eval_data": (shop.data,)}
    out = shop.train(base, steps=4, **options, **layout)
    ids = shop.documents(1)[0][0][0][None]
    merged, adapted = load(out / "model"), PeftModel.from_pretrained(load(base), out / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=0, atol=1e-4)
    assert (merged(ids).logits - load(base)(ids).logits).abs().max() > 0.05
    dataset = prepare(shop.data, byte_tokenizer(), DataOptions(seq_len=DEFAULTS["seq_len"]))
    loss = mean_loss(merged, documents_of(dataset.batch(range(len(dataset)))))
    assert column(out, "eval_loss")[-1] == pytest.approx(loss.item(), rel=1e-5)


def test_lora_gradients_are_those_of_peft(shop):
    base, options = shop.model("mixtral"), {"lora": 3, "lr": 2e-2, "schedule": "constant"}
    longer = shop.train(base, steps=3, router_loss=0.0, **options)
    shorter = shop.train(base, steps=2, router_loss=0.0, **options)
    model = PeftModel.from_pretrained(load(base), shorter / "adapter", is_trainable=True)
    mean_loss(model, shop.documents(3)).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.requires_grad])
    assert column(longer, "grad_norm")[2] == pytest.approx(norm.item(), rel=1e-5)


def test_the_export_keeps_the_sources_names_and_files(shop):
    source = Path(shop.model("mixtral", eos_token_id=258))
    exported = shop.baseline(str(source), steps=2) / "model"
    names = [load_file(folder / "model.safetensors").keys() for folder in (source, exported)]
    assert names[0] == names[1]
    for name in ("generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (exported / name).read_bytes() == (source / name).read_bytes()
    before, after = (json.loads((f / "config.json").read_text()) for f in (source, exported))
    assert before.items() <= after.items()
    assert (exported.parent / "training.png").read_bytes().startswith(b"\x89PNG")


def test_a_template_that_was_given_is_exported(shop, tmp_path):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (tmp_path / "own.jinja").write_text(template)
    out = shop.train(shop.model("llama"), steps=1, chat_template=str(tmp_path / "own.jinja"))
    assert AutoTokenizer.from_pretrained(out / "model").chat_template == template


def test_an_export_that_rounds_the_update_away_warns(shop, capfd):
    out = shop.train(shop.model("llama"), steps=2, lora=2, lr=1e-5, export_dtype="bf16")
    assert "--export-dtype fp32" in capfd.readouterr().err
    shop.train(shop.model("llama"), out, steps=2, lora=2, lr=1e-5, export_dtype="fp32")
    assert "--export-dtype" not in capfd.readouterr().err
    assert load_file(out / "model" / "model.safetensors")["lm_head.weight"].dtype == torch.float32


def test_bf16_compute_keeps_updates_that_bf16_weights_would_lose(shop):
    options = {"lr": 1e-4, "schedule": "constant", "warmup": 0, "export_dtype": "fp32"}
    out = shop.train(shop.model("llama"), dtype="bf16", **options)
    before, after = (
        load(folder).model.norm.weight for folder in (shop.model("llama"), out / "model")
    )
    # Near 1, bf16 values are 4e-3 apart.
    assert 3e-4 < (after - before).abs().median() < 1.1e-3


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "phi3",
            {
                "rope_parameters": {
                    "rope_type": "longrope",
                    "short_factor": [1.0] * 4,
                    "long_factor": [9.0] * 4,
                },
                "original_max_position_embeddings": 28,
            },
        ),
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 9.0},
                "max_position_embeddings": 20,
            },
        ),
    ],
)
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "sequence_parallel": True, "micro_batch": 2}])
def test_rotary_frequencies_follow_each_documents_own_length(shop, family, settings, layout):
    folder, total, tokens = shop.model(family, **settings), 0.0, 0
    for row in shop.documents(1):
        for document in row:
            # A dynamic embedding remembers the longest text that it has met.
            model, count = (
                AutoModelForCausalLM.from_pretrained(folder),
                int((document[1] != -100).sum()),
            )
            total, tokens = total + mean_loss(model, [[document]]).item() * count, tokens + count
    out = shop.train(folder, steps=1, **layout)
    assert column(out, "loss") == pytest.approx([total / tokens], rel=1e-6)
