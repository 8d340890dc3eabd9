import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise import Mesh, Partial, Replicate, Segment, Shard, UsageError
from shardwise.layout import Box, Layout, Part


def held(layout, rank, dim=0):
    return [index for span in layout.part(rank).spans[dim] for index in span]


def test_the_first_ranks_take_the_extra_units():
    layout = Layout([5], Mesh(tp=4), [Shard(0)])
    assert [held(layout, rank) for rank in range(4)] == [[0, 1], [2], [3], [4]]


def test_a_rank_holds_its_share_of_each_segment():
    layout = Layout([6, 2], Mesh(tp=2), [Shard(0, segments=[Segment(3), Segment(3)])])
    assert [held(layout, rank) for rank in range(2)] == [[0, 1, 3, 4], [2, 5]]


def test_units_are_never_cut_even_if_a_rank_gets_nothing():
    layout = Layout([6], Mesh(tp=3), [Shard(0, segments=[Segment(6, unit=3)])])
    assert [held(layout, rank) for rank in range(3)] == [[0, 1, 2], [3, 4, 5], []]


def test_the_first_axis_on_a_dimension_is_outermost():
    layout = Layout([5], Mesh(a=2, b=2), [Shard(0), Shard(-1)])
    assert [held(layout, rank) for rank in range(4)] == [[0, 1], [2], [3], [4]]


def test_spellings_of_one_layout_are_equal():
    plain = Layout([2, 4], Mesh(tp=2), [Shard(1)])
    assert Layout([2, 4], Mesh(tp=2), [Shard(-1, segments=[Segment(0), Segment(4)])]) == plain


def test_a_mesh_is_row_major_over_its_ranks():
    mesh = Mesh(dp=2, tp=3, ranks=[9, 8, 7, 3, 4, 5])
    assert mesh.coordinate(4) == (1, 1)
    assert mesh.submesh(4, "dp") == Mesh(dp=2, ranks=[8, 4])
    assert mesh.submesh(4, "tp") == Mesh(tp=3, ranks=[3, 4, 5])
    assert pickle.loads(pickle.dumps(mesh)) == mesh


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mesh(), "at least one named axis"),
        (lambda: Mesh(tp=0), "tp=0"),
        (lambda: Mesh(tp=2.0), "tp=2.0"),
        (lambda: Mesh(tp=2, ranks=[1, 1]), "2 different ranks"),
        (lambda: Mesh(tp=2).axis("pt"), "no axis 'pt'"),
        (lambda: Segment(5, unit=2), "whole number of units"),
        (lambda: Partial("mean"), "sum, max, min"),
        (lambda: Layout([4], Mesh(tp=2), Shard(0)), "list of 1 placements"),
        (lambda: Layout([4], Mesh(tp=2), [Shard(1)]), "does not have"),
        (lambda: Layout([4], Mesh(tp=2), [Shard(0, segments=[Segment(3)])]), "add up to 3"),
        (
            lambda: Layout(
                [4],
                Mesh(a=2, b=2),
                [Shard(0, segments=[Segment(4, 2)]), Shard(0, segments=[Segment(2)] * 2)],
            ),
            "two lists of segments",
        ),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@st.composite
def layouts(draw):
    segment = st.builds(
        lambda n, unit: Segment(n * unit, unit), st.integers(0, 4), st.integers(1, 3)
    )
    dims = draw(st.lists(st.lists(segment, min_size=1, max_size=3), min_size=1, max_size=3))
    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    choices = [Replicate(), *(Shard(dim, segments=segments) for dim, segments in enumerate(dims))]
    return Layout(
        [sum(segment.size for segment in segments) for segments in dims],
        Mesh(**dict(zip("abc", sizes, strict=False))),
        [draw(st.sampled_from(choices)) for _ in sizes],
    )


def take(full, part):
    local = torch.full(part.local_shape, -1)
    for logical, here in part.boxes():
        local[here.slices] = full[logical.slices]
    return local


@given(layouts())
def test_first_copies_cover_every_element_once(layout):
    count = torch.zeros(layout.shape)
    for rank in filter(layout.is_first_copy, layout.mesh.ranks):
        for box, _ in layout.part(rank).boxes():
            count[box.slices] += 1
    assert (count == 1).all()


@given(layouts(), st.data())
def test_narrowing_a_part_is_narrowing_its_tensor(layout, data):
    full = torch.arange(Box.whole(layout.shape).numel).view(layout.shape)
    part = layout.part(data.draw(st.sampled_from(layout.mesh.ranks)))
    dim = data.draw(st.integers(0, full.ndim - 1))
    start = data.draw(st.integers(0, part.local_shape[dim]))
    length = data.draw(st.integers(0, part.local_shape[dim] - start))
    expected = take(full, part).narrow(dim, start, length)
    assert torch.equal(take(full, part.narrow(dim, start, length)), expected)


def test_a_scalar_is_one_box():
    assert list(Part.whole([]).boxes()) == [(Box((), ()), Box((), ()))]


def test_boxes_that_only_touch_share_nothing():
    assert Box((0, 0), (2, 2)).intersect(Box((2, 0), (2, 2))) is None
    assert Box((0, 0), (2, 3)).intersect(Box((1, 2), (4, 4))) == Box((1, 2), (1, 1))
