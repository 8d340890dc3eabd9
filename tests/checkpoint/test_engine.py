import io
import os
import pickle
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.checkpoint.containers import pickles, torch_save
from shardwise.checkpoint.engine import files, lazy
from shardwise.checkpoint.engine.assemble import Block, assemble
from shardwise.checkpoint.engine.computed import InMemory
from shardwise.checkpoint.engine.files import Extent, FileTensor
from shardwise.checkpoint.engine.output import write_file
from shardwise.layout import Box, Part
from tests.checkpoint.common import assert_same_bits


@st.composite
def boxes(draw, shape):
    ends = [sorted(draw(st.sets(st.integers(0, size), min_size=2, max_size=2))) for size in shape]
    return Box(tuple(low for low, _ in ends), tuple(high - low for low, high in ends))


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    values = torch.arange(7 * 9 * 11, dtype=torch.float32)
    (path := tmp_path_factory.mktemp("engine") / "numbers").write_bytes(values.numpy().tobytes())
    return values, Extent.of(path)


@settings(max_examples=200)
@given(data=st.data())
def test_any_box_of_any_strided_view_in_any_buffer_size(numbers, data):
    values, file = numbers
    view = values.view(7, 9, 11)[
        tuple(slice(None, None, data.draw(st.integers(1, 3))) for _ in "xyz")
    ]
    view = view.permute(data.draw(st.permutations(range(3))))
    box = data.draw(boxes(view.shape))
    stored = FileTensor("view", file, view.dtype, view.shape, view.stride())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "CHUNK_ELEMENTS", data.draw(st.integers(1, 800)))
        patch.setattr(files, "_BUFFER_BYTES", data.draw(st.integers(4, 4000)))
        patch.setattr(files, "_SKIPPED_GAP_BYTES", data.draw(st.integers(1, 400)))
        patch.setattr(lazy, "_BAND_BYTES", data.draw(st.integers(4, 4000)))
        patch.setattr(files, "_TILE", data.draw(st.integers(1, 12)))
        streamed = b"".join(map(bytes, stored.window(box).mT.stream()))
    assert streamed == view[box.slices].mT.contiguous().numpy().tobytes()


def test_a_part_reads_only_its_own_bytes(tmp_path, monkeypatch):
    values, counts, preadv = torch.randn(50, 4096), [], os.preadv
    (tmp_path / "file").write_bytes(values.numpy().tobytes())
    stored = FileTensor("w", Extent.of(tmp_path / "file"), values.dtype, values.shape)
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    out = torch.empty(20, 1024)
    lazy.read_part("w", stored, Part.of(values.shape, [[range(10, 30)], [range(1024, 2048)]]), out)
    assert torch.equal(out, values[10:30, 1024:2048])
    assert sum(counts) == out.nbytes


def test_a_transpose_reads_each_row_once_a_band(tmp_path, monkeypatch):
    values, reads, preadv = torch.randn(50, 4096), [], os.preadv
    (tmp_path / "file").write_bytes(values.numpy().tobytes())
    stored = FileTensor("w", Extent.of(tmp_path / "file"), values.dtype, values.shape)
    monkeypatch.setattr(os, "preadv", lambda *args: reads.append(1) or preadv(*args))
    monkeypatch.setattr(lazy, "CHUNK_ELEMENTS", 4096)
    monkeypatch.setattr(lazy, "_BAND_BYTES", values.nbytes // 2)
    assert b"".join(map(bytes, stored.mT.stream())) == values.T.contiguous().numpy().tobytes()
    assert len(reads) == 2 * 50


def test_blocks_that_no_straight_cut_separates():
    values = torch.arange(9.0).view(3, 3)
    pinwheel = [
        ((0, 0), (1, 2)),
        ((0, 2), (2, 1)),
        ((2, 1), (1, 2)),
        ((1, 0), (2, 1)),
        ((1, 1), (1, 1)),
    ]
    blocks = [Block(Box(*box), InMemory(values[Box(*box).slices]), "a block") for box in pinwheel]
    assert torch.equal(assemble("w", (3, 3), blocks).load(Box.whole((3, 3))), values)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_we_save_and_we_read_what_it_saves(tmp_path, mmap):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)  # Every NaN among them.
    dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int64)
    tensors = {str(dtype): bits.clone().view(dtype).view(8, -1)[1:, 3:].T for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    torch.save(tensors, tmp_path / "theirs")
    read = torch_save.Saved(Extent.of(tmp_path / "theirs")).state_dict()
    write_file(tmp_path / "ours", torch_save.content(read))
    assert_same_bits(torch.load(tmp_path / "ours", weights_only=True, mmap=mmap), tensors)


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
DATA = st.recursive(
    SCALARS | st.sets(st.integers()) | st.frozensets(st.text()),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(SCALARS, inner)
        | st.dictionaries(st.text(), inner).map(OrderedDict)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(DATA, st.integers(2, 5))
def test_a_pickle_survives_being_read_as_records(value, protocol):
    records = pickles.load(io.BytesIO(pickle.dumps(value, protocol)))
    assert pickles.is_data(records)
    assert pickle.loads(pickles.dump(records)) == value
