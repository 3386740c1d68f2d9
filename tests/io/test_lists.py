import pytest

from jaxrank import DataError
from jaxrank.io import read_authors, read_graders, read_roster
from jaxrank.io.lists import IdTable


def test_rosters_and_staff(save_file):
    assert read_roster(save_file("Class list\nName;Student ID\nx;007\n\ny;7\ny;7\n")).tolist() == [
        "007",
        "7",
    ]
    assert read_graders(save_file("staff\nta1\n")).tolist() == ["ta1"]


def test_roster_without_a_header_raises(save_file):
    with pytest.raises(DataError, match="none is the item: name one 'item'"):
        read_roster(save_file("s01\ns02\n"))


def test_teams(save_file):
    teams = read_authors(save_file("Student,Team\ns1,red\ns2,red\ns3,blue"))
    assert teams["item"].tolist() == ["red", "red", "blue"]
    assert teams["author"].tolist() == ["s1", "s2", "s3"]


def test_teams_of_several_assignments_are_not_merged(save_file):
    path = save_file("team,student,assignment\nred,s1,x\nred,s2,y")
    with pytest.raises(
        DataError, match=r"line 3.*'red' has its authors listed for several assignments"
    ):
        read_authors(path)
    assert IdTable(path, "authors").read_columns({"assignment": "y", "term": "1"})[
        "author"
    ].tolist() == ["s2"]


@pytest.mark.parametrize(
    "text",
    [
        "Team,Member 1,Member 2\nred,s1,s2\n\nblue,s3,",
        'Group,Members\nred,"s1, s2"\nblue,s3',
        "Group,Members\nred,s1; s2;\nblue,s3",
        "name,user_id,group_name,group_id\nx,s1,red,1\ny,s2,red,1\nz,s3,blue,2",
        "Student Number,Group Number\ns1,red\ns2,red\ns3,blue",
    ],
)
def test_teams_in_other_forms(text, save_file):
    teams = read_authors(save_file(text))
    assert list(zip(teams["item"], teams["author"], strict=True)) == [
        ("red", "s1"),
        ("red", "s2"),
        ("blue", "s3"),
    ]


def test_a_comma_in_a_name_is_kept_when_teams_take_several_rows(save_file):
    assert read_authors(save_file('team,members\nred,"x, 1"\nred,"y, 2"'))["author"].tolist() == [
        "x, 1",
        "y, 2",
    ]


def test_placeholder_is_not_on_a_roster(save_file):
    with pytest.raises(DataError, match=r"line 3.*'N/A' is a placeholder"):
        read_roster(save_file("student\ns1\nN/A"))
    teams = IdTable(save_file("team,student\nred,s1\nn/a,s2"), "authors", skip_blank=True)
    assert teams.read_columns()["author"].tolist() == ["s1"]


def test_roster_takes_an_encoding(save_file):
    path = save_file("Students\nstudent,name\nMichał,Łęcki\ns2,".encode("cp1250"))
    with pytest.raises(DataError, match="--encoding"):
        read_roster(path)
    assert read_roster(path, encoding="cp1250").tolist() == ["Michał", "s2"]
    table = IdTable(path, "roster", encoding="cp1250")
    assert (table.read_text("name").tolist(), table.read_text("email")) == (["Łęcki", ""], None)


def test_team_with_two_spellings_raises(save_file):
    with pytest.raises(DataError, match=r"line 3.*'red\.' and 'red'"):
        read_authors(save_file("team,student\nred,s1\nred.,s2"))
