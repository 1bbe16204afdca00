"""Paragraphs, and what must come through a translation unchanged."""

import random

import pytest

from lmtrain.translation.copying import Copier, restore
from lmtrain.translation.sentences import SentenceRules
from lmtrain.translation.tokens import PLACEHOLDERS

GERMAN = ["Ein Hund rennt über die Wiese.", "Zwei Kinder spielen am Strand mit 2 Bällen, sagt Max."] * 6
ENGLISH = ["A dog runs over the meadow.", "Two children play on the beach with 2 balls, says Max."] * 6


@pytest.mark.parametrize(
    "sentences",
    [
        ["Ein Hund rennt.", "Zwei Kinder spielen!", "Liest sie?"],
        ["Dr. Weber kam am 3. Mai, z.B. mit J. R. Smith.", "Es kostet 3.50 Euro."],
        ['Er sagte: "Komm her."', "Sie kam."],
        ["Eine Frau feiert ihren 100. Geburtstag.", "Er steht vor einem Yahoo! Schild.", "Es war 1999.", "Toll!"],
        ["Siehe www.example.org.", "Danke."],
        ["the dog runs.", "the cat sleeps."],
    ],
)
def test_a_paragraph_is_divided_into_its_sentences(sentences):
    assert SentenceRules().split(" ".join(sentences)) == sentences


def test_scripts_without_spaces_are_divided_at_their_own_marks():
    assert SentenceRules().split("狗在跑。猫在睡觉。") == ["狗在跑。", "猫在睡觉。"]


def test_the_sources_show_whether_lines_are_sentences_and_which_words_are_abbreviations():
    assert SentenceRules.learn(GERMAN).are_single
    assert not SentenceRules.learn([" ".join(GERMAN[:2])] * 5).are_single
    line = "Sie wohnt in der Abt. Nord."
    assert (len(SentenceRules().split(line)), len(SentenceRules.learn([line] * 3).split(line))) == (2, 1)


@pytest.mark.parametrize(
    "span",
    ["48213", "3,75", "Okonkwo", "Yuki Tanaka", "https://a.example/x?q=1", "kim.lee@example.org", "XJ-900", "東京"],
)
def test_what_training_never_saw_is_hidden(span):
    hidden = Copier.learn(GERMAN, ENGLISH).hide(f"Ein Hund rennt mit {span} über die Wiese.")
    assert hidden == [(f"Ein Hund rennt mit {PLACEHOLDERS[0]} über die Wiese.", [span])]


def test_a_compound_of_known_words_is_translated():
    assert Copier.learn(GERMAN, ENGLISH).hide("Ein Strandhund rennt.") == [("Ein Strandhund rennt.", [])]


@pytest.mark.parametrize("seed", range(20))
def test_no_span_is_lost_however_many_there_are_and_whatever_the_network_writes(seed):
    rng = random.Random(seed)
    numbers = [str(rng.randrange(1000, 10**6)) for _ in range(rng.randrange(1, 30))]
    parts = Copier.learn(GERMAN, ENGLISH).hide(" mit ".join(numbers))
    assert " ".join(restore(text, spans) for text, spans in parts) == " mit ".join(numbers)
    assert " ".join(restore("", spans) for _, spans in parts).split() == numbers


def test_where_sources_often_lack_a_full_stop_a_word_that_only_ever_opens_one_divides():
    line = "Ein Hund rennt Zwei Kinder spielen"
    captions, prose = SentenceRules.learn([source[:-1] for source in GERMAN] * 10), SentenceRules.learn(GERMAN * 10)
    assert (captions.split(line), prose.split(line)) == (["Ein Hund rennt", "Zwei Kinder spielen"], [line])


@pytest.mark.parametrize("around", ["mit {}.", '"{}",sagt', "\u201e{}\u201c", "\xab{}\xbb", "请看{}了解", "{}をご覧"])
@pytest.mark.parametrize(
    "address",
    [
        "https://de.wikipedia.org/wiki/Düsseldorf",
        "https://www.bäckerei.ch/brot",
        "spiegel.at",
        "zeit.ch/bücher?seite=2",
        "github.dev",
        "jörg@bäckerei.ch",
    ],
)
def test_an_address_is_hidden_whole_and_alone(address, around):
    copier = Copier.learn([*GERMAN, around.format("")], [*ENGLISH, "see"])
    assert copier.hide(around.format(address)) == [(around.format(PLACEHOLDERS[0]), [address])]


@pytest.mark.parametrize(
    ("sources", "sentences"),
    [
        ("english", ["A man reads The New York Times on a bench."]),
        ("english", ["A woman wearing a Wonder Woman in red costume"]),
        ("english", ["Man and Woman in red."]),
        ("english", ["A man reads on a bench", "The dog runs", "Woman in red."]),
        ("german", ["Ein Mann liest Der Spiegel im Park."]),
        ("german", ["Ein Mann liest im Park", "Der Hund rennt", "Ein Matador reitet."]),
    ],
)
def test_an_opener_within_a_name_begins_no_sentence(sources, sentences):
    starts = {"english": ["A man reads", "The dog runs", "Woman in red"], "german": ["Ein Mann", "Der Hund"]}
    common, *rare = starts[sources]
    assert SentenceRules.learn([common] * 900 + rare * 60).split(" ".join(sentences)) == sentences
