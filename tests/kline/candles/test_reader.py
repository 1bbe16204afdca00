import json
import random
import shlex
from pathlib import Path

import pandas as pd
import pytest
from dialects import FIRST, HEADER, read, rounded_candles, save_in_a_random_dialect
from pandas.testing import assert_frame_equal
from samples import random_candles, save, train

import lmtrain
from lmtrain import UserError
from lmtrain.files.output import write_table
from lmtrain.kline import candles, read_candles
from lmtrain.kline.candles.sheets import TextSheet


@pytest.mark.parametrize("seed", range(120))
def test_a_table_comes_back_from_any_dialect(seed):
    rng = random.Random(seed)
    symbols = sorted(rng.sample(["NA", "000001", "null", "1e5", "贵州茅台", 'a,"b"'], rng.randint(1, 2)))
    clean = pd.concat([rounded_candles(55, name, seed, price=10 ** rng.uniform(0, 5)) for name in symbols])
    found = read_candles(save_in_a_random_dialect(clean, rng)).sort_values("symbol", kind="stable", ignore_index=True)
    assert_frame_equal(found, clean.reset_index(drop=True), check_exact=True)


@pytest.mark.parametrize("quoting", [0, 2])
def test_the_short_cut_for_plain_files_changes_nothing(monkeypatch, caplog, quoting):
    clean = random_candles(300, "000001", price=1e-6)
    lines = ["", "A title", *clean.to_csv(index=False, quoting=quoting).splitlines(), "", "000001,2021-01-01,,,,,,"]
    with monkeypatch.context() as patch:
        patch.delattr(TextSheet, "_read_any")
        assert_frame_equal(read("\n".join(lines)), clean, check_exact=True)
    assert_frame_equal(read("\n".join([*lines, "The end"])), clean, check_exact=True)
    assert caplog.text.count("blank price: acme.csv, row 305.") == 2


def test_real_downloads_read_as_expected(test_data):
    for name, expected in json.loads((test_data / "candles/expected.json").read_text()).items():
        path, hints = test_data / "candles" / name, candles.Hints()
        if name == "investing_monthly.csv":
            with pytest.raises(UserError, match="date_order"):
                candles.read(path, hints)
            hints = candles.Hints(date_order="mdy")
        reading = candles.read(path, hints)
        symbols = list(reading.candles["symbol"].unique())
        assert (len(reading.candles), reading.findings.dropped) == (expected["rows"], expected["dropped"]), name
        assert symbols == (expected["symbols"] or [path.stem])
        series = reading.candles[reading.candles["symbol"] == symbols[0]]
        for candle, wanted in ((series.iloc[0], expected["first"]), (series.iloc[-1], expected["last"])):
            assert candle["timestamps"] == pd.Timestamp(wanted.pop("timestamp")), name
            wanted["amount"] = wanted["amount"] or wanted["volume"] * candle[candles.PRICES].mean()
            assert candle[list(wanted)].to_dict() == pytest.approx(wanted, rel=1e-12), name


def test_absent_columns_follow_kronos(caplog):
    candle = read(HEADER + FIRST).iloc[0]
    assert (candle["symbol"], candle["amount"]) == ("acme", 1050)
    candle = read("timestamps,open,high,low,close,amount\n" + FIRST).iloc[0]
    assert (candle["volume"], candle["amount"]) == (0, 0)
    assert "no column of volume" in caplog.text


def test_a_dataframe_is_read_and_left_alone():
    clean = random_candles(5)
    indexed = clean.set_index("timestamps").tz_localize("UTC").tz_convert("Asia/Shanghai")
    before = indexed.copy()
    assert_frame_equal(read_candles(indexed), clean.assign(timestamps=clean["timestamps"].dt.tz_localize("UTC")))
    assert_frame_equal(indexed, before)
    for frame in (clean.set_index(["symbol", "timestamps"]), clean.astype(object), clean.astype(str)):
        assert_frame_equal(read_candles(frame), clean, check_exact=True)


def test_repeats_and_blank_candles_are_dropped_and_counted(caplog):
    rows = [
        FIRST,
        "\n",
        "2024-01-03,null,null,null,null,null\n",
        FIRST,
        "2024-01-04,10,,9,11,5\n",
        HEADER,
        "Total,1,2,3,4,5",
    ]
    assert len(read(HEADER + "".join(rows))) == 1
    assert "Dropped 2 rows with a blank price: acme.csv, row 4, row 6." in caplog.text
    assert "Dropped 1 exact repeat of an earlier row: acme.csv, row 5." in caplog.text
    assert "Left out 2 rows of text without a time: acme.csv, row 7, row 8." in caplog.text


@pytest.mark.parametrize("step", [1, -1])
def test_of_two_candles_at_one_time_the_one_with_more_volume_stays(caplog, step):
    clean = random_candles(40)
    rivals = clean.iloc[:3].assign(volume=[1e9, 1.0, 1.0])
    found = read_candles(save(pd.concat([clean, rivals[:2]])[::step], Path("a.csv")))
    assert found["volume"].tolist() == [1e9, *clean["volume"][1:]]
    assert "row 2 for row 42, row 43 for row 3" in caplog.text
    with pytest.raises(UserError, match=r"row 0 and .*row 40 are different candles.* over 5%.*symbol=NAME"):
        read_candles(pd.concat([clean, rivals]))


def test_odd_candles_are_kept_and_reported_with_their_rows(caplog):
    table = random_candles(200).drop(index=range(100, 130)).reset_index(drop=True)
    table.loc[50:, candles.PRICES] /= 2
    table.loc[3, ["high", "low"]] = table.loc[3, ["low", "high"]].tolist()
    table.loc[7, "low"] = -1
    assert len(read_candles(save(table, Path("a.csv")))) == 170
    assert [message.partition(" with ")[2] or message for message in caplog.messages] == [
        "Counted 1 jump in price as real. If one is a share split, list it in data.splits=FILE (--splits to a "
        "command): a.csv, row 52.",
        "high below low: a.csv, row 5.",
        "a price of 0 or less: a.csv, row 9.",
        "Found 1 long gap, before: a.csv, row 102.",
    ]


def test_nights_and_weekends_are_no_gaps(caplog):
    table = random_candles(600)
    read_candles(table[table["timestamps"].dt.hour.between(9, 15) & (table["timestamps"].dt.day_of_week < 5)])
    assert "gap" not in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no candles. It is empty"),
        (HEADER, "holds no candles"),
        ("Date,Open,Close\n2024-01-02,1,2\n", "has no column high, low. Its columns are: 1 'Date'"),
        ("Date,Auf,Hoch,Tief,Close\n2024-01-02,1,2,1,2\n", "has no column open, high, low.*For closes alone"),
        (HEADER.replace("volume", "Close") + FIRST, "could be close: 5 'close', 6 'Close'.*data.columns=close=5"),
        (HEADER + FIRST + "\n2024-01-03,10,12,9,oops,100\n", "row 4: close 'oops' is not a number"),
        (HEADER + FIRST + "2024-01-03,10.5,inf,9,11,100\n", "row 3: high 'inf' is not a number"),
        (HEADER + FIRST + "2024-01-03,10,12,9,11\n", "row 3 has 5 cells, where 6"),
        (HEADER + FIRST + "2024-01-03,10,12,9,1,100,100\n", "row 3 has 7 cells"),
        (HEADER + FIRST + "2024-01-03;10;12;9;11;100\n" + FIRST, "row 3 has 1 cell"),
        (HEADER + ",10,12,9,11,100\n" + FIRST, "row 2: timestamps '' is not a time"),
        (HEADER + FIRST + "timestamps,close,high,low,open,volume\n" + FIRST, "row 3.*table with other columns"),
        ("note," + HEADER + '5",' + FIRST + '"a,' + FIRST + "b," + FIRST, "row 3 opens a quote"),
        (HEADER + FIRST + '"a\rb",1\n' + "2024-01-03,10,12\n", "row 4 has 3 cells"),
        ("symbol," + HEADER + "," + FIRST, "row 2: symbol '' is blank"),
    ],
)
def test_bad_input_is_refused_with_its_place(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize("name", ["columns", "date_order", "decimal", "encoding", "timezone"])
def test_a_wrong_hint_is_refused(name):
    with pytest.raises(UserError, match="oops"):
        read(HEADER + FIRST, **{name: "oops"})


@pytest.mark.parametrize("symbol", ["=1+1", "+A", "-A", "@SUM(A1)", "'=x"])
def test_a_symbol_is_never_written_as_a_formula(symbol):
    write_table(random_candles(2, symbol), Path("out.csv"))
    assert pd.read_csv("out.csv")["symbol"][0] == f"'{symbol}"
    assert read_candles("out.csv")["symbol"][0] == symbol


def test_inspect_shows_the_reading_and_writes_the_clean_table(verb):
    Path("in.csv").write_text(
        "Day;Last;Open;High;Low;\x1b[2J\n01.03.2024;2,5;2;3;1;x\n01.02.2024;2;2;3;1;\n01.01.2024;;;;;"
    )
    assert "--date-order" in verb("inspect", "in.csv")[0]
    shown = verb("inspect", "in.csv", "--date-order", "dmy", "-o", "out.csv")[1]
    for part in ("close      <- Last", "Day (dmy)", r"not used: \x1b[2J", "1 month 2024-02-01", "dropped: 1", "row 4"):
        assert part in shown
    assert Path("out.csv").read_text().splitlines()[::2] == [
        ",".join(candles.COLUMNS),
        "in,2024-03-01,2.0,3.0,1.0,2.5,0.0,0.0",
    ]


def test_a_model_keeps_its_time_zone_and_no_other_hint_for_new_files(verb):
    table = random_candles(1000).rename(columns={"close": "fin"})
    save(table.assign(timestamps=table["timestamps"].dt.tz_localize("UTC")), Path("a.csv"))
    run = train("a.csv", "run", "data.timezone=Asia/Tokyo", "data.columns=close=fin,open=3")
    suggested = shlex.split(run.summary.partition("Next:")[2])
    assert verb(*suggested[suggested.index("encode") :])[0] == 0
    model = lmtrain.load(run)
    assert model.evaluate()["split"] == "test"
    assert model.data["trained_on"][0][0] == "2020-01-01 09:00:00"
    write_table(model.encode("a.csv", columns="close=fin"), Path("tokens.csv"))
    assert str(model.decode("tokens.csv")["timestamps"][0]) == "2020-01-01 09:00:00+09:00"
    with pytest.raises(UserError, match="no column close"):
        model.encode("a.csv")
