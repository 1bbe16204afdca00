import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from samples import weights
from sklearn.metrics import f1_score
from texts import SOUNDS, sentences, train_text, write

import lmtrain
from lmtrain import UserError
from lmtrain.text.classifier import scoring
from lmtrain.text.classifier.corpus import LabelledCorpus, text_key
from lmtrain.text.classifier.module import ClassifierModule, fit_temperature

TEXTS = ["the cat purrs at 3", "The owl hoots and then and then at 9", "dog", "", "the bee hums " * 30]


def animals(count, seed=0):
    texts = [f"{text} {number}" for number, text in enumerate(sentences(count, seed))]
    return pd.DataFrame({"id": range(count), "text": texts, "category": [text.split()[1] for text in texts]})


def train(path, run_dir, *overrides):
    fixed = ["debug=smoke", "trainer.accelerator=cpu", "trainer.precision=32-true", "data.context=32"]
    return lmtrain.train("text_classifier", *fixed, f"data.path={path}", f"run_dir={run_dir}", *overrides)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    animals(400).to_csv(path := tmp_path_factory.mktemp("data") / "animals.csv", index=False)
    return path


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    settings = ("model.width=32", "data.batch_size=16", "trainer.max_steps=60", "eval_every=30")
    return train(table, tmp_path_factory.mktemp("run"), *settings)


@pytest.fixture(scope="module", params=["bert", "roberta", "distilbert", "mpnet"])
def encoder(request, tmp_path_factory):
    """A tiny pretrained encoder's folder, with random weights."""
    folder, words = tmp_path_factory.mktemp("encoder"), sorted({*" ".join(sentences(99)).split()})
    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
    vocabulary = {word: number for number, word in enumerate([*special, *words, *(f"##{n}" for n in range(10))])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"initializer_range": 0.2}  # or every text would have nearly the same states
    config = transformers.AutoConfig.for_model(
        request.param, vocab_size=len(vocabulary), pad_token_id=1, max_position_embeddings=66, hidden_dim=32, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def test_it_learns_and_stands_beside_the_commonest_label_and_tf_idf(run):
    assert (run.metrics["test/accuracy"], run.metrics["test/macro_f1"]) == (1, 1)
    assert run.metrics["test/majority_accuracy"] < 0.35
    assert "ties with TF-IDF" in run.summary
    assert run.results["by_class"].keys() == SOUNDS.keys()
    assert next(run.path.rglob("confusion*.png")).stat().st_size
    scores = lmtrain.load(run).evaluate()
    assert {name: scores[name[5:]] for name in run.metrics if name[:5] == "test/" and name[5:] in scores} == (
        pytest.approx(
            {name: score for name, score in run.metrics.items() if name[:5] == "test/" and name != "test/loss"},
            abs=1e-4,
        )
    )


def test_it_says_so_when_tf_idf_wins(table):
    assert "TF-IDF with a linear SVM (100.0%) wins by" in train(table, "run", "optim.lr=1e-9").summary


def test_classify_and_embed_write_a_row_for_each_row_whatever_its_batch(run, verb):
    pd.DataFrame({"id": range(6), "text": [*TEXTS, "=the dog barks"]}).to_csv("new.csv", index=False)
    for command, output in [("classify", "out.csv"), ("embed", "out.npy"), ("embed", "out.parquet")]:
        assert verb(command, run.path, "new.csv", "-o", output)[0] == 0
    found, vectors, model = pd.read_csv("out.csv"), np.load("out.npy"), lmtrain.load(run)
    assert [*found] == ["text", "label", "probability"]
    assert found["label"][[0, 1, 4]].tolist() == ["cat", "owl", "bee"]
    assert found["text"][5] == "'=the dog barks"
    np.testing.assert_array_equal(np.stack(pd.read_parquet("out.parquet")["embedding"]), vectors)
    np.testing.assert_allclose(np.concatenate([model.embed([text]) for text in TEXTS]), vectors[:5], atol=1e-5)
    np.testing.assert_allclose(
        [model.probabilities([text]).max() for text in TEXTS], found["probability"][:5], atol=1e-5
    )
    assert model.embed(write("lines.txt", TEXTS)) == pytest.approx(vectors[:5], abs=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_splits_are_stratified_and_no_text_falls_in_two(seed):
    rng = random.Random(seed)
    rows = [
        (f"text {n}", label) for n, label in enumerate(rng.choices("abcd", [20, 8, 3, 1], k=rng.randrange(200, 900)))
    ]
    rows += [(f" {text.upper()}", label) for text, label in rng.sample(rows, 30)]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("a.csv", index=False)
    splits, counts = LabelledCorpus("a.csv").read(), Counter(label for _, label in rows)
    keys = [{*map(text_key, part.texts)} for part in splits.values()]
    assert sum(map(len, keys)) == len(set().union(*keys)) == len(rows) - 30
    assert sum(map(len, splits.values())) == len(rows)
    assert {label: splits["test"].labels.count(label) for label in counts} == pytest.approx(
        {label: count / 10 for label, count in counts.items()}, abs=1.5
    )


def test_a_text_of_a_given_test_split_is_dropped_from_training():
    animals(100).to_csv("a.csv", index=False)
    animals(100)[:10].to_csv("b.csv", index=False)
    splits = LabelledCorpus("a.csv", test_path="b.csv").read()
    assert (len(splits["test"]), splits["train"].leaked, len(splits["train"]) + len(splits["val"])) == (10, 10, 90)


@pytest.mark.parametrize(
    ("change", "column", "message"),
    [
        ({}, "kind", "has no column 'kind'"),
        ({}, "id", "have 100 different labels"),
        ({"category": "cat"}, None, "have 1 different labels"),
        ({"label": "cat"}, None, "does not show which column"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused(change, column, message):
    animals(100).assign(**change).to_csv("a.csv", index=False)
    with pytest.raises(UserError, match=message):
        LabelledCorpus("a.csv", label_column=column).read()


@pytest.mark.parametrize("seed", range(5))
def test_macro_f1_is_scikit_learns(seed):
    truth, guess = np.random.default_rng(seed).integers(0, 9, (2, 20))
    found = scoring.scores(truth, guess, np.ones(20), 0, None)
    assert found["macro_f1"] == pytest.approx(f1_score(truth, guess, average="macro"))
    assert found["calibration_error"] == pytest.approx(1 - found["accuracy"])


def test_the_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 4)
    assert fit_temperature(3 * logits, torch.multinomial(logits.softmax(1), 1)[:, 0]) == pytest.approx(3, rel=0.06)


def test_it_starts_from_a_masked_model_and_resumes_exactly(table, masked_model, monkeypatch):
    step, start = ClassifierModule.training_step, f"init_from={masked_model}"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ClassifierModule, "training_step", lambda self, *args: 1 / (7 - args[1]) and step(self, *args))
        train(table, "resumed", start)
    resumed, whole = train(table, "resumed", start), train(table, "whole", start)
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert whole.metrics["test/accuracy"] > 0.9


def test_an_encoder_is_adapted_then_learns_labels_and_its_exports_answer_alike_in_transformers(
    encoder, table, text_file
):
    shutil.copytree(encoder, "encoder")
    adapted = train_text(
        "transformer_mlm", text_file, "adapted", "init_from=encoder", "optim.lr=3e-3", "data.mode=lines"
    )
    assert adapted.results["fine_tune"]["after"] < adapted.results["fine_tune"]["before"]
    shutil.rmtree("encoder")
    masked, fill = lmtrain.load(adapted), transformers.pipeline("fill-mask", str(adapted.path / "best_model"))
    theirs = {one["token_str"]: one["score"] for one in fill("the cat [MASK] at 3", top_k=37)}
    (first, p), (second, q) = masked.candidates("the cat <mask> at 3", 2)[0]
    assert p / q == pytest.approx(theirs[first] / theirs[second], rel=1e-4)

    model = lmtrain.load(train(table, "run", f"init_from={adapted}"))
    ours, folder = model.classify(TEXTS), model.export("out")
    theirs = pd.DataFrame(transformers.pipeline("text-classification", str(folder))(TEXTS, truncation=True))
    assert theirs["label"].tolist() == ours["label"].tolist()
    assert theirs["score"].tolist() == pytest.approx(ours["probability"].tolist(), abs=1e-4)
    np.testing.assert_allclose(lmtrain.load(folder).probabilities(TEXTS), model.probabilities(TEXTS), atol=1e-4)
    np.testing.assert_allclose(np.concatenate([model.embed([text]) for text in TEXTS]), model.embed(TEXTS), atol=1e-5)


def test_a_wrong_init_from_names_the_encoders(table):
    write("gpt/config.json", json.dumps({"model_type": "gpt2"}))
    with pytest.raises(UserError, match=r"holds a gpt2 model.*text_classifier or transformer_mlm, or a BERT"):
        train(table, "run", "init_from=gpt")
    assert not Path("run").exists()


def test_an_informed_start_moves_the_embeddings_and_trains(table):
    def embeddings(init):
        still = train(table, init, f"model.init={init}", "optim.lr=1e-12", "trainer.max_steps=1")
        return lmtrain.load(still).network.embed.weight

    assert embeddings("informed").std() > 1.2 * embeddings("random").std()
    settings = ("model.width=32", "data.batch_size=16", "trainer.max_steps=60", "eval_every=30")
    assert train(table, "run", "model.init=informed", *settings).metrics["val/accuracy"] > 0.9


class OwnEmbeddings(ClassifierModule):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.network.embed.weight.data.fill_(0.5)


def test_an_informed_start_keeps_the_weights_that_a_subclass_sets(table):
    run = train(table, "run", "model.init=informed", f"module={__name__}.OwnEmbeddings", "optim.lr=1e-12")
    assert lmtrain.load(run).network.embed.weight.unique().tolist() == [0.5]


@pytest.mark.parametrize(
    "content",
    [
        'text\n""\ncat\n""\nowl\n',
        "text\n\ncat\n\nowl\n",
        "id,text\n,\n1,cat\n\n,\n3,owl\n\n",
        "Title\n,\nid,text\n,\n1,cat\n2,\n3,owl\n",
    ],
)
def test_a_blank_row_of_a_file_keeps_its_place(run, content):
    Path("a.csv").write_text(content)
    model = lmtrain.load(run)
    assert model.classify("a.csv")["text"].tolist() == ["", "cat", "", "owl"]
    np.testing.assert_allclose(model.embed("a.csv"), model.embed(["", "cat", "", "owl"]))


def test_score_keeps_blank_rows_and_the_index(language_model):
    model, table = lmtrain.load(language_model), pd.DataFrame({"text": ["the cat", None, "the owl"]}, index=[7, 5, 9])
    scores = model.score(table)
    assert scores["loss"].isna().to_dict() == {7: False, 5: True, 9: False}
    table.to_csv("a.csv", index=False)
    pd.testing.assert_frame_equal(model.score("a.csv"), scores.reset_index(drop=True))
