import json
import os
import subprocess
import sys

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from samples import command, random_candles, save

import lmtrain
from lmtrain.kline import KlineTokenizer, read_candles


def test_files_give_what_python_gives(verb, trained, tmp_path):
    candles = pd.concat([random_candles(40, "000001"), random_candles(9, "=NA")], ignore_index=True)
    save(candles, tmp_path / "in.csv")
    assert verb("encode", trained, "in.csv", "-o", "tokens.csv")[:2] == (0, "")
    assert verb("decode", trained, "tokens.csv", "-o", "out.csv")[:2] == (0, "")
    model = lmtrain.load(trained)
    assert_frame_equal(read_candles("out.csv"), model.decode(model.encode(candles)), check_exact=True)
    assert verb("decode", trained, "tokens.csv")[1] == (tmp_path / "out.csv").read_text()


def test_evaluate_prints_json_and_a_sentence(verb, trained):
    status, out, err = verb("evaluate", trained)
    assert status == 0
    assert json.loads(out)["mse"] == pytest.approx(trained.metrics["test/mse"], rel=1e-4)
    assert err.startswith("On the test split")


def test_export_writes_a_kronos_folder(verb, trained):
    assert verb("export", trained, "out")[0] == 0
    assert KlineTokenizer.from_pretrained("out").config.width == 32


def test_mistakes_end_in_a_message_and_lose_nothing(verb, trained, tmp_path):
    before = save(random_candles(20), tmp_path / "in.csv").read_text()
    assert "would overwrite the input" in verb("encode", trained, "in.csv", "-o", "./in.csv")[0]
    assert "There is no file none.csv" in verb("encode", trained, "none.csv", "-o", "in.csv")[0]
    assert "There is no model at nowhere" in verb("encode", "nowhere", "in.csv")[0]
    assert "has no column tokenizer, s1, s2" in verb("decode", trained, "in.csv")[0]
    assert "Cannot write" in verb("encode", trained, "in.csv", "-o", "in.csv/tokens.csv")[0]
    assert (tmp_path / "in.csv").read_text() == before


def test_generate_and_fill_print_what_python_gives(verb, language_model, masked_model, tmp_path):
    expected = lmtrain.load(language_model).generate(
        "the 猫", max_tokens=9, temperature=1.5, top_k=9, top_p=0.9, seed=3
    )
    options = ("--max-tokens", 9, "--temperature", 1.5, "--top-k", 9, "--top-p", 0.9, "--seed", 3)
    assert verb("generate", language_model, "the 猫", *options) == (0, expected + "\n", "")
    assert verb("generate", language_model, "the 猫", *options, "-o", "out.txt")[:2] == (0, "")
    assert (tmp_path / "out.txt").read_text("utf-8") == expected + "\n"
    status, out, err = verb("fill", masked_model, "the owl <mask> at 3")
    assert (status, out) == (0, "the owl hoots at 3\n")
    assert err.startswith("Mask 1: 'hoots'")


def test_text_is_printed_as_utf8_in_any_locale(language_model):
    done = command("lmtrain", "generate", language_model, "猫", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, done.stdout[0]) == (0, "猫")


def test_evaluate_reads_text_as_it_is_told(verb, language_model, tmp_path):
    (tmp_path / "a.csv").write_text("body\nthe café", "cp1252")
    status, out, err = verb("evaluate", language_model, "a.csv", "--encoding", "cp1252", "--text-column", "body")
    assert (status, json.loads(out)) == (0, lmtrain.load(language_model).evaluate(["the café"]))
    assert "bits a byte" in err


def test_a_command_of_another_model_is_refused(verb, trained, language_model):
    assert "cannot generate. It can: encode, decode, features, evaluate, export." in verb("generate", trained, "a")[0]
    assert "cannot fill. It can: generate, chat, score, evaluate, export." in verb("fill", language_model, "<mask>")[0]
    assert "takes no --beam" in verb("evaluate", trained, "--beam", "2")[0]


def imports_of(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "lmtrain", *map(str, arguments)]
    report = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    return {row.rpartition("|")[2].strip() for row in report.splitlines()}


@pytest.mark.parametrize(("arguments", "unwanted"), [(["--help"], "torch"), (["evaluate", "{}"], "lightning")])
def test_commands_do_not_pay_for_imports_that_they_do_not_need(trained, arguments, unwanted):
    imported = imports_of(*(part.format(trained) for part in arguments))
    assert "typer" in imported
    assert unwanted not in imported


def test_generating_does_not_wait_for_the_compiler_to_be_imported(language_model):
    imported = imports_of("generate", language_model, "The")
    assert "lmtrain.nn.cache" in imported
    assert "torch._dynamo" not in imported
