import torch

import shardwise as sw
from shardwise.tensor.dispatch import execute
from tests.pool import run


def _plans_for_new_documents():
    torch.manual_seed(0)
    mesh, x = sw.Mesh(tp=2), torch.randn(9, 2, 4)
    heads = sw.shard_tensor(x, mesh, [sw.Shard(1)])
    sw.attention(heads, heads, heads, [9])
    for lengths in ([4, 5], [1, 1, 7], torch.tensor([2, 0, 7])):
        known = len(execute._plans)
        with sw.record_collectives() as log:
            out = sw.attention(heads, heads, heads, lengths)
        assert len(execute._plans) == known and not log
        torch.testing.assert_close(out.full(), sw.attention(x, x, x, lengths))


def test_new_document_lengths_need_no_new_plan_and_no_communication():
    run(2, _plans_for_new_documents)
