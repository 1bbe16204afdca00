"""A German to English translator on paragraphs, and on sentences with new numbers, names and addresses.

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
PERSON, END = r"\b[Ee]ine? (Mann|Frau|Junge|Mädchen)\b", r"\.$"


def novelties(rng: random.Random) -> dict[str, tuple[str, str, str]]:
    """Each kind's place in a sentence, the words that go there, and the new text among them."""
    name, word = f"{rng.choice(GIVEN)} {rng.choice(FAMILY)}", "".join(rng.choices("abcdefghiklmnoprstu", k=7))
    return {
        "counts": (r"\b([Zz]wei|[Dd]rei|[Vv]ier)\b", "{}", str(rng.randrange(101, 10_000))),
        "other numbers": (END, " für {} Euro.", f"{rng.randrange(1000)},{rng.randrange(100):02}"),
        "whole names": (PERSON, "{}", name),
        "single names": (END, " mit {}.", rng.choice(GIVEN + FAMILY)),
        "URLs": (END, " auf {}.", f"https://www.{word}.de/{rng.randrange(999)}?q={word[:3]}"),
        "e-mail addresses": (END, " und schreibt an {}.", f"{word[:3]}.{word[3:]}@{word[::-1]}.org"),
    }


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

    outputs = in_threes(model.translate(sources)), model.translate(in_threes(sources))
    alone, together = (sacrebleu.corpus_bleu(lines, [in_threes(references)]).score for lines in outputs)
    report(f"BLEU lost in paragraphs of three, from {alone:.2f}", alone - together)

    cases: dict[str, list[tuple[str, str]]] = {}
    for source in sources:
        for kind, (place, words, new) in novelties(rng).items():
            if re.search(place, source) and len(cases.setdefault(kind, [])) < 100:
                cases[kind].append((re.sub(place, words.format(new), source, count=1), new))
    for kind, pairs in cases.items():
        translations = model.translate([source for source, _ in pairs])
        kept = sum(new in translation for (_, new), translation in zip(pairs, translations, strict=True))
        report(f"{kind} that come through, of {len(pairs)}", kept / len(pairs))
        print(f"  {pairs[0][0]}\n  {translations[0]}")


if __name__ == "__main__":
    main()
