from dataclasses import replace

import numpy as np
import pytest
import torch
from parallel import CONFIGS, random_translator
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lmtrain.core.optim import muon
from lmtrain.translation.search import beam_search
from lmtrain.translation.tokens import Sentences

SOURCES, TARGETS = [[3, 4, 0], [5, 6, 7, 8, 11, 0], [9, 0]], [[1, 2, 3, 4, 0], [5, 0], [6, 7, 0]]
every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def padded(rows):
    return Sentences.of(rows)[np.arange(len(rows))]


@every_config
def test_padding_changes_nothing_and_is_not_scored(config):
    network = random_translator(config)
    logits, targets = network.predict(padded(SOURCES), padded(TARGETS))
    alone = [network.predict(padded([s]), padded([t]))[0] for s, t in zip(SOURCES, TARGETS, strict=True)]
    torch.testing.assert_close(logits, torch.cat(alone))
    assert targets.tolist() == [token for row in TARGETS for token in row]


@every_config
def test_a_token_at_a_time_gives_the_logits_of_one_call_so_no_later_token_counts(config):
    network = random_translator(config)
    decoding = network.decoding(padded(SOURCES[1:2]))
    steps = [decoding.next_log_probs(torch.tensor([[token]]))[0] for token in [0, *TARGETS[0][:-1]]]
    whole = network.predict(padded(SOURCES[1:2]), padded(TARGETS[:1]))[0]
    torch.testing.assert_close(torch.cat(steps), whole.log_softmax(-1))


@every_config
def test_a_search_in_a_batch_is_the_search_of_each_alone(config):
    network, limits = random_translator(config), torch.tensor([4, 9, 6])
    alone = [beam_search(network.decoding(padded([s])), limits[i, None], 4, 1.0)[0] for i, s in enumerate(SOURCES)]
    together = beam_search(network.decoding(padded(SOURCES)), limits, 4, 1.0)
    assert [best.tokens for (best,) in together] == [best.tokens for (best,) in alone]


def test_the_encoder_is_torchs_bidirectional_gru():
    (layer,), x, lengths = random_translator(CONFIGS["default"]).encoder, torch.randn(3, 6, 16), padded(SOURCES).lengths
    reference = torch.nn.GRU(16, 8, bidirectional=True, batch_first=True)
    backwards = {f"{name}_reverse": weight for name, weight in layer.backwards.state_dict().items()}
    reference.load_state_dict(layer.forwards.state_dict() | backwards)
    states, last = reference(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    real, ours = padded(SOURCES).real, layer(x, lengths)
    torch.testing.assert_close(ours[0][real], pad_packed_sequence(states, batch_first=True)[0][real])
    torch.testing.assert_close(ours[1], torch.cat([*last], -1))


def test_without_teacher_forcing_the_decoder_reads_its_own_guesses():
    network = random_translator(replace(CONFIGS["default"], teacher_forcing=0.0, dropout=0.0))
    source, target = padded(SOURCES[:1]), padded(TARGETS[:1])
    forced, free = network.predict(source, target)[0], network.train().predict(source, target)[0]
    assert not torch.allclose(free, forced)
    torch.testing.assert_close(free, network.eval().predict(source, padded([free.argmax(-1).tolist()]))[0])


@every_config
@pytest.mark.parametrize("bf16", [False, True])
def test_every_weight_learns_when_the_decoder_guesses(config, bf16):
    network = random_translator(replace(config, teacher_forcing=0.5)).train()
    with torch.autocast("cpu", enabled=bf16):
        logits, targets = network.predict(padded(SOURCES), padded(TARGETS))
    torch.nn.functional.cross_entropy(logits, targets).backward()
    assert [name for name, weight in network.named_parameters() if weight.grad is None or not weight.grad.any()] == []


def test_muon_takes_the_recurrent_matrices_and_not_the_embeddings():
    network = random_translator(CONFIGS["default"])
    matrices = {*muon()(network, False).param_groups[0]["params"]}
    others = {name for name, weight in network.named_parameters() if weight.ndim == 2 and weight not in matrices}
    assert others == {"source_embed.weight", "target_embed.weight"}


def test_under_a_gpus_bf16_the_gru_keeps_out_of_autocast_which_would_take_fp16(monkeypatch):
    network, seen = random_translator(CONFIGS["default"]), []
    forward = torch.nn.GRU.forward
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(
        torch.nn.GRU, "forward", lambda *args: seen.append(torch.is_autocast_enabled("cpu")) or forward(*args)
    )
    with torch.autocast("cpu", torch.bfloat16):
        network.predict(padded(SOURCES), padded([[1, 0]] * len(SOURCES)))
    assert seen == [False] * 3
