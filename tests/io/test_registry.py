"""Layouts that users add."""

import pytest

from jaxrank import Comparisons, DataError, Scores
from jaxrank.io import LAYOUTS, Layout, register_layout


@pytest.fixture(autouse=True)
def restore_registry():
    layouts = dict(LAYOUTS)
    yield
    LAYOUTS.clear()
    LAYOUTS.update(layouts)


def test_registered_layout_is_found_by_its_header(read, assert_data_equal):
    text = "Export\nVon;Für;Note;Stand;n\ng;a;1,5;fertig;3\ng;b;6;Entwurf;4\nh;?;2;FERTIG;1"
    with pytest.raises(DataError, match="'Von', 'Für', 'Note', 'Stand', 'n' fit no known layout"):
        read(text)
    columns = {"grader": "Von", "item": "Für", "score": "Note"}
    layout = Layout(columns=columns, where={"Stand": ["fertig"]}, ignore=["n"], missing=["?"])
    register_layout("portal", layout)
    for data in read(text), read(text, layout="portal"):
        assert_data_equal(data, Scores(["a"], [1.5], ["g"]))
        assert data.notes[-1].startswith("Read as the portal layout")


def test_transform_reshapes_the_table(read, assert_data_equal):
    def split_results(columns):
        pairs = (result.split(" beat ") for result in columns["Game"])
        return [{"winner": winner, "loser": loser} for winner, loser in pairs]

    register_layout("league", Layout(signature=["Game", "Venue"], transform=split_results))
    assert_data_equal(read("Game,Venue\na beat b,x\n,\n"), Comparisons(["a"], ["b"]))


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("marks", Layout(), "cannot be replaced"),
        ("x", Layout("table"), "shape must be"),
        ("x", Layout(columns={"judge": "J"}), "'judge' is not a role"),
    ],
)
def test_invalid_layout_raises(name, layout, message):
    with pytest.raises(DataError, match=message):
        register_layout(name, layout)
