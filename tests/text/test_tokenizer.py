import json
import random

import huggingface_hub
import pytest
from texts import random_string, sentences, write
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from lmtrain import UserError
from lmtrain.text.tokenizer import TextTokenizer


def careless_tokenizer(path, byte_level=True):
    """It lacks most bytes and an end token, adds a space, lowers the case, and cuts a text at five tokens."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel() if byte_level else pre_tokenizers.Whitespace()
    backend.decoder = decoders.ByteLevel()
    backend.train_from_iterator(sentences(50), trainers.BpeTrainer(vocab_size=60, show_progress=False))
    backend.add_tokens(["word"])
    backend.add_special_tokens(["<mask>"])
    backend.enable_truncation(5)
    return write(path, backend.to_str())


@pytest.fixture(params=["bpe", "bytes", "file"])
def tokenizer(request):
    if request.param == "bpe":
        return TextTokenizer.train([random_string(random.Random(1), 5000)], 500, 2)
    return TextTokenizer.named("bytes" if request.param == "bytes" else careless_tokenizer("tokenizer.json"))


def test_any_string_comes_back_exactly_and_holds_no_end_token(tokenizer):
    rng, reopened = random.Random(0), TextTokenizer(tokenizer.definition)
    for text in ["", " ", "<|endoftext|>", "A", *(random_string(rng, rng.randrange(60)) for _ in range(300))]:
        tokens = reopened.encode(text)
        assert tokenizer.decode(tokens) == text
        assert tokenizer.end not in tokens
        assert tokenizer.byte_counts()[tokens].sum() == len(text.encode())


def test_a_stream_never_shows_half_a_character():
    tokenizer = TextTokenizer.named("bytes")
    assert tokenizer.size == 257
    assert list(tokenizer.decode_stream(tokenizer.encode("a漢"))) == ["a", "", "", "漢", ""]


def test_a_given_tokenizer_keeps_its_numbers():
    original = Tokenizer.from_file(careless_tokenizer("tokenizer.json")).get_vocab()
    assert original.items() < Tokenizer.from_str(TextTokenizer.named(".").definition).get_vocab().items()


def test_training_is_repeatable_and_stops_at_what_the_text_offers():
    first, second = (TextTokenizer.train(sentences(200), 5000, 2) for _ in range(2))
    assert first.definition == second.definition
    assert first.size == len(json.loads(first.definition)["model"]["vocab"]) < 400


def test_a_hub_name_is_downloaded(monkeypatch):
    def hf_hub_download(name, file):
        if name != "owner/model":
            raise ConnectionError("no route")
        return careless_tokenizer(file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    assert len(TextTokenizer.named("owner/model").encode(" and then")) == 2
    with pytest.raises(UserError, match="hub did not give it: no route"):
        TextTokenizer.named("owner/other")


def test_what_is_no_lossless_tokenizer_is_refused():
    for name, message in [
        (careless_tokenizer("words.json", byte_level=False), "not byte-level"),
        (write("broken.json", "{}"), "Cannot read broken.json as a tokenizer"),
        ("missing.json", "no tokenizer at missing.json"),
    ]:
        with pytest.raises(UserError, match=message):
            TextTokenizer.named(name)
