"""`model.block=` and `model.router=`."""

import sys
from pathlib import Path

import pytest
import torch
from texts import SMALL, random_network, text_overrides, train_text

import lmtrain
from lmtrain.errors import UserError
from lmtrain.nn.block import Block
from lmtrain.text.config import RecursiveConfig, TransformerConfig
from lmtrain.text.networks.routers import Route, Router
from lmtrain.text.trained import new_network

EXAMPLE = Path(__file__).parents[3] / "examples/router"


class Squared(Block):
    def gated(self, x):
        gate, up = self.gate_up(self.ff_norm(x)).chunk(2, -1)
        return gate.relu().square() * up


class ByNumber(Router):
    def forward(self, candidates):
        index = (candidates.tokens_N % 4 >= len(candidates.earlier)).nonzero()[:, 0]
        gate = torch.ones(len(index))
        return Route(index, candidates.packing.subset(index), gate, gate)


def test_a_router_from_the_base_class_decides_the_depths():
    network = random_network(RecursiveConfig(**SMALL, router=f"{__name__}.ByNumber"))
    hidden = network.hidden(torch.arange(8)[None], torch.tensor([8]))
    assert hidden.depth_N.tolist() == [1, 2, 3, 4] * 2
    assert hidden.terms["expected_depth"] == 2.5


def test_a_block_of_your_own_is_trained_loaded_and_kept_from_formats_that_lack_it(text_file):
    run = train_text("transformer_lm", text_file, "run", f"model.block={__name__}.Squared")
    for place in (run, run.path / "best_model"):
        model = lmtrain.load(place, config_dir=Path(__file__).parent)
        assert [type(block) for block in model.network.blocks] == [Squared] * len(model.network.blocks)
        assert model.evaluate()["loss"] == pytest.approx(run.metrics["val/loss"], rel=1e-5)
    assert "model_type" not in (run.path / "best_model/config.json").read_text()
    with pytest.raises(UserError, match=r"cannot run .*Squared"):
        model.export("model.gguf")
    with pytest.raises(UserError, match=r"names .*Squared, and this command does not"):
        train_text("transformer_lm", text_file, "run", "trainer.max_steps=20")


def test_the_example_trains_with_its_router(text_file):
    run = lmtrain.train("router", *text_overrides(text_file, "run"), config_dir=EXAMPLE)
    assert type(lmtrain.load(run, config_dir=EXAMPLE).network.router).__name__ == "TwoLayers"


def test_building_a_network_imports_nothing_and_takes_only_a_subclass():
    with pytest.raises(UserError, match=r"model\.block=this\.Block is code of your own"):
        new_network(TransformerConfig(block="this.Block"), 10)
    assert "this" not in sys.modules
    with pytest.raises(UserError, match=r"must name a subclass of lmtrain\.nn\.block\.Block"):
        new_network(TransformerConfig(block="pathlib.Path"), 10)
