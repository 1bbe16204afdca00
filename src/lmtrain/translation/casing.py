"""Giving a sentence in capitals, or in lower case, the case that the network was trained on.

To a vocabulary, HUND and Hund have nothing in common. Training notes which known words have a capital. For any other
word, and in a model that has no such notes, the usual spelling is taken to be the one with the fewest tokens.
"""

import re
from dataclasses import dataclass

from lmtrain.translation.copying import Copier
from lmtrain.translation.pieces import PIECES, sealed
from lmtrain.translation.sentences import SentenceRules
from lmtrain.translation.tokens import Vocabulary

_LONGEST_ACRONYM = 4  # letters
_FEWEST_TITLE_WORDS = 4  # A shorter line of capitalised words may be a name.
_SENTENCE_START = re.compile(r"(^|[.!?] )\W*$")


@dataclass
class Casing:
    vocabulary: Vocabulary
    rules: SentenceRules
    copier: Copier  # which knows the words of training

    def usual(self, sentence: str) -> str:
        """Return the sentence as the training sources would spell it. Addresses and markup keep their case."""
        words = [piece[0] for piece in PIECES.finditer(sentence) if piece.lastgroup == "word" and piece[0].isalpha()]
        letters = "".join(words).replace("ß", "")  # which has no capital in common use
        is_upper = letters.isupper() and len(words) > 1
        is_title = len(words) >= _FEWEST_TITLE_WORDS and all(word[0].isupper() for word in words)
        if self.rules.are_often_upper and letters.isupper():
            return sentence
        has_lost_case = is_upper or is_title or (letters.islower() and not self.rules.are_often_lower)

        def respelt(piece: re.Match[str]) -> str:
            word = piece[0]
            if piece.lastgroup != "word" or not word.isalpha():
                return word
            if has_lost_case:
                starts = bool(_SENTENCE_START.search(sentence[max(0, piece.start() - 6) : piece.start()]))
                return self._usual_spelling(word, starts)
            is_stressed = word.isupper() and len(word) >= _LONGEST_ACRONYM and self.copier.knows(word.lower())
            return self._usual_spelling(word, piece.start() == 0) if is_stressed else word

        return PIECES.sub(respelt, sentence)

    def _usual_spelling(self, word: str, starts_sentence: bool) -> str:
        lower = word.lower().replace("i\u0307", "i")  # Python gives Turkish İ a second dot
        stems = [lower]
        if word.isupper() and "ss" in lower:
            stems += ["ß".join(lower.split("ss", 1)), "ß".join(lower.rsplit("ss", 1))]
        known = [stem for stem in stems if self.copier.knows(stem)]
        capitalised = [stem.capitalize() for stem in known or stems]
        has_capital = self.copier.has_capital((known or stems)[0])
        if has_capital is None and sealed(capitalised[0]) in self.rules.starters:
            has_capital = False
        if has_capital is None:
            spellings = [*(known or stems), *capitalised, word]
        elif has_capital or starts_sentence:
            spellings = [*capitalised, word.upper()] if len(word) <= _LONGEST_ACRONYM else capitalised
        else:
            spellings = known or stems
        tried = [*spellings, *capitalised]
        tokens = dict(zip(tried, self.vocabulary.encode(tried), strict=True))
        costs = {spelling: self._cost(own) for spelling, own in tokens.items()}
        best = min(spellings, key=costs.__getitem__)
        best_capitalised = min(capitalised, key=costs.__getitem__)
        if starts_sentence and costs[best_capitalised][0] <= costs[best][0]:
            return best_capitalised
        is_new = not known and costs[best][0] > 1
        if is_new and (word.istitle() or (word.isupper() and len(word) <= _LONGEST_ACRONYM)):
            return word  # a name or an acronym, to be copied
        return best

    def _cost(self, tokens: list[int]) -> tuple[float, int]:
        """Count a word's tokens. A tie goes to the first token's number, as a vocabulary has the commoner first."""
        count = float("inf") if self.vocabulary.unknown in tokens else len(tokens) - 1
        return count, tokens[0]
