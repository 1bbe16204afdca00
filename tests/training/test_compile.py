"""The blocks are traced as in a real run, but the graphs run as they are: a C++ compiler would take minutes."""

import pytest
import torch
from samples import DIVISIBLE, train, weights
from texts import train_text
from torch._dynamo.utils import counters

from lmtrain import UserError
from lmtrain.core import hardware
from lmtrain.training import loop, plan

FOLDED = ("model.width=128", "model.layers=3", "model.codes=learnt", *DIVISIBLE)


@pytest.fixture
def graphs(monkeypatch):
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setattr(hardware, "missing_to_compile", lambda device_type: None)
    monkeypatch.setattr(loop, "compiler_failure", lambda device: None)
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
    assert any(map(takes_any_shape, graphs))
    assert compiled.metrics["val/loss"] == pytest.approx(eager.metrics["val/loss"], rel=1e-4)


def takes_any_shape(graph):
    return any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in graph.graph.nodes)


@pytest.mark.parametrize("experiment", ["kline_tokenizer", "transformer_mlm", "mor_lm"])
def test_each_of_a_few_shapes_keeps_its_own_graph_so_a_resumed_step_rounds_alike(
    experiment, candle_file, text_file, graphs
):
    if experiment == "kline_tokenizer":  # its decoder takes twice the encoder's batch
        train(candle_file, "run", "compile=true")
    else:
        steady = ["model.depth_spread=0"] if experiment == "mor_lm" else []
        train_text(experiment, text_file, "run", "compile=true", *steady)
    assert graphs
    assert not any(map(takes_any_shape, graphs))


def test_a_language_models_loss_is_compiled_and_trains_alike(text_file, graphs):
    eager, compiled = (
        train_text("transformer_lm", text_file, name, "optim=adamw", "optim.eps=1e-3", f"compile={name}")
        for name in ("false", "true")
    )
    assert any("cross_entropy" in graph.code for graph in graphs)
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("experiment", "setting", "compiles"),
    [
        ("transformer_lm", "data.mode=packed", True),
        ("transformer_lm", "data.mode=lines", False),
        ("mor_lm", "model.routing=token", False),
    ],
)
def test_auto_compiles_on_a_cpu_only_what_still_resumes_exactly(
    experiment, setting, compiles, text_file, graphs, monkeypatch
):
    monkeypatch.setattr(plan, "COMPILE_FROM_STEPS", 1)
    train_text(experiment, text_file, "run", setting)
    assert bool(graphs) == compiles


def test_if_the_compiler_fails_auto_goes_on_uncompiled_and_true_is_refused(text_file, monkeypatch, capsys):
    def broken(graph, inputs):
        raise RuntimeError("fatal error: omp.h: No such file or directory")

    monkeypatch.setattr(hardware, "missing_to_compile", lambda device_type: None)
    monkeypatch.setattr(loop, "compiler_failure", loop.compiler_failure.__wrapped__)  # without its cache
    monkeypatch.setattr(plan, "COMPILE_FROM_STEPS", 1)
    with torch.compiler.set_stance(force_backend=broken):
        assert train_text("transformer_lm", text_file, "auto", "trainer.max_steps=1").is_complete
        with pytest.raises(UserError, match=r"omp\.h"):
            train_text("transformer_lm", text_file, "true", "compile=true")
    assert "goes on uncompiled" in capsys.readouterr().err


@pytest.mark.parametrize("experiment", ["transformer_mlm", "mor_lm"])
def test_a_block_of_packed_tokens_is_one_graph(experiment, text_file, graphs):
    counters.clear()
    train_text(experiment, text_file, "run", "data.mode=lines", "compile=true")
    assert graphs
    assert not counters["graph_break"]
