import csv
import html
import random
from pathlib import Path

import pytest
from parallel import read
from texts import sentences, write

from lmtrain import UserError

SEEDS = pytest.mark.parametrize("seed", range(8))


def made(seed, forms=("{}", "{}, ja", 'So "{}"', '"{}" & <so>', '"{}"')):
    rng = random.Random(seed)
    return rng, [tuple(rng.choice(forms).format(text) for text in (one, one.upper())) for one in sentences(80, seed)]


@SEEDS
def test_a_tsv_means_the_same_with_and_without_csvs_quoting(seed):
    rng, pairs = made(seed)
    rows = [("de", "en")] * (seed % 2) + pairs
    with Path("a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])).writerows(rows)
    assert read("a.tsv") == read(write("b.tsv", map("\t".join, rows))) == {"train": pairs}


@SEEDS
def test_sentences_that_merely_begin_or_end_with_a_quote_keep_it(seed):
    _, pairs = made(seed, ["{}"] * 9 + ['"{}"', '"{}', '{}"'][: seed % 3 + 1])
    assert read(write("a.tsv", map("\t".join, pairs))) == {"train": pairs}


def test_quoting_that_shows_late_or_only_around_commas_is_found():
    _, pairs = made(0, ["{}"])
    plain = [*map("\t".join, pairs)]
    assert read(write("a.tsv", [*plain, '"a ""b"""\t"c\nd"']))["train"][-1] == ('a "b"', "c d")
    assert read(write("a.tsv", [*plain, *['"a, b"\t"c, d"'] * 2]))["train"][-1] == ("a, b", "c, d")


@SEEDS
def test_ids_and_codes_beside_the_sentences_are_skipped(seed):
    rng, pairs = made(seed)
    form = rng.choice(["{n}\t{0}\t{n}7\t{1}", "1.{n}\t{0}\t{1}", "deu\t{0}\teng\t{1}", "s-{n}\t{n}\t{0}\t{1}"])
    lines = [form.format(*pair, n=n if n % 9 else rng.choice(["", "n/a", "1 200"])) for n, pair in enumerate(pairs, 1)]
    assert read(write("a.tsv", [*lines[:5], "\t" * form.count("\t"), *lines[5:]])) == {"train": pairs}


@SEEDS
def test_a_translation_memory(seed):
    rng, pairs = made(seed)

    def unit(pair):
        sides = [
            f'<tuv xml:lang="{language}"><note>no</note>'
            f'<seg><bpt i="1">&lt;b></bpt><hi>{html.escape(text)}</hi></seg></tuv>'
            for language, text in zip((rng.choice(["fr-FR", "FR-fr"]), "en-GB"), pair, strict=False)
        ]
        return f"<tu>{''.join(rng.sample(sides, len(sides)))}</tu>"

    encoding = rng.choice(["utf-8", "utf-16"])
    body = "\n".join(map(unit, [("seul",), *pairs]))
    start = f'<?xml version="1.0" encoding="{encoding}"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    write("a.tmx", f'{start}<tmx><header srclang="fr-FR"/><body>{body}</body></tmx>', encoding)
    assert read("a.tmx") == read(".", "fr", "en") == {"train": pairs}
    assert read("a.tmx", "en") == {"train": [pair[::-1] for pair in pairs]}


def test_a_memory_reads_no_other_file_and_multiplies_no_entity():
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    for entities in (f'<!ENTITY e9 SYSTEM "{write("secret.txt", "secret")}">', f'<!ENTITY e0 "ha">{laughs}'):
        with pytest.raises(UserError, match=r"Cannot read a\.tmx as TMX"):
            read(write("a.tmx", f"<!DOCTYPE tmx [{entities}]><tmx><tu><tuv><seg>&e9;</seg></tuv></tu></tmx>"))


@SEEDS
def test_sgml_is_aligned_by_its_ids(seed):
    rng, pairs = made(seed)

    def documents(side, system):
        for start in rng.sample(range(0, 80, 10), 8) if side else range(0, 80, 10):
            yield f'<DOC sysid="{system}" docid="d{start}"><p>'
            for number, pair in enumerate(pairs[start : start + 10], 1):
                yield f'<seg id="{number}"> {rng.choice([str, html.escape])(pair[side])} </seg>'
            yield "</p></DOC>"

    source = write("wmt/news-ende-src.en.sgm", documents(0, "ref"))
    write("wmt/news-ende-ref.de.sgm", [*documents(1, "A"), *documents(1, "B")])
    assert read("wmt") == read(source) == read("wmt/news-ende") == {"train": pairs}


def test_a_sentence_about_languages_is_no_header_with_commas():
    pairs = [("English, German and more", "Englisch, Deutsch und mehr"), *made(0, ["{}, too"])[1]]
    assert read(write("a.tsv", map("\t".join, pairs))) == {"train": pairs}


def test_a_table_named_for_its_languages():
    _, pairs = made(0)
    for name in ("a/corpus.en-de", "b/corpus.en-de.tsv"):
        write(name, map("\t".join, pairs))
        assert read(name) == read(name[0], "en", "de") == {"train": pairs}
        assert read(name, "de") == {"train": [pair[::-1] for pair in pairs]}
    write("c/a.pt-br", "sim")
    write("c/a.en", "yes")
    assert read("c") == {"train": [("yes", "sim")]}


@pytest.mark.parametrize("header", ['"de"\t"en"', 'A title\n"de"\t"en"', '"text"\t"translation"'])
def test_a_quoted_header_above_bare_rows(header):
    _, pairs = made(0, ["{}"])
    assert read(write("a.tsv", [header, *map("\t".join, pairs)])) == {"train": pairs}
    assert read("a.tsv", header.split('"')[3]) == {"train": [pair[::-1] for pair in pairs]}
    assert read(write("a.tsv", ['"Ja"\t"Yes"', *map("\t".join, pairs)]))["train"][0] == ('"Ja"', '"Yes"')


@pytest.mark.parametrize("form", ["doc-{word}", "{label}", "http://a.de/{word}\thttp://a.com/{word}/"])
@pytest.mark.parametrize("target", ["It is {}.", "这是一个很长的句子{}"])
def test_ids_without_digits_are_skipped(form, target):
    pairs = [(f"Es ist {word}.", target.format(word)) for word in "abcdefgh"]
    ids = [form.format(word=word, label=("news", "law")[word > "c"]) for word in "abcdefgh"]
    assert read(write("a.tsv", ["\t".join((one, *pair)) for one, pair in zip(ids, pairs, strict=True)])) == {
        "train": pairs
    }


@pytest.mark.parametrize("rest", ["\tCC-BY 2.0 (France) Attribution: tatoeba.org #1", "\tnoun", "\tIt is.\tEs ist."])
@pytest.mark.parametrize("forms", [("Go{}.", "Geh{}."), ("house{}", "das Haus{}"), ("你好{}", "こんにちは{}")])
def test_short_sides_are_no_ids(forms, rest):
    pairs = [tuple(form.format(end) for form in forms) for end in "abcdefgh"]
    assert read(write("a.tsv", ["\t".join(pair) + rest for pair in pairs])) == {"train": pairs}


def test_lone_words_beside_two_columns_of_sentences_need_a_choice():
    write("a.tsv", [f"{word}\tEs ist {word}.\tIt is {word}." for word in ("abc", "kqx", "zzy")])
    with pytest.raises(UserError, match=r"Column 1 .* lone words.*source_lang"):
        read("a.tsv")
    assert read("a.tsv", "2", "3")["train"][0] == ("Es ist abc.", "It is abc.")


@pytest.mark.parametrize(
    "header",
    ["0,1", "1,2", "Original Text,Translated Text", "Texte original,Texte traduit", "Column 1,Column 2", "原文,译文"],
)
@pytest.mark.parametrize("form", ["Es ist {}.", "Haus{}"])
def test_a_header_of_numbers_or_of_several_words_is_no_pair(header, form):
    pairs = [(form.format(word), form.format(word.upper())) for word in "abcdefgh"]
    assert read(write("a.csv", [header, *map(",".join, pairs)])) == {"train": pairs}


def test_pandas_numbers_count_from_one_and_a_short_first_pair_stays():
    pairs = [("Select text", "Text auswählen"), ("Open file", "Datei öffnen"), ("Save as", "Speichern unter")]
    assert read(write("a.csv", map(",".join, pairs))) == {"train": pairs}
    write("b.csv", [",0,1", *(f"{number},{a},{b}" for number, (a, b) in enumerate(pairs))])
    assert read("b.csv") == read("b.csv", "2", "3") == {"train": pairs}


@pytest.mark.parametrize("encoding", ["UTF-8", "ISO-8859-15"])
def test_gettext_gives_its_finished_translations_and_plurals(encoding):
    header = ['msgid ""', 'msgstr ""', r'"Language: de\n"', rf'"Content-Type: text/plain; charset={encoding}\n"']
    entries = [
        'msgctxt "menu"\nmsgid ""\n"Open \\"%s\\" "\n"now"\nmsgstr "Öffne \\"%s\\" für 5 €"',
        '#, fuzzy\nmsgid "Close"\nmsgstr "Öffnen"',
        'msgid "Save"\nmsgstr ""',
        'msgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] "%d Datei"\nmsgstr[1] "%d Dateien"',
        '#~ msgid "Old"\n#~ msgstr "Alt"',
    ]
    write("po/de.po", [*header, *(f"\n{entry}" for entry in entries)], encoding)
    pairs = [('Open "%s" now', 'Öffne "%s" für 5 €'), ("%d file", "%d Datei"), ("%d files", "%d Dateien")]
    assert read("po/de.po") == read("po", "en", "de") == {"train": pairs}
    assert read("po/de.po", "de") == {"train": [pair[::-1] for pair in pairs]}
    with pytest.raises(UserError, match=r"Cannot read bad\.po as gettext's.*line 1"):
        read(write("bad.po", "Open it"))


def test_gettext_with_six_plural_forms_credits_and_a_line_separator():
    plural = ['msgid "a file"', 'msgid_plural "files"', *(f'msgstr[{form}] "form {form}"' for form in range(6))]
    others = ['msgid "translator-credits"', 'msgstr "A. Name"', 'msgid "a\u2028b"', 'msgstr "c\u2028d"']
    pairs = [("a file", "form 1"), ("files", "form 5"), ("a b", "c d")]
    assert read(write("ar.po", [*plural, *others])) == {"train": pairs}


def test_xliff_pairs_only_what_is_translated_and_keeps_placeholders_on_both_sides():
    first, second = '<mrk mtype="seg" mid="1">', '<mrk mtype="seg" mid="2">'
    units = (
        f"<trans-unit><source>One. Two.</source><seg-source>{first}One.</mrk> {second}Two.</mrk></seg-source>"
        f"<target>{first}Un.</mrk> {second}</mrk></target></trans-unit>"
        '<trans-unit><source>Hi<x ctype="lb"/><x id="1" equiv-text="{n}"/></source>'
        '<target>Salut<x ctype="lb"/><x id="1"/></target></trans-unit>'
        '<unit><segment state="initial"><source>Save</source><target>Save</target></segment></unit>'
    )
    path = write("a.xlf", f'<xliff><file source-language="en" target-language="fr">{units}</file></xliff>')
    assert read(path) == {"train": [("One.", "Un."), ("Hi {n}", "Salut {n}")]}


def test_both_versions_of_xliff():
    pair = '<source>Hi <x equiv-text="{n}"/>, <g>you</g></source><target>Hallo <x equiv-text="{n}"/>, du</target>'
    units = (
        f"<group><trans-unit>{pair}<alt-trans><target>Nein</target></alt-trans></trans-unit></group>"
        '<trans-unit><source>New</source><target state="needs-translation">New</target></trans-unit>'
        '<trans-unit translate="no"><source>ID</source><target>ID</target></trans-unit>'
    )
    first = f'<xliff xmlns="urn:1"><file source-language="en-GB" target-language="de">{units}</file></xliff>'
    second = f'<xliff srcLang="en" trgLang="de"><file><unit><segment>{pair}</segment></unit></file></xliff>'
    assert (
        read(write("a.xlf", first)) == read(write("b.xliff", second)) == {"train": [("Hi {n}, you", "Hallo {n}, du")]}
    )
    assert read("a.xlf", "de") == {"train": [("Hallo {n}, du", "Hi {n}, you")]}


@pytest.mark.parametrize(("name", "separator"), [("tab", "\t"), ("Semicolon", ";")])
def test_ankis_export_gives_the_fields_of_each_note(name, separator):
    settings = [f"#separator:{name}", "#html:true", "#guid column:1", "#deck column:2", "#tags column:5"]
    notes = [
        ["q7#x", "My German deck", "the <b>dog</b>", '"der&nbsp;Hund<br>""Rex"" [sound:a.mp3]"', "noun pets"],
        ["zz", "My German deck", "to {{c1::run::verb}}", "rennen", ""],
    ]
    pairs = [("the dog", 'der Hund "Rex"'), ("to run", "rennen")]
    assert read(write("a.txt", [*settings, *map(separator.join, notes)])) == {"train": pairs}
