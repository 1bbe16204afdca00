"""The blocks are traced as in a real run, but the graphs run as they are: a C++ compiler would take minutes."""

import pytest
import torch
from samples import DIVISIBLE, train, weights
from texts import train_text

from lmtrain.core import hardware

FOLDED = ("model.width=128", "model.layers=3", *DIVISIBLE)


@pytest.fixture
def graphs(monkeypatch):
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setattr(hardware, "has_compiler", lambda: True)
    with torch.compiler.set_stance(force_backend=backend), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield traced


def test_each_run_of_a_process_is_compiled_and_trains_as_an_uncompiled_one(candle_file, graphs):
    eager = train(candle_file, "eager", *FOLDED, "compile=false")
    assert not graphs
    train(candle_file, "earlier", *FOLDED, "model.heads=4", "model.dropout=0.1", "model.ff_dropout=0", "compile=true")
    graphs.clear()
    compiled = train(candle_file, "compiled", *FOLDED, "compile=true")
    assert graphs
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("experiment", ["transformer_mlm", "mor_lm"])
def test_batches_of_changing_shape_stay_compiled(experiment, text_file, graphs):
    settings = "data.mode=lines", "optim=adamw", "optim.eps=1e-3"
    eager, compiled = (
        train_text(experiment, text_file, name, *settings, f"compile={name}") for name in ("false", "true")
    )
    assert graphs
    assert compiled.metrics["val/loss"] == pytest.approx(eager.metrics["val/loss"], rel=1e-4)
