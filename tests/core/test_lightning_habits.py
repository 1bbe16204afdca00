"""What people do with any LightningModule and LightningDataModule, over the table of tasks."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer
from own_code import EXAMPLES
from parallel import reversed_numbers, write_aligned
from texts import sentences, write
from torch.utils.data import DataLoader, TensorDataset

import lmtrain
from lmtrain import UserError
from lmtrain.core.optim import adamw, muon
from lmtrain.core.schedules import constant, hold_decay
from lmtrain.core.settings import import_target
from lmtrain.kline import TokenizerConfig
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.tokenizer_trained import TrainedTokenizer
from lmtrain.tasks import TASKS
from lmtrain.text.modules import LanguageModule, MaskedModule

KINDS = [kind for kind in TASKS if kind != "lightning_module"]  # which is the user's own from end to end


def trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(**dict.fromkeys(quiet, False), accelerator="cpu", num_sanity_val_steps=0, **options)


@pytest.fixture
def build(candle_file, text_file):
    """A tiny module of a kind, its data module, and the examples of a DataLoader that a user might write."""

    def build(kind):
        task, given, texts = TASKS[kind], {}, sentences(40)
        torch.manual_seed(0)
        if kind == "custom":
            sys.path.append(str(EXAMPLES / "spirals"))
            import spirals

            data = spirals.Spirals(points=200, batch_size=16, seed=0)
            module = spirals.Classifier(spirals.network(width=8), adamw(0.03), constant())
            return module, data, data.splits["train"]
        data_type = import_target(task.data)
        if kind == "kline_forecaster":
            data = data_type(candle_file, lookback=16, context=16, horizon=3)
        elif kind.startswith("kline"):
            data = data_type(candle_file, lookback=12, horizon=3)
        elif kind == "seq2seq":
            data = data_type(write_aligned("corpus", reversed_numbers(100)), held_out_pairs=4, batch_tokens=100)
        elif kind == "text_classifier":
            rows = [f'"{text} {number}",{"cat" in text}' for number, text in enumerate(sentences(100))]
            data = data_type(write("labelled.csv", ["text,label", *rows]), vocab_size=300)
        else:
            data = data_type(text_file, context=16, vocab_size=300)
        if kind == "kline_predictor":
            given["tokenizer"] = TrainedTokenizer(KlineTokenizer(TokenizerConfig(width=16, heads=2)), {})
        config = import_target(task.config)(width=16, heads=2)
        module = import_target(task.module)(config, muon(), constant(), **data.for_module(), **given)

        if kind.startswith("kline"):
            windows = data.splits["train"][np.arange(16)]
            examples = TensorDataset(*(windows if isinstance(windows, tuple) else [windows]))
        elif kind == "seq2seq":
            examples = list(zip(texts, texts, strict=True))
        elif kind == "text_classifier":
            examples = [(text, "cat" in text) for text in texts]
        else:
            examples = torch.randint(256, (16, 12))
        return module, data, examples

    return build


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


@pytest.mark.parametrize("kind", KINDS)
def test_lightnings_habits(kind, build):
    module, data, examples = build(kind)
    assert next(iter(data.train_dataloader())) is not None
    assert module.hparams.schedule == {"_target_": "lmtrain.core.schedules.constant"}
    assert kind == "custom" or module.hparams.config["width"] == 16

    own = DataLoader(examples, batch_size=8, shuffle=True)
    if kind == "kline_forecaster":  # its forecasts need the spans and the period of its data
        with pytest.raises(UserError, match=r"set module\.data = data"):
            trainer(max_steps=1).fit(module, own)
        module.data = data
    alone = trainer(max_epochs=1, limit_train_batches=2, limit_val_batches=1)
    alone.fit(module, own, own)
    alone.save_checkpoint("alone.ckpt")
    assert alone.global_step == 2
    assert kind == "custom" or lmtrain.load("alone.ckpt").kind == kind

    seen, losses = [], module.losses
    module.losses = lambda batch: seen.append(str(batch)) or losses(batch)
    trainer(max_epochs=2, overfit_batches=1, check_val_every_n_epoch=9).fit(module, data)
    assert seen == [seen[0]] * 2
    del module.losses

    usual, monitor = (
        trainer(max_steps=10, limit_val_batches=1, limit_test_batches=1, limit_predict_batches=1),
        f"val/{module.monitor}",
    )
    (before,) = usual.validate(module, data, verbose=False)
    usual.fit(module, data)
    assert kind == "kline_forecaster" or usual.validate(module, data, verbose=False)[0][monitor] < before[monitor]
    if "test" in data.splits:
        assert f"test/{module.monitor}" in usual.test(module, data, verbose=False)[0]
    else:
        with pytest.raises(UserError, match="no test split"):
            usual.test(module, data)

    usual.save_checkpoint("usual.ckpt")
    network = {"network": sys.modules["spirals"].network(width=8)} if kind == "custom" else {}
    loaded = type(module).load_from_checkpoint("usual.ckpt", **network)
    loaded_data = type(data).load_from_checkpoint("usual.ckpt")
    assert same_weights(loaded, module)
    assert loaded.hparams == module.hparams
    assert loaded_data.record()["fingerprint"] == data.record()["fingerprint"]
    assert kind == "custom" or loaded.trained_model().kind == kind
    assert str(usual.predict(loaded, loaded_data)) == str(usual.predict(module, data))
    trainer(max_steps=1, limit_val_batches=0).fit(loaded, loaded_data.train_dataloader())
    assert not same_weights(loaded, module)


def test_a_batch_of_tokens_that_would_be_misread_is_refused(build):
    module, _, tokens = build("transformer_lm")
    labels = tokens.clone().index_fill(1, torch.tensor([0]), -100)  # as for transformers, which shifts them itself
    for batch, message in [
        (tokens / 2, "integer tokens"),
        ((tokens, tokens[:, 1:]), "of one shape"),
        ((tokens, labels), "learn to copy"),
    ]:
        with pytest.raises(UserError, match=message):
            module.on_before_batch_transfer(batch, 0)
    trainer(max_steps=1).fit(module, DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), batch_size=8))


def test_a_causal_and_a_masked_model_do_not_open_in_each_others_module():
    stored = Path(__file__).parents[1] / "stored/587b27a"
    with pytest.raises(UserError, match="Use MaskedModule"):
        LanguageModule.load_from_checkpoint(stored / "transformer_mlm/finished")
    with pytest.raises(UserError, match="Use LanguageModule"):
        MaskedModule.load_from_checkpoint(stored / "transformer_lm/finished")


def test_forward_gives_a_language_models_logits_as_predict_does(build):
    module, _, tokens = build("transformer_lm")
    (predicted,) = trainer().predict(module, DataLoader(tokens, batch_size=16))
    torch.testing.assert_close(module(tokens), predicted)


def test_epochs_see_each_example_once_in_another_order_and_the_schedule_spans_them(build):
    module, data, _ = build("custom")
    loader = data.train_dataloader()
    first, second = (torch.cat([points for points, _ in loader]) for _ in range(2))
    assert len(first.unique(dim=0)) == len(first) == len(data.splits["train"])
    assert not torch.equal(first, second)
    module.schedule_factory, by_epochs = hold_decay(), trainer(max_epochs=2)
    by_epochs.fit(module, data)
    assert (by_epochs.global_step, by_epochs.optimizers[0].param_groups[0]["lr"]) == (2 * len(loader), 0)


def test_data_with_another_vocabulary_is_refused_until_it_takes_the_models(language_model):
    module = import_target(TASKS["transformer_lm"].module).load_from_checkpoint(language_model)
    data = [import_target(TASKS["transformer_lm"].data)(write("other.txt", ["ab ba"] * 999), context=16) for _ in "ab"]
    with pytest.raises(UserError, match="differ in their tokenizer"):
        trainer().validate(module, data[0])
    data[1].reuse_preprocessing(module.trained_model())
    assert trainer().validate(module, data[1], verbose=False)[0]["val/loss"] > 0
