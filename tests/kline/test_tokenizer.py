import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import random_tokenizer

from lmtrain import UserError
from lmtrain.kline import KlineTokenizer, TokenizerConfig, tokenizer_network


@pytest.fixture
def reference(test_data):
    return KlineTokenizer.from_pretrained(test_data / "kronos/tokenizer")


@pytest.fixture
def expected(test_data):
    return load_file(test_data / "kronos/expected.safetensors")


def assert_close(ours, upstreams):
    torch.testing.assert_close(ours, upstreams, atol=1e-4, rtol=0)


def test_tokens_and_reconstructions_match_upstream(reference, expected):
    s1, s2 = reference.encode(expected["x"])
    assert torch.equal(s1, expected["s1"])
    assert torch.equal(s2, expected["s2"])
    assert torch.equal(s1 + (s2 << 6), expected["index"])
    coarse, full, latent = reference(expected["x"])
    assert_close(latent, expected["latent"])
    assert_close(coarse, expected["recon_coarse"])
    assert_close(full, expected["recon_full"])
    assert_close(reference.decode(s1, s2), expected["recon_full"])


@pytest.mark.parametrize("fold_from", [0, 10_000])
def test_loss_and_gradients_match_upstream(reference, expected, fold_from, monkeypatch):
    monkeypatch.setattr("lmtrain.kline.tokenizer_network._FOLD_FROM_WIDTH", fold_from)
    losses = reference.train().losses(expected["x"])
    losses["loss"].backward()
    assert_close(losses["loss"], expected["loss"])
    assert_close(losses["bsq"], expected["bsq_loss"])
    assert_close(reference.embed.weight.grad, expected["grad.embed.weight"])
    assert_close(reference.to_latent.weight.grad, expected["grad.quant_embed.weight"])
    assert_close(reference.head.weight.grad, expected["grad.head.weight"])


def test_saving_upstreams_folder_gives_it_back(reference, test_data, tmp_path):
    reference.save_pretrained(tmp_path)
    folders = tmp_path, test_data / "kronos/tokenizer"
    ours, upstreams = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert ours == upstreams
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in folders), rtol=1e-6, atol=0)


def test_a_predictor_is_not_taken_for_a_tokenizer(test_data):
    with pytest.raises(UserError, match="Kronos predictor"):
        KlineTokenizer.from_pretrained(test_data / "kronos/predictor")


def test_the_published_size_is_what_a_bare_config_means(tmp_path):
    KlineTokenizer(TokenizerConfig()).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    assert sum(weight.numel() for weight in KlineTokenizer.from_pretrained(tmp_path).parameters()) == 3_958_042


def test_a_later_candle_changes_nothing_earlier():
    network, x = random_tokenizer(), torch.randn(2, 20, 6)
    changed = torch.cat([x[:, :12], torch.randn(2, 8, 6)], 1)
    for before, after in zip(network(x), network(changed), strict=True):
        assert torch.equal(before[:, :12], after[:, :12])
        assert not torch.equal(before[:, 12:], after[:, 12:])


@pytest.mark.parametrize(("s1_bits", "s2_bits"), [(3, 8), (9, 2)])
def test_unequal_bit_counts_decode_rightly_after_a_save(tmp_path, s1_bits, s2_bits):
    network, x = random_tokenizer(s1_bits=s1_bits, s2_bits=s2_bits, decoder_layers=1), torch.randn(2, 20, 6)
    network.save_pretrained(tmp_path)
    loaded = KlineTokenizer.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.decode(*loaded.encode(x)), network(x).full)
    assert 11 % json.loads((tmp_path / "config.json").read_text())["group_size"] == 0


def test_sharpness_keeps_the_corner_and_sends_the_gradient_to_unsure_bits():
    z = torch.tensor([0.01, -0.01, 0.7, -0.7], requires_grad=True)
    corner = tokenizer_network.quantise(z, sharpness=1.5)
    corner.sum().backward()
    assert corner.tolist() == [0.5, -0.5, 0.5, -0.5]
    assert z.grad[:2].min() > 10 * z.grad[2:].max() > 0


def test_correlation_is_zero_for_independent_bits():
    assert (
        tokenizer_network.bit_correlation(
            tokenizer_network.corners(tokenizer_network.unpack_bits(torch.arange(16)[None], 4))
        )
        == 0
    )
    assert (
        tokenizer_network.bit_correlation(
            tokenizer_network.corners(tokenizer_network.unpack_bits(torch.tensor([[0, 15]]), 4))
        )
        == 12 / 16
    )


def test_ids_are_least_significant_bit_first():
    assert tokenizer_network.pack_bits(torch.tensor([True, True, False, False])) == 3
    assert tokenizer_network.unpack_bits(torch.tensor(3), 4).tolist() == [1, 1, 0, 0]
    for wrong in (16, -1):
        with pytest.raises(ValueError, match="between 0 and 15"):
            tokenizer_network.unpack_bits(torch.tensor(wrong), 4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop("encoder.1.ffn.w3.weight"), "lacks encoder.1.ffn.w3.weight"),
        (lambda weights: weights.update({"head.bias": torch.zeros(5)}), r"head.bias of shape \(5,\), not \(6,\)"),
        (lambda weights: weights.update({"encoder.2.norm1.weight": torch.ones(16)}), "has encoder.2.norm1.weight"),
        (lambda weights: weights["embed.bias"].fill_(torch.nan), "embed.bias that are not finite"),
    ],
)
def test_a_wrong_or_missing_weight_is_named(tmp_path, damage, message):
    random_tokenizer().save_pretrained(tmp_path / "good")
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "good/model.safetensors").items()}
    damage(weights)
    shutil.copy(tmp_path / "good/config.json", tmp_path)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        KlineTokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "cut short", "Cannot read .*model.safetensors"),
        ("config.json", "{", "Cannot read .*config.json"),
        ("config.json", '{"d_model": "wide"}', "does not describe a tokenizer"),
        ("config.json", '{"d_in": 5}', "d_in=5"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    random_tokenizer().save_pretrained(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        KlineTokenizer.from_pretrained(tmp_path)


def test_unevenness_is_0_for_every_code_alike_and_grows_as_codes_go_unused():
    codes = tokenizer_network.corners(tokenizer_network.unpack_bits(torch.arange(64), 6))[:, None]
    whole, half, one = (float(tokenizer_network.unevenness(used)) for used in (codes, codes[:32], codes[:1]))
    assert whole == pytest.approx(0, abs=1e-5)
    assert one == pytest.approx(6 * half, rel=1e-3)
    assert 0.3 < half < 0.7
