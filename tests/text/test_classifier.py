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
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC
from texts import SOUNDS, sentences, train_text, write

import lmtrain
from lmtrain import UserError
from lmtrain.text.classifier import scoring
from lmtrain.text.classifier.blend import Blend
from lmtrain.text.classifier.corpus import LabelledCorpus, text_key
from lmtrain.text.classifier.labels import Labelled
from lmtrain.text.classifier.module import ClassifierModule
from lmtrain.text.classifier.tf_idf import TfIdf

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
    settings = ("model.width=32", "data.batch_size=16", "trainer.max_steps=60", "eval_every=30", "model.blend=false")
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


def test_a_network_that_learns_nothing_loses_to_tf_idf_and_its_blend_does_not(table):
    alone, blend = (
        train(table, f"run-{on}", "optim.lr=1e-9", "trainer.max_steps=1", f"model.blend={on}")
        for on in ("false", "true")
    )
    assert "TF-IDF with a linear SVM (100.0%) wins by" in alone.summary
    assert "Validation preferred TF-IDF alone" in blend.summary
    model, export = lmtrain.load(blend), blend.path / "best_model"
    assert model.classify(TEXTS[:2])["label"].tolist() == ["cat", "owl"]
    np.testing.assert_array_equal(lmtrain.load(export).probabilities(TEXTS), model.probabilities(TEXTS))
    assert b"hoots" not in (export / "fitted.safetensors").read_bytes()
    (export / "fitted.safetensors").unlink()
    with pytest.raises(UserError, match="lacks the TF-IDF"):
        lmtrain.load(export)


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
    assert {label: splits["test"].counts()[label] for label in counts} == pytest.approx(
        {label: count / 10 for label, count in counts.items()}, abs=1.5
    )


def test_a_text_of_a_given_test_split_is_dropped_from_training():
    animals(100).to_csv("a.csv", index=False)
    animals(100)[:10].to_csv("b.csv", index=False)
    splits = LabelledCorpus("a.csv", test_path="b.csv").read()
    assert (len(splits["test"]), len(splits["train"]) + len(splits["val"])) == (10, 90)
    assert splits["train"].dropped["because another split has them"] == 10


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
def test_f1_is_scikit_learns(seed):
    truth, guess = np.random.default_rng(seed).integers(0, 9, (2, 20))
    found = scoring.scores(np.eye(9, dtype=bool)[truth], {"": np.eye(9, dtype=bool)[guess]}, np.ones((20, 9)), False)
    assert found["macro_f1"] == pytest.approx(f1_score(truth, guess, average="macro"))
    assert found["calibration_error"] == pytest.approx(1 - found["accuracy"])
    truth, guess = np.random.default_rng(seed).random((2, 30, 5)) < 0.4
    found = scoring.scores(truth, {"": guess}, np.ones((30, 5)), True)
    for mean in ("micro", "macro"):
        assert found[f"{mean}_f1"] == pytest.approx(f1_score(truth, guess, average=mean))


def test_the_blend_undoes_overconfidence_and_takes_only_the_members_that_help():
    torch.manual_seed(0)
    first, second, noise, other_noise = 2 * torch.randn(4, 3000, 4)
    truth = torch.eye(4, dtype=torch.bool)[torch.multinomial((first + second).softmax(1), 1)[:, 0]]
    alone = Blend.preferred({"network": 3 * (first + second)}, truth, False)
    assert alone.weights == pytest.approx({"network": 1 / 3}, rel=0.08)
    both = Blend.preferred({"tf_idf": first / 2, "naive_bayes_svm": noise, "network": 4 * second}, truth, False)
    assert (both.weights["tf_idf"], both.weights["network"]) == pytest.approx((2, 0.25), rel=0.08)
    useless = Blend.preferred({"tf_idf": first, "naive_bayes_svm": noise, "network": other_noise}, truth, False)
    assert useless.weights.keys() == {"tf_idf"}


def test_tf_idf_is_scikit_learns_and_ranks_alike_when_it_must_save_work(monkeypatch):
    rows = animals(300)
    known, new, labels = rows[:240], [*rows["text"][240:], "", "ein Hund"], sorted(SOUNDS)
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    theirs = make_pipeline(make_union(words, characters), LinearSVC()).fit(known["text"], known["category"])
    texts = Labelled([*known["text"]], [(label,) for label in known["category"]])
    np.testing.assert_allclose(TfIdf.fit(texts, labels)(new)["tf_idf"], theirs.decision_function(new), atol=0.02)
    monkeypatch.setattr("lmtrain.text.classifier.tf_idf._MOST_WORK", 20_000)
    guesses = TfIdf.fit(texts, labels)(new)["tf_idf"][:60].argmax(1)
    assert [labels[guess] for guess in guesses] == rows["category"][240:].tolist()


def test_a_stored_tf_idf_whose_indices_lead_outside_is_refused():
    texts = Labelled(["a cat", "an owl"], [("cat",), ("owl",)])
    tensors = TfIdf.fit(texts, ["cat", "owl"], ("tf_idf", "naive_bayes_svm")).tensors()
    tensors["tf_idf.features"][-1] = 10**9
    with pytest.raises(UserError, match="damaged"):
        TfIdf.from_tensors(tensors, 2)


def test_a_label_is_read_from_beyond_the_first_window(run):
    preamble = "and then at 3 and then at 5 " * 5
    texts = [f"{preamble} the {animal} {sound} " + f"the {animal} " * 4 for animal, sound in SOUNDS.items()]
    model = lmtrain.load(run)
    assert len(model.tokenizer.encode(preamble)) > model.context
    assert model.classify(texts)["label"].tolist() == list(SOUNDS)


def test_evaluate_leaves_out_the_texts_that_were_trained_on_also_when_their_file_has_grown(run, table):
    model = lmtrain.load(run.path / "best_model")
    model.data["path"] = "gone.csv"
    grown = pd.concat([pd.read_csv(table), pd.DataFrame({"text": ["a new owl"], "category": ["owl"]})])
    scores = model.evaluate(grown.assign(text=grown["text"].str.upper()))
    assert (scores["texts"], scores["trained_on"]) == (77, 324)
    with pytest.raises(UserError, match="trained on every text"):
        model.evaluate([{"text": LabelledCorpus(str(table)).read()["train"].texts[0], "label": "cat"}])


def test_a_text_gets_each_of_its_labels(verb):
    rows = animals(300)
    rows["category"] += np.where(rows["id"] % 3, "", ",urgent")
    rows["text"] += np.where(rows["id"] % 3, "", " hurry")
    rows.to_csv("a.csv", index=False)
    run = train("a.csv", "run", "trainer.max_steps=4", "data.context=8", "data.batch_tokens=16")
    assert (run.results["headline"], run.metrics["test/micro_f1"], run.metrics["test/macro_f1"]) == (
        "val/micro_f1",
        1,
        1,
    )
    assert verb("classify", "run", write("new.txt", ["the owl hoots at 3 hurry", TEXTS[0]]), "-o", "out.csv")[0] == 0
    assert [sorted(json.loads(cell)) for cell in pd.read_csv("out.csv")["labels"]] == [["owl", "urgent"], ["cat"]]
    assert lmtrain.load(run).evaluate([{"text": "the owl hoots hurry", "label": "urgent,owl"}])["micro_f1"] == 1


def test_a_validation_split_of_one_text_is_scored():
    animals(8).assign(category=["a", "b"] * 4).to_csv("a.csv", index=False)
    assert train("a.csv", "run", "trainer.max_steps=1").metrics["val/accuracy"] in (0, 1)


def test_it_starts_from_a_masked_model_and_resumes_exactly(table, masked_model, monkeypatch):
    step, start = ClassifierModule.training_step, (f"init_from={masked_model}", "model.blend=false")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ClassifierModule, "training_step", lambda self, *args: 1 / (7 - args[1]) and step(self, *args))
        train(table, "resumed", *start)
    resumed, whole = train(table, "resumed", *start), train(table, "whole", *start)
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

    model = lmtrain.load(train(table, "run", f"init_from={adapted}", "data.windows=false"))
    ours, folder = model.classify(TEXTS), model.export("out")
    theirs = pd.DataFrame(transformers.pipeline("text-classification", str(folder))(TEXTS, truncation=True))
    assert theirs["label"].tolist() == ours["label"].tolist()
    assert theirs["score"].tolist() == pytest.approx(ours["probability"].tolist(), abs=1e-4)
    np.testing.assert_allclose(lmtrain.load(folder).probabilities(TEXTS), model.probabilities(TEXTS), atol=1e-4)
    np.testing.assert_allclose(np.concatenate([model.embed([text]) for text in TEXTS]), model.embed(TEXTS), atol=1e-5)


@pytest.mark.parametrize("encoder", ["bert"], indirect=True)
def test_a_start_from_sentence_transformers_follows_its_files_and_several_labels_reach_the_pipeline(encoder):
    rows = animals(200)
    rows["category"] += np.where(rows["id"] % 3, "", ",urgent")
    rows.to_csv("a.csv", index=False)
    shutil.copytree(encoder, "encoder")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    write("encoder/modules.json", json.dumps(modules))
    write("encoder/1_Pooling/config.json", json.dumps({"pooling_mode": "max"}))
    prompts = {"prompts": {"query": "and then "}, "default_prompt_name": "query"}
    write("encoder/config_sentence_transformers.json", json.dumps(prompts | {"truncate_dim": 1}))
    model = lmtrain.load(train("a.csv", "run", "init_from=encoder", "optim.lr=1e-12", "trainer.max_steps=1"))
    assert torch.linalg.matrix_rank(model.network.last_layer.weight, rtol=1e-4) == 1  # as its vector has one number
    pipeline = transformers.pipeline("text-classification", "run/best_model", top_k=None)
    theirs = {one["label"]: one["score"] for one in pipeline([f"and then {TEXTS[0]}"])[0]}
    assert theirs == pytest.approx(dict(zip(model.labels, model.probabilities(TEXTS)[0], strict=True)), abs=1e-4)
    np.testing.assert_allclose(
        lmtrain.load("run/best_model").probabilities(TEXTS), model.probabilities(TEXTS), atol=1e-4
    )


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
    assert train(table, "run", "model.init=informed", "model.blend=false", *settings).metrics["val/accuracy"] > 0.9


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
