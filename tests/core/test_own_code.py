"""A subclass that changes a built-in network: it is built from that code or refused, and never taken for ours."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning import Trainer
from own_code import write_experiment
from texts import text_overrides

import lmtrain
from lmtrain import UserError
from lmtrain.core.optim import adamw
from lmtrain.core.schedules import constant
from lmtrain.kline import TokenizerConfig
from lmtrain.kline.tokenizer_module import TokenizerModule
from lmtrain.text.config import TransformerConfig
from lmtrain.text.data import TextData
from lmtrain.text.modules import LanguageModule, TextOptions

STORED = Path(__file__).parents[1] / "stored/587b27a"
CODE = """
    import torch
    from lmtrain.kline.tokenizer_module import TokenizerModule
    from lmtrain.text.modules import LanguageModule

    class Gain(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, self.gain = layer, torch.nn.Parameter(torch.tensor(3.0))

        def forward(self, x):
            return self.gain * self.layer(x)

    class NewWeights(LanguageModule):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.network.norm = Gain(self.network.norm)

    class SameWeights(LanguageModule):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.network.norm.register_forward_hook(lambda layer, inputs, output: 3 * output)

    class OtherLoss(LanguageModule):
        def losses(self, batch):
            return {"loss": 2 * super().losses(batch)["loss"]}

    class Capped(LanguageModule):
        def __init__(self, *arguments, cap=3.0, **keywords):
            super().__init__(*arguments, **keywords)
            logits = self.network.logits
            self.network.logits = lambda states: cap * (logits(states) / cap).tanh()

    class CappedToo(Capped):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)

    class OwnHead(LanguageModule):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.network.head = torch.nn.Linear(self.network.config.width, self.tokenizer.size)

    class Scaled(TokenizerModule):
        def __init__(self, *arguments, factor=1.0, **keywords):
            super().__init__(*arguments, **keywords)
            self.network.factor = factor
"""


@pytest.fixture(autouse=True)
def _code():
    write_experiment("defaults: [transformer_lm]", CODE)


def test_a_variant_is_built_from_its_code_or_refused_by_name(text_file, verb):
    run = lmtrain.train("mine", *text_overrides(text_file, "run", "module=own.NewWeights"), config_dir="configs")
    for place in (run, run.path / "best_model"):
        sys.modules.pop("own")
        with pytest.raises(UserError, match=r"trained with own\.NewWeights, which is code of your own"):
            lmtrain.load(place)
        model = lmtrain.load(place, config_dir="configs")
        assert model.evaluate()["loss"] == pytest.approx(run.metrics["val/loss"], rel=1e-5)
    assert "model_type" not in (run.path / "best_model/config.json").read_text()
    with pytest.raises(UserError, match=r"cannot run own\.NewWeights"):
        model.export("model.gguf")
    assert verb("generate", run, "the", "--max-tokens", 2, "--config-dir", "configs")[0] == 0
    assert sys.modules["own"].NewWeights.load_from_checkpoint(run).network.norm.gain == model.network.norm.gain
    with pytest.raises(UserError, match=r"trained with own\.NewWeights, and this is LanguageModule"):
        LanguageModule.load_from_checkpoint(run)
    with pytest.raises(UserError, match=r"init_from was trained with own\.NewWeights"):
        lmtrain.train("mine", *text_overrides(text_file, "tuned", f"init_from={run}"), config_dir="configs")


def stored_run_of(module):
    run = Path(shutil.copytree(STORED / "transformer_lm/finished", module))
    config = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"module": module}))
    return run


def test_a_stored_run_of_a_subclass_is_told_by_its_settings():
    run, tokens = stored_run_of("own.SameWeights"), torch.arange(8)[None]
    built_in = lmtrain.load(STORED / "transformer_lm/finished").network(tokens)
    for place in (run, run / "best_model"):
        with pytest.raises(UserError, match=r"own\.SameWeights"):
            lmtrain.load(place)
        torch.testing.assert_close(lmtrain.load(place, config_dir="configs").network(tokens), 3 * built_in)


def test_a_subclass_that_changes_only_the_loss_makes_no_variant():
    folder = lmtrain.load(stored_run_of("own.OtherLoss"), config_dir="configs").export("exported")
    assert "model_type" in (folder / "config.json").read_text()
    assert lmtrain.load(folder).kind == "transformer_lm"


def test_a_record_cannot_have_a_script_of_the_folder_run():
    Path("configs/tidy_up.py").write_text("open('has_run', 'w').close()")
    with pytest.raises(UserError, match="neither defines nor names"):
        lmtrain.load(stored_run_of("tidy_up.Module"), config_dir="configs")
    assert not Path("has_run").exists()


def test_a_subclass_keeps_its_arguments_and_stays_out_of_kronoss_format():
    sys.path.append("configs")
    import own

    module = own.Scaled(TokenizerConfig(width=16, heads=2), adamw(), constant(), factor=2.0)
    folder = module.trained_model().export("exported")
    assert "d_model" not in (folder / "config.json").read_text()
    assert lmtrain.load(folder, config_dir="configs").network.factor == 2.0
    with pytest.raises(UserError, match=r"Kronos cannot run own\.Scaled"):
        module.network.save_pretrained("theirs")


def text_variant(name, data, **arguments):
    sys.path.append("configs")
    import own

    config = TransformerConfig(width=16, heads=2, layers=1)
    return getattr(own, name)(config, adamw(), constant(), **data.for_module(), **arguments)


@pytest.mark.parametrize("name", ["Capped", "OwnHead"])
def test_training_goes_through_a_variants_output_layer(text_file, name):
    data = TextData(str(text_file), vocab_size=300, context=8)
    module, batch = text_variant(name, data), data.splits["train"][np.arange(2)]
    module.apply_options(TextOptions(sampled_softmax=20))
    loss = module.losses(batch)["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(module(batch.tokens).flatten(0, 1), batch.targets.flatten()))
    loss.backward()
    assert all(weight.grad is not None for weight in module.parameters())


def test_a_checkpoint_gives_back_the_arguments_that_a_subclass_passes_on(text_file):
    data = TextData(str(text_file), vocab_size=300, context=8)
    module, tokens = text_variant("CappedToo", data, cap=0.1, seed=3), torch.arange(8)[None]
    trainer = Trainer(max_steps=1, barebones=True, accelerator="cpu", limit_val_batches=0)
    trainer.fit(module, data)
    trainer.save_checkpoint("capped.ckpt")
    loaded = type(module).load_from_checkpoint("capped.ckpt")
    assert (loaded.hparams.cap, loaded.seed) == (0.1, 3)
    torch.testing.assert_close(loaded(tokens), module(tokens))


def test_a_layer_that_no_code_builds_again_is_refused():
    sys.path.append("configs")
    import own

    module = TokenizerModule(TokenizerConfig(width=16, heads=2), adamw(), constant())
    module.network.head = own.Gain(module.network.head)
    with pytest.raises(UserError, match=r"the layer own\.Gain"):
        lmtrain.load(module.trained_model().export("exported"), config_dir="configs")
