"""Paragraphs, and what must come through a translation unchanged."""

import random
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from lmtrain.translation.casing import Casing
from lmtrain.translation.copying import Copier, restore
from lmtrain.translation.decimals import decimal_mark_in
from lmtrain.translation.sentences import SentenceRules
from lmtrain.translation.tags import with_tags, without_tags
from lmtrain.translation.tokens import PLACEHOLDERS, Vocabulary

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
    ["48213", "3:75", "Okonkwo", "Yuki Tanaka", "https://a.example/x?q=1", "kim.lee@example.org", "XJ-900", "東京"],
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


@pytest.mark.parametrize(
    "span",
    "{name} {0} {} {{user.name}} ${total} %d %1$s %(user)s %.2f %@ %1 <file> <br_x/> &nbsp; max_size __init__ "  # noqa: SIM905
    "my_file.txt $HOME --dry-run [b] [/b] [color=#f00]".split(),
)
def test_markup_is_hidden_whole_also_if_training_had_it(span):
    for sources, targets in (
        (GERMAN, ENGLISH),
        ([f"{one} {span}" for one in GERMAN], [f"{one} {span}" for one in ENGLISH]),
    ):
        assert Copier.learn(sources, targets).hide(f"Ein Hund {span} rennt.") == [
            (f"Ein Hund {PLACEHOLDERS[0]} rennt.", [span])
        ]


def test_markup_that_the_targets_lack_is_left_to_the_network():
    copier = Copier.learn([f"<b>Hund</b> {number}" for number in range(20)], ["dog"] * 20)
    assert copier.hide("<b>Hund</b>") == [("<b>Hund</b>", [])]


@pytest.mark.parametrize(
    ("marks", "sentence", "copy"),
    [
        (",.", "mit 1.500", "1,500"),
        (",.", "mit 1.234.567,89", "1,234,567.89"),
        (",.", "mit 1,5-2,5", "1.5-2.5"),
        (",.", "mit 1,5kg", "1.5kg"),
        (",.", "am 24.12.2020", "24.12.2020"),
        (",.", "mit 3.11", "3.11"),
        (",.", "mit 192.168.178.100", "192.168.178.100"),
        (".,", "mit 1,500.25", "1.500,25"),
        (".,", "mit 3.75", "3,75"),
        (".,", "mit Max 3.11", "3.11"),
        (",,", "mit 1.500", "1.500"),
    ],
)
def test_a_number_keeps_its_value_under_the_targets_marks(marks, sentence, copy):
    copier = replace(Copier.learn(GERMAN, ENGLISH), source_mark=marks[0], target_mark=marks[1])
    assert copier.hide(sentence)[0][1][-1].endswith(copy)


def test_the_decimal_mark_comes_from_the_numbers_or_else_the_words():
    assert (decimal_mark_in(GERMAN), decimal_mark_in(ENGLISH), decimal_mark_in(["abc"])) == (",", ".", "")
    assert decimal_mark_in([f"Ein Brot kostet {number}.50 Franken" for number in range(30)]) == "."


@pytest.mark.parametrize("change", [str, str.upper, str.lower, str.title, lambda one: one.replace("Hund", "HUND")])
def test_a_sentence_gets_the_case_of_training_back(change):
    sources = [*GERMAN, *["Ein großer Hund rennt am Strand."] * 6]
    vocabulary = Vocabulary.train(sources, "subwords", 500, 2)
    casing = Casing(vocabulary, SentenceRules.learn(sources), Copier.learn(sources, ["a"] * len(sources)))
    sentence = "Ein großer Hund rennt über die Wiese mit"
    assert casing.usual(change(sentence) + " {userName} Kim@example.org") == sentence + " {userName} Kim@example.org"


def placed(line, translation, alignment):
    """Tag a translation whose words are tokens, each of which attends to that word of the source."""
    bare, tags = without_tags(line)
    stops = [np.cumsum([len(word) for word in text.split()]) for text in (bare, translation)]
    return with_tags(translation, tags, *stops, np.eye(len(stops[0]))[alignment])


def test_tags_go_around_the_translation_of_their_words():
    line = '<p>hat <a href="x. y">den <b>Hund</b></a> <i>gesehen</i></p>'
    assert placed(line, "has seen the dog", [0, 3, 1, 2]) == '<p>has <i>seen</i> <a href="x. y">the <b>dog</b></a></p>'
    assert without_tags("Öffne <file>, wenn a < b") == ("Öffne <file>, wenn a < b", [])


@pytest.mark.parametrize("seed", range(30))
def test_tags_stay_nested_wherever_the_attention_goes(seed):
    rng = random.Random(seed)
    words = ["wort"] * 8
    for name in "biu":
        start = rng.randrange(len(words))
        stop = rng.randrange(start, len(words)) + 1
        words[start:stop] = [f"<{name}>{' '.join(words[start:stop])}</{name}>"]
    tagged = placed(" ".join(words), "a bb c dd e", rng.choices(range(8), k=5))
    root = ElementTree.fromstring(f"<r>{tagged}</r>")
    assert ("".join(root.itertext()), sorted(one.tag for one in root.iter())) == ("a bb c dd e", [*"biru"])


def test_a_word_that_mostly_starts_sentences_has_no_capital_within_one_and_a_compound_is_as_its_last_part():
    sources = ["Eine Frau liest."] * 30 + ["Ein Hund sieht eine Katze."]
    vocabulary = Vocabulary.train(sources, "subwords", 400, 2)
    copier = Copier.learn(sources, ["a"] * len(sources))
    for known in (copier, replace(copier, capitalised=None)):  # the second is as in a model of 0.1.0
        assert Casing(vocabulary, SentenceRules.learn(sources), known).usual("EINE FRAU SIEHT EINE FRAU.") == (
            "Eine Frau sieht eine Frau."
        )
    assert Casing(vocabulary, SentenceRules(), copier).usual("ein hund sieht eine hauskatze").endswith("eine Hauskatze")
