"""A LightningModule and a LightningDataModule that know nothing of lmtrain."""

import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning import LightningModule
from own_code import EXAMPLES, train_mine, write_experiment
from samples import command, weights

import lmtrain
from lmtrain import UserError
from lmtrain.errors import Interrupted

EXAMPLE = EXAMPLES / "lightning"
MOONS = "model: {_target_: own.Classifier}\ndata: {_target_: own.Moons}\nepochs: 2\n"


def moons(*overrides):
    return lmtrain.train("moons", *overrides, config_dir=EXAMPLE)


def train_variant(code, *overrides, yaml=MOONS):
    write_experiment(yaml, code, "lightning")
    return train_mine("run_dir=run", *overrides)


def steps(run):
    return pd.read_csv(run.path / "history.csv")["step"].tolist()


def test_it_learns_fills_the_run_folder_and_opens_again(capsys):
    run = moons()
    assert "not bit-exact" in capsys.readouterr().err
    assert run.metrics["val/accuracy"] > 0.95
    assert (steps(run), run.results["passes"]) == ([*range(0, 251, 25)], pytest.approx(10))
    for form in (run, run.path / "best_model", run.last_checkpoint):
        assert lmtrain.load(form, config_dir=EXAMPLE)(torch.tensor([[0.0, 0.75], [1.0, -0.75]])).argmax(
            -1
        ).tolist() == [0, 1]
    model = lmtrain.load(run, config_dir=EXAMPLE)
    assert model.evaluate()["loss"] == pytest.approx(run.metrics["val/loss"])
    assert type(model.network).load_from_checkpoint(run.last_checkpoint).hparams.width == 32


def test_a_random_split_is_the_same_in_training_and_in_the_final_scores():
    run = moons("epochs=2")
    assert run.metrics["val/loss"] == pytest.approx(pd.read_csv(run.path / "history.csv")["val/loss"].min())


SCHEDULED = """
    import numpy as np
    from torch.optim import lr_scheduler

    class Classifier(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            halving = lr_scheduler.LambdaLR(optimizer, lambda epoch: np.float64(0.5) ** epoch)
            on_plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_loss"}
            return [optimizer], [halving, on_plateau]

        def training_step(self, batch, batch_idx):
            with open("steps", "a") as file:
                print(self.current_epoch, batch_idx, self.optimizers().param_groups[0]["lr"], file=file)
            return super().training_step(batch, batch_idx)
"""
THREE_EPOCHS = [f"{epoch} {batch} {0.01 * 0.5**epoch}" for epoch in range(3) for batch in range(25)]


# Within an epoch, at its end with and without a validation, and just after.
@pytest.mark.parametrize(("stop_at", "eval_every"), [(10, 25), (10, 10), (25, 25), (25, 20), (26, 25)])
def test_a_stopped_run_resumes_with_its_epochs_and_its_scheduler(monkeypatch, stop_at, eval_every):
    def stop(module, *_):
        if module.global_step == stop_at - 1:
            signal.raise_signal(signal.SIGTERM)

    settings = ("epochs=3", f"eval_every={eval_every}")
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match=f"at step {stop_at}"):
        patch.setattr(LightningModule, "on_train_batch_start", stop)
        train_variant(SCHEDULED, *settings)
    run = train_mine("run_dir=run", *settings)
    assert f"Continuing from step {stop_at}" in (run.path / "train.log").read_text()
    assert Path("steps").read_text().splitlines() == THREE_EPOCHS
    assert (steps(run), run.results["status"]) == ([*range(0, 75, eval_every), 75], "finished")


def test_a_larger_budget_extends_it_and_another_batch_is_refused():
    train_variant(SCHEDULED, "epochs=1")
    assert steps(train_mine("run_dir=run", "epochs=3")) == [0, 25, 50, 75]
    assert Path("steps").read_text().splitlines() == THREE_EPOCHS
    with pytest.raises(UserError, match="another effective batch"):
        train_mine("run_dir=run", "epochs=4", "trainer.devices=2")


def test_validation_follows_the_optimiser_steps_when_an_epoch_ends_in_mid_accumulation():
    run = moons("epochs=2", "trainer.accumulate_grad_batches=4")
    assert (steps(run), run.results["passes"]) == ([0, 7, 14], pytest.approx(2))


def test_it_trains_as_under_lightnings_own_trainer():
    """With one batch an epoch, so that no shuffle matters. lmtrain's clipping and bf16 would show."""
    from lightning import Trainer, seed_everything

    run = train_variant("", "data.batch_size=800", "epochs=5", "model.lr=1")
    import own

    seed_everything(0)
    module = own.Classifier(lr=1)
    seed_everything(0)
    Trainer(max_epochs=5, logger=False, enable_checkpointing=False).fit(module, own.Moons(batch_size=800))
    torch.testing.assert_close(weights(run), module.state_dict(), atol=1e-3, rtol=1e-3)


def test_any_logged_metric_can_pick_the_best_checkpoint():
    run = moons("epochs=3", "monitor=val_accuracy", "monitor_mode=max")
    assert run.metrics["val/accuracy"] == pytest.approx(pd.read_csv(run.path / "history.csv")["val/accuracy"].max())
    assert run.results["best_step"] > 0
    with pytest.raises(UserError, match="logs val_accuracy, val_loss, and no val_f1"):
        moons("monitor=val/f1")


@pytest.mark.parametrize(
    "model",
    [
        "module: own.Classifier\nmodel: {width: 8}",
        "module: own.Around\nmodel: {_target_: torch.nn.Linear, in_features: 2, out_features: 2}",
        "model: {_target_: own.Around, net: {_target_: torch.nn.Linear, in_features: 2, out_features: 2}, other: 1,\n"
        "  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.1}, start: null}",
    ],
)
def test_the_module_may_be_named_in_the_usual_ways(model):
    code = """
        class Around(Classifier):
            def __init__(self, net: nn.Module, optimizer: torch.optim.Optimizer = None, start: str = None, **others):
                super().__init__()
                self.save_hyperparameters()  # which no checkpoint can hold
                self.layers, self.optimizer = net, optimizer or (lambda weights: torch.optim.SGD(weights, 0.1))

            def configure_optimizers(self):
                return self.optimizer(self.parameters())
    """
    run = train_variant(code, yaml=model + "\ndata: {_target_: own.Moons}\nepochs: 2")
    assert run.results["best_step"] == 50
    assert lmtrain.load(run, config_dir="configs").evaluate()["loss"] == pytest.approx(run.metrics["val/loss"])


def test_manual_optimisation_and_a_test_split_work():
    code = """
        class Classifier(Classifier):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False

            def configure_optimizers(self):
                return [torch.optim.Adam(self.layers[place].parameters(), 1e-2) for place in (0, 2)]

            def training_step(self, batch, batch_idx):
                self.zero_grad()
                self.manual_backward(super().training_step(batch, batch_idx))
                for optimizer in self.optimizers():
                    optimizer.step()

            def test_step(self, batch, batch_idx):
                self.log("test_error", (self(batch[0]).argmax(-1) != batch[1]).float().mean())

        class Moons(Moons):
            test_dataloader = Moons.val_dataloader
    """
    with pytest.raises(UserError, match="optimises manually"):
        train_variant(code)
    run = train_variant(code, "trainer.max_steps=100", "eval_every=45")
    assert (steps(run), run.results["passes"]) == ([0, 46, 90, 100], None)  # Lightning counts both optimisers' steps
    assert run.metrics["test/error"] == pytest.approx(1 - run.metrics["val/accuracy"])


@pytest.mark.parametrize(
    "yaml",
    [
        "model: {_target_: own.Classifier}\ndata: {_target_: spirals.Spirals}",
        "module: spirals.Classifier\nmodel: {_target_: spirals.network}\ndata: {_target_: own.Moons}",
    ],
)
def test_a_plain_class_works_beside_one_of_ours(yaml, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "spirals")
    assert train_variant("", "trainer.max_steps=40", yaml=yaml).results["best_step"] > 0


@pytest.mark.parametrize(
    ("code", "overrides", "message"),
    [
        ("del Moons.val_dataloader", [], "has no val_dataloader"),
        ("del Classifier.validation_step", [], "has no validation_step"),
        (
            "import pytorch_lightning as pl\nclass Moons(pl.LightningDataModule): pass",
            [],
            "import lightning.pytorch as pl",
        ),
        ("", ["flops=1e9"], "flops= needs"),
        ("", ["model.widht=3"], r"Did you mean model\.width"),
        ("", ["model._target_=torch.nn.ReLU"], "must be a LightningModule"),
        ("", ["data._target_=torch.nn.ReLU"], "must be a LightningDataModule"),
        ("Moons.__init__ = lambda self, folder: None", [], r"data\.folder is missing"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(code, overrides, message):
    with pytest.raises(UserError, match=message):
        train_variant(code, *overrides)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "code",
    [
        """
        class Classifier(Classifier):
            def validation_step(self, batch, batch_idx):
                if not self.trainer.sanity_checking:
                    super().validation_step(batch, batch_idx)
        """,
        """
        Moons.val_dataloader = lambda self: [DataLoader(self.val, 50), DataLoader(self.train, 400)]

        class Classifier(Classifier):
            def validation_step(self, batch, batch_idx, dataloader_idx):
                super().validation_step(batch, batch_idx)
        """,
        """
        class Moons(Moons):
            def setup(self, stage):
                if stage == "fit":
                    super().setup(stage)
        """,
        """
        class Classifier(Classifier):
            def __init__(self):
                super().__init__()
                self.layers = None

            def configure_model(self):
                self.layers = self.layers or nn.Sequential(nn.LazyLinear(2))
        """,
    ],
    ids=["no sanity logs", "two loaders", "setup for fit alone", "late and lazy layers"],
)
def test_a_usual_pattern_trains_is_extended_and_opens(code):
    train_variant(code, "epochs=1")
    run = train_mine("run_dir=run")
    assert run.results["best_step"] == 50
    assert lmtrain.load(run, config_dir="configs").evaluate()["loss"] == pytest.approx(run.metrics["val/loss"])


def test_the_final_scores_are_of_the_trained_layers_even_if_setup_makes_new_ones():
    run = train_variant("Classifier.setup = lambda self, stage: setattr(self, 'layers', nn.Linear(2, 2))")
    assert run.metrics["val/loss"] == pytest.approx(pd.read_csv(run.path / "history.csv")["val/loss"].min())


def test_the_module_sees_the_number_of_epochs():
    train_variant("Classifier.on_fit_start = lambda self: open('epochs', 'w').write(str(self.trainer.max_epochs))")
    assert Path("epochs").read_text() == "2"


def test_state_that_no_checkpoint_can_hold_is_refused_at_the_start():
    with pytest.raises(UserError, match=r"would hold pathlib\.\w+Path"):
        train_variant("import pathlib\nMoons.state_dict = lambda self: {'folder': pathlib.Path()}")
    assert not list(Path("run").rglob("*.ckpt"))


@pytest.mark.slow
def test_a_data_module_may_divide_its_batch_by_the_ranks():
    code = "Moons.train_dataloader = lambda self: DataLoader(self.train, 32 // self.trainer.world_size)"
    run = train_variant(code, "trainer.devices=2")
    assert (steps(run), run.results["passes"]) == ([0, 25, 50], pytest.approx(2))


def test_debug_shrinks_only_what_the_module_has():
    assert moons("debug=smoke").results["parameters"] == 2 * 16 + 16 + 16 * 2 + 2


@pytest.mark.slow
def test_it_is_swept_on_two_ranks():
    swept = ("-m", "experiment=moons", "epochs=2", "trainer.devices=2", "model.lr=1e-6,1e-2", "run_dir=sweep")
    done = command("lmtrain.run", "--config-dir", EXAMPLE, *swept)
    assert done.returncode == 0, done.stderr
    assert pd.read_csv("sweep/sweep.csv")["model.lr"].tolist() == [1e-2, 1e-6]
    assert pd.read_csv("sweep/model.lr=0.01/history.csv")["step"].tolist() == [0, 13, 26]
