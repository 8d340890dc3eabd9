"""Experts spread over ranks, against transformers' eager module on one."""

import copy

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import shardwise as sw
from shardwise.parallel.expert_parallel import shard_experts
from shardwise.parallel.token_dispatch import Dispatch
from shardwise.tensor.api import shard_tensor
from shardwise.tensor.comm.transport import record_collectives
from tests.pool import run

EXPERTS, TOP_K, HIDDEN, WIDTH = 7, 3, 12, 9
TOKENS = [9, 0, 14, 6]  # Rank 1 has none.


def choices(tokens, among=EXPERTS):
    return torch.rand(tokens, among).topk(TOP_K).indices


def bits_survive():
    rank, mesh = dist.get_rank(), sw.Mesh(ep=4, etp=1)
    ids = [choices(tokens) for tokens in TOKENS]
    ids[0][2] = -1
    # Random bits, NaNs among them, in rows of no round length.
    hidden = [torch.randint(-(2**15), 2**15, (n, 1001), dtype=torch.int16) for n in TOKENS]
    weights = [torch.rand(tokens, TOP_K, dtype=torch.float64) for tokens in TOKENS]
    dispatch = Dispatch(ids[rank], EXPERTS, mesh)
    arrived = dispatch.send(hidden[rank].view(torch.bfloat16), ids[rank].int(), weights[rank])
    ours = torch.isin(torch.cat(ids), torch.arange(EXPERTS).tensor_split(4)[rank])
    expected = [torch.cat(each)[ours.any(dim=1)] for each in (hidden, ids, weights)]
    assert torch.equal(arrived[0].view(torch.int16), expected[0])
    assert torch.equal(arrived[1].long(), expected[1]) and torch.equal(arrived[2], expected[2])
    assert dispatch.slots == ours.sum()

    # A token's results are summed in fp32, and rounded once, to even.
    values = torch.randn(4, sum(TOKENS), 64).bfloat16()
    owners = torch.arange(EXPERTS).tensor_split(4)
    went = torch.stack([torch.isin(torch.cat(ids), held).any(dim=1) for held in owners])
    total = (values.double() * went[..., None]).sum(dim=0).bfloat16().split(TOKENS)[rank]
    assert torch.equal(dispatch.combine(values[rank][went[rank]]), total)


def test_rows_arrive_bit_for_bit_and_results_are_rounded_once():
    run(4, bits_survive)


def eager_experts(family):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_local_experts": EXPERTS}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = AutoConfig.for_model(family, vocab_size=8, num_experts_per_tok=TOP_K, **sizes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    module = model.model.layers[0].mlp.experts
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    return module


def layer_matches(family, ep, etp, over_tp, among):
    rank, whole, group = dist.get_rank(), eager_experts(family), sw.Mesh(ep=ep, etp=etp)
    tensor_mesh = sw.Mesh(tp=4) if over_tp else sw.Mesh(ranks=[rank], tp=1)
    module = copy.deepcopy(whole)
    layouts = shard_experts(module, group=group, tensor_mesh=tensor_mesh, gradient_scale=1.0)
    ids, (x, grad) = choices(sum(TOKENS), among), torch.randn(2, sum(TOKENS), HIDDEN)
    x, weights = x.requires_grad_(), torch.rand(ids.shape, requires_grad=True)
    expected = whole(x, ids, weights)
    expected.backward(grad)

    def own(tensor):
        return tensor.detach() if over_tp else tensor.detach().split(TOKENS)[rank]

    inputs, saved = [own(x).requires_grad_(), own(ids), own(weights).requires_grad_()], []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with record_collectives() as log:
        with keep:
            out = module(*inputs)
        out = out.local() if over_tp else out
        out.backward(own(grad))
    ours = out, inputs[0].grad, inputs[2].grad
    torch.testing.assert_close(ours, tuple(map(own, (expected, x.grad, weights.grad))))
    for name, parameter in module.named_parameters():
        part = shard_tensor(whole.get_parameter(name).grad, group, layouts[name].placements)
        torch.testing.assert_close(parameter.grad, part.local())

    assert sum(each.kind == "all_to_all" for each in log) == (0 if over_tp else 5)
    slots = int(torch.isin(ids, torch.arange(EXPERTS).tensor_split(ep)[rank // etp]).sum())
    inner = module.down_proj.shape[1 if module.is_transposed else 2]
    widths = {inner, 2 * inner}  # Only the experts' rows are this wide.
    rows = {len(t) for t in saved if t.ndim == 2 and t.shape[1] in widths}
    assert rows and rows <= {slots, max(slots, 1)}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("over_tp", [False, True])
@pytest.mark.parametrize(("ep", "etp", "among"), [(4, 1, EXPERTS), (2, 2, EXPERTS), (4, 1, 4)])
def test_a_layer_matches_with_five_all_to_alls_and_rows_for_its_own_slots(
    family, over_tp, ep, etp, among
):
    """Among the first 4 experts, two of 4 ranks get nothing."""
    run(4, layer_matches, family, ep, etp, over_tp, among)
