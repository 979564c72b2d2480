"""tools/convert.py: a table, however it was saved, gives the right dataset or names the cause."""

import shlex
from datetime import datetime, timedelta

import h5py
import numpy as np
import polars as pl
import pytest

from test_convert import run

NAMES = ["batch", "time", "temp", "valve", "flow", "heater", "profit"]
ROLES = ["--actions", "valve", "heater", "--reward", "profit"]
FLAGS = ["--episode", "batch", "--time", "time", *ROLES]
VALUES = np.random.default_rng(0).uniform(-1, 1, (12, 5)).round(4)
VALUES[:, 2] = (VALUES[:, 2] + 1e9).round(4)  # which float32 would flatten
START = datetime(2024, 1, 31, 23, 55)


def rows(clock="%Y-%m-%d %H:%M:%S", start=START):
    """Three batches of four rows, a minute apart, of which the second passes midnight."""
    return [
        [str(9 + k // 4), (start + timedelta(minutes=k)).strftime(clock), *map(str, values)]
        for k, values in enumerate(VALUES)
    ]


def text(body=None, names=NAMES, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in [names, *(body or rows())])


def changed(row, name, value):
    body = rows()
    body[row][NAMES.index(name)] = value
    return text(body)


def with_column(name, cells):
    return text([[*row, cell] for row, cell in zip(rows(), cells, strict=True)], [*NAMES, name])


def stored(path):
    with h5py.File(path) as file:
        arrays = {name: file[name][()] for name in file if name != "metadata"}
        for name, item in file["metadata"].items():
            arrays[name] = np.array(item.asstr()[()]) if "name" in name else item[()]
    return arrays


@pytest.fixture
def convert(tmp_path):
    """The arrays with what was printed, or else the error."""

    def convert(content, flags=FLAGS):
        out = tmp_path / "my plant.hdf5"
        if isinstance(content, pl.DataFrame):
            content.write_parquet(source := tmp_path / "plant[1].parquet")
        else:
            source = tmp_path / "plant[1].csv"
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        printed, error = run(source, *flags, "--out", out, "--overwrite")
        return error or stored(out) | {"printed": printed}

    return convert


def ends(data, kind="timeouts"):
    return np.flatnonzero(data[kind]).tolist()


def assert_clean(data):
    assert isinstance(data, dict), data
    np.testing.assert_array_equal(data["observations"], VALUES[:, [0, 2]], strict=True)
    np.testing.assert_array_equal(data["actions"], np.float32(VALUES[:, [1, 3]]), strict=True)
    np.testing.assert_array_equal(data["rewards"], np.float32(VALUES[:, 4]), strict=True)
    assert (ends(data), ends(data, "terminals")) == ([3, 7, 11], [])
    assert data["observation_names"].tolist() == ["temp", "flow"]
    assert data["action_names"].tolist() == ["valve", "heater"]
    assert data["reward_name"].tolist() == "profit"


def frame():
    return pl.read_csv(text().encode(), try_parse_dates=True)


SAVED = {
    "clean": text(),
    "tabs": text(separator="\t"),
    "german": text(separator=";").replace(".", ",").replace("1000000000,", "1.000.000.000,"),
    "excel": "\ufeffsep=;\r\n" + text(separator=";", end=";;\r\n") + ";;;\r\n\r\n",
    "old mac": text(end="\r"),
    "title": "Plant 7,,,,,,\n\n" + text(),
    "spaces": text(separator=" , "),
    "quoted": text([[f'"{cell.replace(".", ",")}"' for cell in row] for row in rows()]),
    "index": text([[str(k), *row] for k, row in enumerate(rows())], ["", *NAMES]),
    "shuffled": text(np.random.default_rng(0).permutation(rows()).tolist()),
    "joined": text(rows()[:7]) + text(rows()[5:]),
    "empty column": with_column("note", [""] * 12),
    "steps": text([[row[0], str(k % 4), *row[2:]] for k, row in enumerate(rows())][::-1]),
    "day first": text(rows("%d.%m.%Y %H:%M")[::-1]),
    "month first": text(rows("%m/%d/%Y %I:%M:%S %p")),
    "only the gaps differ": text(rows("%d/%m/%y %H:%M", datetime(2024, 3, 1, 23, 55))),
    "month names": text(rows("%d-%b-%Y %H:%M")),
    "compact": text(rows("%Y%m%d%H%M%S")),
    "bare midnight": text().replace(" 00:00:00", ""),
    "zones": text(rows("%Y-%m-%dT%H:%M:%SZ")).replace("T00:01:00Z", "T02:01:00.0+02:00"),
    "parquet": frame(),
    "zoned parquet": frame().with_columns(pl.col("time").dt.replace_time_zone("Asia/Tokyo")),
    "durations": frame().with_columns(pl.col("time") - START),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_gives_the_same_dataset(convert, name):
    assert_clean(convert(SAVED[name]))


AMBIGUOUS = text(rows("%d/%m/%Y %H:%M", datetime(2024, 1, 2))[:8])
AMBIGUOUS += text(rows("%d/%m/%Y %H:%M", datetime(2024, 2, 1))[8:])
FAULTS = {
    "line 5, column 'temp': the cell is empty": changed(3, "temp", ""),
    "line 5, column 'batch': the cell is empty": changed(3, "batch", " "),
    "line 7, column 'valve': 'n/a' is not a number": "A title\n\n" + changed(3, "valve", "n/a"),
    "line 6, column 'flow': 'NaN' is not finite": changed(3, "flow", "NaN").replace(
        "\n9,", '\n"9\n",', 1
    ),
    "line 5, column 'temp': '0,5' is not a number": changed(3, "temp", '"0,5"'),
    "line 5, column '8': '": changed(3, "temp", "0,5"),
    "line 5, column 'time': 'noon' is not a time": changed(3, "time", "noon"),
    "line 5, column 'time': '2024-01-31 23:58Z' is not": changed(3, "time", "2024-01-31 23:58Z"),
    "'2024-01-31 23:56:00' is also the time of line 3": changed(3, "time", rows()[1][1]),
    "line 5 has a stray quotation mark": changed(3, "batch", '"9'),
    "line 4 has a stray quotation mark": with_column("note", ["", "", '5"', "", '6"', *[""] * 7]),
    "--ignore 'shift lead'": with_column("shift lead", ["Ann"] * 12),
    "add --date-order dmy or --date-order mdy": AMBIGUOUS,
    "'1.234' may be a fraction or thousands": text([["1", "1", *["1.234"] * 5]], separator=";"),
    "line 1 is not UTF-8": text().replace("temp", "°C").encode("cp1252"),
    "no column 'valve'. Did you mean valves?": text().replace("valve", "valves"),
    "two columns are named 'temp'": text().replace("flow", "temp"),
    "no rows below": ",".join(NAMES),
    "no table of 3 or more columns": "",
    "the column 'batch' holds List": frame().with_columns(batch=pl.lit([1, 2])),
    "row 1, column 'temp' (12 such cells)": frame().with_columns(temp=pl.lit(np.inf)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_place(convert, message):
    assert message in convert(FAULTS[message])


def test_flags_settle_what_a_table_leaves_open(convert):
    assert_clean(convert(AMBIGUOUS, [*FLAGS, "--date-order", "dmy"]))
    data = convert(AMBIGUOUS, [*FLAGS, "--date-order", "mdy"])
    assert data["observations"][:, 0].tolist() == np.roll(VALUES[:, 0], 4).tolist()
    assert_clean(convert(with_column("note", ["fine"] * 12), [*FLAGS, "--ignore", "note"]))
    assert_clean(convert(SAVED["german"], [*FLAGS, "--decimal", ","]))
    two = text(rows("%Y-%m-%d,%H:%M"), ["batch", "day", *NAMES[1:]])
    assert_clean(convert(two, ["--episode", "batch", "--time", "day", "time", *ROLES]))


def test_named_observations_keep_their_order_and_may_be_booleans(convert):
    table = with_column("lid °", ["TRUE", "false"] * 6)
    data = convert(table, [*FLAGS, "--observations", "lid °", "temp"])
    assert data["observations"].tolist() == np.c_[[1, 0] * 6, VALUES[:, 0]].tolist()
    assert data["observation_names"].tolist() == ["lid °", "temp"]


def test_gaps_terminals_and_the_horizon_end_episodes_and_lose_no_row(convert):
    broken, unbroken = text(rows()[:2] + rows()[3:]), [*FLAGS[2:], "--ignore", "batch"]
    assert ends(convert(broken)) == [1, 2, 6, 10]
    assert ends(convert(broken, [*unbroken, "--max-gap", "120"])) == [10]
    assert ends(convert(broken, [*unbroken, "--horizon", "4"])) == [1, 5, 9, 10]
    data = convert(broken, unbroken)
    assert ends(data) == [1, 10] and "Episodes: only 2" in data["printed"]
    assert data["observations"][:, 0].tolist() == np.delete(VALUES[:, 0], 2).tolist()

    table = with_column("done", ["", "true", "0", "1", *[""] * 8])
    data = convert(table, [*FLAGS, "--terminal", "done"])
    assert (ends(data, "terminals"), ends(data)) == ([1, 3], [7, 11])
    assert "is not 0 or 1" in convert(text(), [*FLAGS, "--terminal", "temp"])


def test_without_a_time_interleaved_episodes_keep_the_order_of_the_file(convert):
    mixed = [rows()[k] for k in np.arange(12).reshape(3, 4).T.ravel()]
    assert_clean(convert(text(mixed), ["--episode", "batch", "--ignore", "time", *ROLES]))


def test_bounds_are_stated_and_survive_a_second_conversion(convert, tmp_path):
    data = convert(text(), [*FLAGS, "--action-low", "-2", "--action-high", "2", "3"])
    assert_clean(data)
    first, second = tmp_path / "my plant.hdf5", tmp_path / "again.hdf5"
    command = ["python", "offline/autobrac.py", "--env", "none", "--dataset", str(first)]
    assert shlex.split(data["printed"].splitlines()[-1]) == command
    assert run(first, "--out", second)[1] is None
    assert_clean(again := stored(second))
    assert (again["action_low"].tolist(), again["action_high"].tolist()) == ([-2, -2], [2, 3])

    assert "action_low" not in convert(text())
    error = convert(changed(3, "heater", "7"), [*FLAGS, "--action-low", "-2", "--action-high", "2"])
    assert "line 5, column 'heater': '7' is outside the action's bounds, -2 to 2" in error


def test_a_table_is_described_and_flags_that_would_do_nothing_are_refused(convert, tmp_path):
    assert "needs both --actions and --reward" in convert(text(), [])
    printed, error = run(tmp_path / "plant[1].csv")
    assert error is None and "batch: numbers, such as '9' (3 distinct, 0 empty)" in printed
    assert "--actions A B" in printed
    assert "--envs is for files of arrays" in convert(text(), [*FLAGS, "--envs", "2"])
    assert "named twice" in convert(text(), [*FLAGS, "--observations", "valve"])
    assert "Save a spreadsheet as CSV" in run(tmp_path / "plant.xlsx", *FLAGS)[1]
