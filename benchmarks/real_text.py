"""A German to English translator on paragraphs, on other cases of letters, and on new numbers, names and markup.

python benchmarks real_text MULTI30K RUN [--split val]
"""

import argparse
import random
import re
from pathlib import Path

import sacrebleu
from processes import report

import lmtrain

GIVEN = "Anneliese Oluwaseun Thaddäus Priyanka Björn Yuki Mehmet Siobhan Giuseppe Katarzyna Anna Peter".split()  # noqa: SIM905
FAMILY = "Okonkwo Schimmelpfennig Nakamura Kowalczyk O'Brien Yılmaz Lindqvist Fernández Müller Nguyen".split()  # noqa: SIM905, RUF001
PLACEHOLDERS = "{name} {0} {{name}} ${name} %s %1$s %(name)s $NAME :name <name> user_name name_id_2".split()  # noqa: SIM905
TAGS = {"<b>": "</b>", "<i>": "</i>", '<a href="https://example.org/a?b=1">': "</a>", '<g id="1">': "</g>"}
PERSON, END = r"\b[Ee]ine? (Mann|Frau|Junge|Mädchen)\b", r"\.$"


def novelties(rng: random.Random) -> dict[str, tuple[str, str, str]]:
    """Each kind's place in a sentence, the words that go there, and the new text among them."""
    name, word = f"{rng.choice(GIVEN)} {rng.choice(FAMILY)}", "".join(rng.choices("abcdefghiklmnoprstu", k=7))
    placeholder = rng.choice(PLACEHOLDERS).replace("name", word)
    return {
        "placeholders for a person": (PERSON, "{}", placeholder),
        "placeholders at the end": (END, " mit {}.", placeholder),
        "placeholders for a count": (r"\b([Zz]wei|[Dd]rei|[Vv]ier)\b", "{}", rng.choice(["%d", "{count}", "%(n)d"])),
        "counts": (r"\b([Zz]wei|[Dd]rei|[Vv]ier)\b", "{}", str(rng.randrange(101, 10_000))),
        "other numbers": (END, " für {} Euro.", f"{rng.randrange(1000)},{rng.randrange(100):02}"),
        "whole names": (PERSON, "{}", name),
        "single names": (END, " mit {}.", rng.choice(GIVEN + FAMILY)),
        "URLs": (END, " auf {}.", f"https://www.{word}.de/{rng.randrange(999)}?q={word[:3]}"),
        "e-mail addresses": (END, " und schreibt an {}.", f"{word[:3]}.{word[3:]}@{word[::-1]}.org"),
    }


def with_tags(sentence: str, opening: str, closing: str, rng: random.Random) -> str:
    """Put the tags around one to three words."""
    words = sentence.split()
    first = rng.randrange(len(words))
    last = min(first + rng.randrange(3), len(words) - 1)
    words[first] = opening + words[first]
    words[last] += closing
    return " ".join(words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with val and test in .de and .en")
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    model, rng = lmtrain.load(arguments.run), random.Random(0)
    sides = ((arguments.corpus / f"{arguments.split}.{side}").read_text("utf-8").splitlines() for side in ("de", "en"))
    sources, references = sides

    def in_threes(lines: list[str]) -> list[str]:
        return [" ".join(lines[start : start + 3]) for start in range(0, len(lines), 3)]

    plain = model.translate(sources)
    outputs = in_threes(plain), model.translate(in_threes(sources))
    alone, together = (sacrebleu.corpus_bleu(lines, [in_threes(references)]).score for lines in outputs)
    report(f"BLEU lost in paragraphs of three, from {alone:.2f}", alone - together)

    def caseless_bleu(lines: list[str]) -> float:
        return sacrebleu.corpus_bleu(model.translate(lines), [references], lowercase=True).score

    report(
        "BLEU without case, of the sentences as they are",
        sacrebleu.corpus_bleu(plain, [references], lowercase=True).score,
    )
    report("the same in capitals", caseless_bleu([source.upper() for source in sources]))
    report("the same in lower case", caseless_bleu([source.lower() for source in sources]))

    tagged = [
        (with_tags(source, *tags, rng), tags)
        for source, tags in zip(sources, rng.choices([*TAGS.items()], k=300), strict=False)
    ]
    translations = model.translate([source for source, _ in tagged])
    patterns = (rf"{re.escape(opening)}.*\S.*{re.escape(closing)}" for _, (opening, closing) in tagged)
    report(
        "pairs of tags that come through around some text, of 300",
        sum(map(bool, map(re.search, patterns, translations))) / 300,
    )
    print(f"  {tagged[0][0]}\n  {translations[0]}")

    cases: dict[str, list[tuple[str, str]]] = {}
    for source in sources:
        for kind, (place, words, new) in novelties(rng).items():
            if re.search(place, source) and len(cases.setdefault(kind, [])) < 100:
                cases[kind].append((re.sub(place, words.format(new), source, count=1), new))
    for kind, pairs in cases.items():
        translations = model.translate([source for source, _ in pairs])
        expected = [new.replace(",", ".") if kind == "other numbers" else new for _, new in pairs]  # as English has it
        kept = sum(new in translation for new, translation in zip(expected, translations, strict=True))
        report(f"{kind} that come through, of {len(pairs)}", kept / len(pairs))
        print(f"  {pairs[0][0]}\n  {translations[0]}")


if __name__ == "__main__":
    main()
