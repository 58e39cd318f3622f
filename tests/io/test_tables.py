import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tsa_jax.io import tables
from tsa_jax.io.layout import Hints, layout_of

VALUES = np.round(np.random.default_rng(0).lognormal(3, 1, (12, 9)), 2)
ROWS, COLUMNS = [f"gène {n}" for n in range(12)], [f"s{n}" for n in range(9)]


def lines(separator=",", decimal=".", corner=("id",), titles=COLUMNS, names=ROWS, quote=""):
    cells = [[f"{value:g}".replace(".", decimal) for value in row] for row in VALUES]
    rows = [[name, *row] for name, row in zip(names, cells, strict=True)] if names else cells
    rows = [[*corner, *titles], *rows] if titles else rows
    return [separator.join(f"{quote}{cell}{quote}" for cell in row) for row in rows]


@pytest.fixture
def read(tmp_path):
    def read(rows, end="\n", **hints):
        (path := tmp_path / "t.csv").write_text(end.join(rows) + end, "utf-8", newline="")
        return tables.read_table(str(path), Hints(**hints), progress=False)

    return read


SPELLINGS = {
    "clean": lines(),
    "semicolons": lines(";", ","),
    "tabs": lines("\t"),
    "tabs and commas": lines("\t", ","),
    "mark": ["\ufeff" + lines(quote='"')[0], *lines()[1:]],
    "quotes": lines(quote='"'),
    "quoted commas": lines(decimal=",", quote='"'),
    "R's corner": lines(corner=("",), quote='"'),
    "R's short header": lines(" ", corner=(), quote='"'),
    "title": ["Liver, 2009", "", *lines()[:5], "", *lines()[5:], "", "  "],
    "padded title": ["Liver" + ";" * 9, ";" * 9, *lines(";", ",", corner=()), ";" * 9],
    "blank margins": [f",{line},," for line in lines()],
    "spaces": lines(" , "),
}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_table(name, end, read):
    table = read(SPELLINGS[name], end)
    assert_array_equal(table.numbers(), VALUES)
    assert (table.rows.names, table.columns.names) == (ROWS, COLUMNS)


@pytest.mark.parametrize("names", [ROWS, None])
@pytest.mark.parametrize("titles", [range(9), [4, 0, 8, 1, 2, 3, 9, 7, 5], np.arange(9) / 2])
def test_a_header_may_be_numbers(titles, names, read):
    table = read(lines(titles=[*map(str, titles)], names=names, corner=("id",) * bool(names)))
    assert_array_equal(table.numbers(), VALUES)


@pytest.mark.parametrize(("corner", "names"), [("GeneID", range(90, 0, -8)), ("t", range(12))])
def test_a_column_that_identifies_or_counts_is_no_feature(corner, names, read):
    assert_array_equal(read(lines(corner=[corner], names=[*map(str, names)])).numbers(), VALUES)


def test_what_can_be_read_two_ways_is_asked(read):
    assert_array_equal(read(lines(titles=None, names=None)).numbers(), VALUES)
    with pytest.raises(ValueError, match=r"row 1 may be a header.*--no-header"):
        read(lines(titles=None))
    assert_array_equal(read(lines(titles=None), header=False).numbers(), VALUES)
    grouped = ["a\tb", "1,250\t7", "980\t2,500"]
    with pytest.raises(ValueError, match="decimals or thousands"):
        read(grouped)
    assert read(grouped, decimal=",").numbers()[0, 0] == 1.25


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("cell", ["", "NA", "NaN", "inf", "n.d.", "1.5", "TRUE"])
def test_a_bad_cell_is_named(cell, transposed, read, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK", 1)
    rows = [line.split(";") for line in lines(";", ",") + lines(";", ",")[1:] * 6]
    rows[70][3] = cell
    table = read(["Title", "", *map(";".join, rows)])
    found = f"holds '{cell}'" if cell else "is empty"
    with pytest.raises(ValueError, match=rf"row 73 \(gène 9\), column 4 \(s2\) {found}"):
        (table.transposed() if transposed else table).numbers()


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([""], "is empty"),
        (lines()[:1], "no rows of numbers"),
        ([*lines()[:4], lines()[4] + ",7", *lines()[5:]], "row 5 has more cells"),
        ([*lines(), *lines()[1:] * 20, lines()[4] + ",7"], "row 254 has more cells"),
        ([*lines(), *lines()[1:] * 20, lines()[4] + ",7,8"], "not a regular table"),
        ([*lines(), "cut,1,2"], r"row 14 \(cut\), column 4 \(s2\) is empty"),
        (["1.5,oops,2.5", *["1.5,3.5,2.5"] * 3], "row 1, column 2 holds 'oops'"),
    ],
)
def test_a_broken_table_says_how(rows, named, read):
    with pytest.raises(ValueError, match=named):
        read(rows).numbers()


def test_other_encodings_and_huge_files_are_refused(tmp_path):
    (path := tmp_path / "t.csv").write_text("\n".join(lines()), "utf-16")
    with pytest.raises(ValueError, match="UTF-8"):
        tables.read_table(str(path), Hints(), progress=False)
    for size in 2**30, 2**33:
        with path.open("w") as file:
            file.write("1,2,3\n" * 500)
            file.truncate(size)
        with pytest.raises(ValueError, match="the limit"):
            tables.read_table(str(path), Hints(), progress=False)


def test_many_titles_above_a_wide_table():
    rows = [
        f"{name}," + ",".join([cell] * 40_000) for name, cell in [("id", "s"), *[("g", "1.5")] * 9]
    ]
    layout = layout_of("t", [*tables._head(iter(["# a note"] * 60 + rows))], Hints())
    assert (layout.skipped, layout.names) == (61, 0)


def test_columns_are_matched_by_name_and_repeats_in_turn(read):
    assert read(lines(), claimed=COLUMNS).rows.names == ROWS
    table = read(lines(titles=list("abacdefgh")))
    assert_array_equal(table.matched_to(list("haba")).numbers(), VALUES[:, [8, 0, 1, 2]])
    with pytest.raises(ValueError, match="lacks 2 of the 3 features: 'b', 'z'"):
        table.matched_to(list("bbz"))
