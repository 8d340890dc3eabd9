"""DPO beside TRL, an objective of one's own beside transformers, and both on any layout."""

import importlib
import re
import shutil

import datasets
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from trl import DPOConfig, DPOTrainer

import shardwise as sw
from shardwise.data import byte_tokenizer, rows_for_step
from shardwise.train.job import loop
from shardwise.train.own_code import fingerprint
from shardwise.train.spec import OWN_CODE, FastPaths
from shardwise.train.stages import loss as stage_loss
from shardwise.train.trials import cache
from tests.train.common import (
    DEFAULTS,
    DENSE,
    MOE,
    assert_same_trajectory,
    assert_same_weights,
    column,
    load,
    metrics,
    name_of,
    pairs,
    stored,
)

# Like most, it prints something after a reply's end of turn.
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
PAIRS = pairs(14)
DPO = {"objective": "dpo", "data": PAIRS, "batch": 5, "steps": 4, "eps": 1e-4, "dpo_beta": 0.3}
WEIGHTED = [
    {"prompt": each["prompt"], "completion": each["chosen"], "weight": number % 4 / 2}
    for number, each in enumerate(pairs(40))
]


def focal(logprobs, sample):
    """Not linear, and with another weight for each token."""
    if not sample.columns["weight"]:
        return 0
    places = torch.arange(1, len(logprobs) + 1) + sample.tokens % 3
    loss = sample.columns["weight"] * (-logprobs / places).sum().sqrt()
    return loss, {"length": len(logprobs), "first": logprobs[0]}


def noisy(logprobs, sample):
    return focal(logprobs * torch.rand_like(logprobs), sample)


OWN = {"objective": noisy, "data": WEIGHTED, "batch": 5, "steps": 4, "eps": 1e-4}


def as_text(rows):
    return [{part: turns[0]["content"] for part, turns in row.items()} for row in rows]


def implicit(rows):
    return [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]


def trl_trainer(model, rows, folder, **arguments):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    config = DPOConfig(
        str(folder), beta=DPO["dpo_beta"], max_length=DEFAULTS["seq_len"], use_cpu=True, bf16=False,
        gradient_checkpointing=False, report_to=[], router_aux_loss_coef=0.0,
    )  # fmt: skip
    table = datasets.Dataset.from_list(rows)
    return DPOTrainer(
        model, args=config, train_dataset=table, processing_class=tokenizer, **arguments
    )


@pytest.mark.parametrize(
    ("family", "rows", "template", "lora"),
    [
        ("llama", PAIRS, TEMPLATE, False),
        (MOE, implicit(PAIRS), TEMPLATE, False),
        (DENSE, as_text(PAIRS), "none", True),
    ],
    ids=["chat", "implicit", "text on an adapter"],
)
def test_dpo_takes_trls_steps(shop, tmp_path, family, rows, template, lora):
    start, model, others = shop.model(family), load(shop.model(family)), {}
    if lora:
        config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(model, config).save_pretrained(start := tmp_path / "adapter")
        model = PeftModel.from_pretrained(load(shop.model(family)), start, is_trainable=True)
    else:
        others = {"ref_model": load(start)}
    # With no memory, Adam's first moment is the last gradient.
    options = {"beta1": 0.0, "clip": 0, "weight_decay": 0.0, "router_loss": 0.0}
    out = shop.train(start, **DPO | options | {"data": rows, "chat_template": template})

    trainer = trl_trainer(model, rows, tmp_path, **others)
    trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), betas=(0.0, 0.999), eps=1e-4, weight_decay=0)
    for record in metrics(out):
        picked = rows_for_step(len(rows), seed=DEFAULTS["seed"], step=record["step"], batch=5)
        batch = trainer.data_collator([trainer.train_dataset[row] for row in picked])
        optimizer.zero_grad()
        (loss := trainer.compute_loss(trainer.model.train(), batch)).backward()
        logged = {name: values[-1] for name, values in trainer._metrics["train"].items()}
        assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
        for ours, theirs in {
            "margin": "margins",
            "accuracy": "accuracies",
            "chosen_reward": "chosen",
        }.items():
            assert record[ours] == pytest.approx(logged[f"rewards/{theirs}"], abs=1e-5), ours
        optimizer.param_groups[0]["lr"] = record["lr"]
        optimizer.step()
    assert record["margin"] != 0

    def our_name(name):
        name = name.removeprefix("base_model.model.").replace(".default.weight", "")
        return name.replace(".lora_A", ".weight_lora_a").replace(".lora_B", ".weight_lora_b")

    assert_gradients(out, {our_name(name): p.grad for name, p in trained.items()})


def assert_gradients(out, expected):
    ours, largest = stored(out, "optimizer/exp_avg/"), max(x.abs().max() for x in expected.values())
    assert ours.keys() == expected.keys()
    for name, grad in expected.items():
        scale = max(grad.abs().max(), 1e-2 * largest)
        torch.testing.assert_close(ours[name], grad, rtol=0, atol=1e-4 * scale, msg=name)


def with_paths(monkeypatch, paths):
    remembered = cache.remembered

    def forced(*arguments):
        findings = remembered(*arguments)
        return type(findings)(findings.survey, paths, depth=findings.depth)

    monkeypatch.setattr(cache, "remembered", forced)


@pytest.mark.parametrize(
    ("family", "head", "layout"),
    [
        ("gemma2", "fused", {}),
        ("phi", "fused", {"tp": 2}),
        (MOE, "chunks", {"tp": 2}),
        (DENSE, "whole", {}),
    ],
)
def test_an_own_objective_gets_transformers_gradient(shop, monkeypatch, family, head, layout):
    with_paths(monkeypatch, FastPaths(head=head))
    monkeypatch.setattr(stage_loss, "_CPU_BYTES", 20_000)
    extra = {"gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8}}.get(family, {})
    folder, rows = shop.model(family, **extra), WEIGHTED[:9]
    options = {"data": rows, "steps": 1, "beta1": 0.0, "clip": 0, "router_loss": 0.0}
    # One step takes every row, which holds one sample or two.
    size = len(shop.dataset(rows, objective="own"))
    out = shop.train(folder, objective=focal, batch=size, **options, **layout)

    model, tokenizer, losses, lengths = load(folder), byte_tokenizer(), [], []
    for row in rows:
        ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_dict=False)
        ids, length = torch.tensor(ids), len(row["completion"][0]["content"]) + 1
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
        sample = sw.Sample({"weight": row["weight"]}, ids[-length:], (length,))
        losses.append(focal(logprobs[-length:], sample)[0] if row["weight"] else 0)
        lengths += [length] * bool(row["weight"])
    (loss := sum(losses) / len(rows)).backward()
    (record,) = metrics(out)
    assert size < len(rows)
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert record["length"] == pytest.approx(sum(lengths) / len(lengths))
    assert_gradients(out, {name: p.grad for name, p in model.named_parameters()})


def assert_same_run(out, expected):
    assert_same_trajectory(out, expected)
    for ours, theirs in zip(metrics(out), metrics(expected), strict=True):
        assert list(ours) == list(theirs)
        for name in theirs.keys() & {"margin", "eval_margin", "accuracy", "length", "first"}:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-5), name
    assert_same_weights(out, expected)


# Each run stops halfway, and resumes on the second layout.
LAYOUTS = [
    ({"dp": 2, "micro_batch": 1}, {"tp": 2, "sequence_parallel": True}),
    ({"ep": 2, "cp": 2, "recompute": True}, {"pp": 2}),
    pytest.param(
        {"cp": 3, "tp": 2}, {"cp": 2, "pp": 2, "replicas": 2}, marks=pytest.mark.exhaustive
    ),
    pytest.param({"dp": 2, "tp": 2, "pp": 2}, {"dp": 6, "ep": 3}, marks=pytest.mark.exhaustive),
]


@pytest.mark.parametrize(("first", "second"), LAYOUTS, ids=name_of)
@pytest.mark.parametrize("objective", [DPO, OWN], ids=["dpo", "own"])
def test_any_layout_and_any_resume_give_one_process(shop, objective, first, second):
    options = objective | {"eval_split": 3, "eval_every": 2}
    out = shop.train(shop.model(MOE), stop_at=2, **options, **first)
    shop.train(shop.model(MOE), out, **options, **second)
    assert_same_run(out, shop.baseline(shop.model(MOE), **options))


def test_a_model_that_cannot_pack_takes_a_pair_as_two_rows(shop, monkeypatch):
    expected = shop.baseline(shop.model(DENSE), **DPO)
    with_paths(monkeypatch, OWN_CODE)
    assert_same_run(shop.train(shop.model(DENSE), **DPO), expected)
    assert_same_run(shop.train(shop.model(DENSE), pp=2, **DPO), expected)


def test_the_reference_is_computed_once_and_again_only_if_it_is_lost(shop, monkeypatch):
    model, loads, load_reference = shop.model(DENSE), [], loop.load_reference
    expected = shop.baseline(model, **DPO)
    monkeypatch.setattr(loop, "load_reference", lambda *x: loads.append(load_reference(*x)))
    out = shop.train(model, stop_at=1, **DPO)
    shop.train(model, out, stop_at=2, **DPO)
    assert len(loads) == 1
    (values,) = (out / "reference").glob("*.f32")
    values.write_bytes(bytes(values.stat().st_size))
    shop.train(model, out, stop_at=3, **DPO)
    shutil.rmtree(out / "reference")
    shop.train(model, out, **DPO)
    assert len(loads) == 3
    assert_same_run(out, expected)


def test_a_time_limit_keeps_what_the_reference_has_scored(shop):
    run = shop.run(shop.model(DENSE), out := shop.new_folder(), time_limit=0, **DPO)
    assert (run.step, run.stopped, run.metrics, run.model) == (0, "time_limit", [], None)
    (values,) = (out / "reference").glob("*.f32")
    before = values.read_bytes()
    shop.train(shop.model(DENSE), out, **DPO)
    assert before and values.read_bytes().startswith(before)
    assert_same_run(out, shop.baseline(shop.model(DENSE), **DPO))


def test_dpo_can_be_written_as_an_own_objective_against_another_reference(shop):
    def dpo(logprobs, sample):
        chosen, rejected = (logprobs - sample.reference).split(sample.lengths)
        return -torch.nn.functional.logsigmoid(0.3 * (chosen.sum() - rejected.sum()))

    model, other = shop.model(DENSE), shop.baseline(shop.model(DENSE)) / "model"
    ours = shop.train(model, reference=other, **DPO | {"objective": dpo})
    assert_same_trajectory(ours, shop.train(model, reference=other, **DPO))
    assert column(ours, "loss")[0] != pytest.approx(column(shop.baseline(model, **DPO), "loss")[0])
    with pytest.raises(sw.UsageError, match=r"same network.*rms_norm_eps"):
        shop.train(model, reference=shop.model(DENSE, rms_norm_eps=0.1), **DPO)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda logprobs, sample: -logprobs, "tensor of shape"),
        (lambda logprobs, sample: None, "is None"),
        (lambda logprobs, sample: -logprobs.mean().item(), "no gradient"),
        (lambda logprobs, sample: sample.reference.sum(), "Pass reference="),
        (lambda logprobs, sample: (logprobs.sum(), {"loss": 1}), "logs 'loss'"),
    ],
)
def test_a_mistake_in_an_objective_is_named(shop, objective, message):
    with pytest.raises(sw.UsageError, match=message):
        shop.train(shop.model(DENSE), objective=objective)


def test_a_resume_with_another_objective_is_refused(shop):
    def scaled(by):
        return lambda logprobs, sample: -by * logprobs.mean()

    out = shop.train(shop.model(DENSE), objective=scaled(1), stop_at=1)
    for other in (scaled(2), "sft", lambda logprobs, sample: -logprobs.sum()):
        with pytest.raises(sw.UsageError, match="the objective is another function"):
            shop.train(shop.model(DENSE), out, objective=other)
    assert len(shop.run(shop.model(DENSE), out, objective=scaled(1), stop_at=2).metrics) == 2


def fingerprint_of(source):
    exec("import argparse, dataclasses, functools, torch\n" + source, names := {"__name__": "cell"})
    return fingerprint(names["f"])


@pytest.mark.parametrize(
    "source",
    [
        "B = 0.@\ndef g(x): return x * B\ndef f(x, s): return g(x).sum()",
        "def f(x, s): return x.log@p()",
        "f = functools.partial(lambda x, s, kind: x, kind='ipo@')",
        "def f(x, s, kind='ipo@'): return x",
        "f = (lambda kind: lambda x, s: kind)('ipo@')",
        "B = @\ndef f(x, s): return sum(B * each for each in x)",
        "W = {'math': [@], 'all': {'a', 'b'}}\ndef f(x, s): return W",
        "W = torch.tensor([0, @])\ndef f(x, s): return W",
        "args = argparse.Namespace(beta=@)\ndef f(x, s): return args.beta",
        "g = [0, torch.relu, torch.tanh][@]\ndef f(x, s): return g(x)",
        "@functools.cache\ndef g(): return @\ndef f(x, s): return g()",
        "class F:\n def __call__(s, x, y): return s.b\nf = F()\nf.b = @",
        "class F:\n __slots__ = 'b',\n def __call__(s, x, y): return s.b\nf = F()\nf.b = @",
        "class G:\n b = @\nclass F(G):\n def loss(s, x, y): return s.b\nf = F().loss",
        "class F(torch.nn.Module):\n g = staticmethod(lambda: @)\nf = F()",
    ],
)
def test_a_fingerprint_follows_code_and_values_but_not_where_they_stand(source):
    first, second = (re.sub("@(?!f)", digit, source) for digit in "12")
    assert fingerprint_of(first) == fingerprint_of("\n# moved\n" + first) != fingerprint_of(second)


def test_a_fingerprint_ignores_a_global_that_is_named_like_an_attribute():
    source = "def f(x, sample): return sample.tokens\ntokens = "
    assert fingerprint_of(source + "1") == fingerprint_of(source + "2")


def test_workers_run_an_imported_objective_as_it_is_in_memory(shop, tmp_path, monkeypatch):
    (tmp_path / "own_losses.py").write_text("SCALE = 1\ndef f(x, s): return -SCALE * x.mean()")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_losses")
    module.SCALE = 3
    alone, split = (
        sw.evaluate(
            model=shop.model(DENSE), data=shop.held_out, objective=module.f, seq_len=46, tp=tp
        )
        for tp in (1, 2)
    )
    assert split == pytest.approx(alone, rel=1e-5)
