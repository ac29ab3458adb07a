"""Compares the names of classes and columns as people spell them, and tells what a name suggests.

Each `is_...` function looks only at a column's name, and never at its cells.
"""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d{1,2})?", re.ASCII)
# A token is a number, a word (also within camelCase), or any one other character.
_TOKEN = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|.", re.DOTALL)
_ID = re.compile(r"(.*_)?(id|guid|uid|uuid)|id_.*|idx|index|key|row|row_?names")
# pandas, Arrow and R give these names to an index that has none of its own.
_ROW_NUMBER = re.compile(r"column1|unnamed:_0|_*index_level_0_*|\.\._1|idx|index|row|row_?names")
_LABEL = re.compile(
    r"((true|gold|actual|observed|correct|gt|class)_)?(labels?|class|targets?|y)(_(true|test|ids?))?"
    r"|gold|truth|ground_truth|gt|true|obs|observed|actual|outcome|result"
)
_PREDICTION = re.compile(r"y?pred(s?|ict|icted|ictions?)|estimate|guess|y?hat|argmax|top")
_SCORE = re.compile(
    r"p|pr|[py]hat|prob(a?s?|abilit(y|ies))|pred(s?|ict|icted|ictions?)|forecast|scores?|logits?"
    r"|logp|logprobs?|outputs?"
)
_CORRECTNESS = re.compile(r"((is|was)_)?(correct|right|hit|match|acc|accuracy)(_(flag|norm))?")
_BOOKKEEPING_WORDS = {"fold", "kfold", "split", "epoch", "seed", "run", "weight"}
_TRUTH_WORDS = {"true", "truth", "gt", "gold", "correct", "actual", "observed", "obs", "chosen"}
_CLASS_WORDS = {"label", "target", "class", "answer", "outcome", "likelihood"}
FILLER_WORDS = {"class", "label", "of", "is", "y", "log", "odds", "model", "test", "val", "oof"}
"""The words that say nothing about which class a column predicts."""
_NO = {"0", "-1", "n", "no", "not", "non", "neg", "negative"}
_YES = {"1", "y", "yes", "pos", "positive"}
# A name of more words than this is a sentence, in which no class name is looked for.
_MOST_TOKENS = 40


def normalized(name: str) -> str:
    """Return the form that all spellings of a name share.

    `Gray Fox` and `gray.fox` both give `gray_fox`, and `1`, `1.0` and `True` all give `1`.
    """
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    name = {"false": "0", "true": "1"}.get(name, name)
    if _NUMBER.fullmatch(name):
        whole, _, fraction = f"{Decimal(name.replace(',', '.')):f}".partition(".")
        return f"{whole}.{fraction.rstrip('0')}".removesuffix(".")
    return re.sub(r"(?<=\S)[\s._-](?=\w)", "_", name)


def as_number(name: str) -> float | None:
    """Return the number that a name spells, or `None`."""
    normal = normalized(name)
    return float(normal) if _NUMBER.fullmatch(normal) else None


def words(name: str) -> list[str]:
    """Return the words and numbers of a name such as `.pred_class` or `UserId`, in lower case."""
    return [token.casefold() for token in _TOKEN.findall(name) if token.isalnum()]


def is_row_number(name: str) -> bool:
    """Whether a column's name is that of a data frame's index."""
    return bool(_ROW_NUMBER.fullmatch(normalized(name)))


def is_id(name: str) -> bool:
    """Whether a column's name says that it identifies rows."""
    return bool(_ID.fullmatch("_".join(words(name)))) or is_row_number(name)


def is_score(name: str) -> bool:
    """Whether a name has a word such as `prob` or `logits`."""
    return any(_SCORE.fullmatch(word) for word in words(name))


def is_label(name: str) -> bool:
    """Whether a name is a usual one for the true classes."""
    return bool(_LABEL.fullmatch("_".join(words(name))))


def is_prediction(name: str) -> bool:
    """Whether a name has a word such as `predicted`."""
    return any(_PREDICTION.fullmatch(word) for word in words(name))


def is_top_confidence(name: str) -> bool:
    """Whether a name says that the column is the score of each row's winning class."""
    name_words = set(words(name))
    is_of_predicted_class = (
        is_prediction(name) and {"class", "label"} & name_words and "1" not in name_words
    )
    return bool({"conf", "confidence", "max", "top"} & name_words or is_of_predicted_class)


def is_correctness(name: str) -> bool:
    """Whether a name is a usual one for whether the model is right."""
    return bool(_CORRECTNESS.fullmatch("_".join(words(name))))


def is_bookkeeping(name: str) -> bool:
    """Whether a name has a word such as "fold" or "epoch", whose values are never classes."""
    return bool(_BOOKKEEPING_WORDS & set(words(name)))


def is_true_class(name: str, label_name: str) -> bool:
    """Whether a name such as `p_true` or `gold_prob` may mean the score of each row's own label."""
    name_words = set(words(name))
    # Beside the labels `is_correct`, the column `p_correct` is just the probability of a yes.
    name_words -= {"correct", "chosen"} & set(words(label_name)[-1:])
    # `y` is left out, because in a name it means the label and not "yes".
    names_one_class = bool(name_words & (_YES | _NO) - {"y"})
    if names_one_class or normalized(name) == normalized(label_name):
        return False
    return bool(
        name_words & _TRUTH_WORDS or (name_words & _CLASS_WORDS and not is_prediction(name))
    )


def distinctive_words(name: str) -> list[str]:
    """Return the words of a name that may say which class it predicts, as `fraud` in `p_fraud`."""
    return [word for word in words(name) if not is_score(word) and word not in FILLER_WORDS]


def as_boolean(name: str) -> bool | None:
    """Return `True` for a class such as `1` or `yes`, `False` for `0` or `no`, and else `None`."""
    name = normalized(name)
    if name in _YES:
        return True
    return False if name in _NO else None


def naturally_sorted(names: Iterable[str]) -> list[str]:
    """Return the different names in order, with `LABEL_2` before `LABEL_10`."""

    def padded(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

    return sorted(set(names), key=padded)


def are_numbered(names: Iterable[str]) -> bool:
    """Whether names differ only in their numbers, as `p_0` and `p_1` do."""
    return len({re.sub(r"\d+", "0", name) for name in names}) == 1


def has_any(names: Iterable[str], wanted: Collection[str]) -> bool:
    """Whether one of `names` is a spelling of one that is `wanted`."""
    return bool(wanted) and not set(map(normalized, wanted)).isdisjoint(map(normalized, names))


def quoted_list(names: Iterable[str], most: int = 12) -> str:
    """Return the first `most` names in quotes, for a message."""
    names = list(names)
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


class ClassIndex:
    """Finds a label's index among the classes: as it is spelled, or else by its normalized form."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(classes)}
        # Three classes are enough to show whether there are exactly a no and a yes.
        self._by_boolean = {as_boolean(name): index for index, name in enumerate(classes[:3])}
        self._normalized: dict[str, int | None] = {}
        for index, name in enumerate(classes):
            key = normalized(name)
            self._normalized[key] = None if key in self._normalized else index

    def find(self, label: str) -> int | None:
        """Return the label's index, or `None` if it is no class or could be several."""
        return (
            self._exact[label] if label in self._exact else self._normalized.get(normalized(label))
        )

    def find_predicted(self, name: str) -> int | None:
        """Do as `find` does, but also take `LABEL_1` or `POSITIVE` where the labels say 1."""
        found = self.find(name)
        name = normalized(name).removeprefix("label_")
        if found is None and self._by_boolean.keys() == {False, True}:
            return self._by_boolean.get(as_boolean(name))
        return self.find(name) if found is None else found


class Affix(NamedTuple):
    """What stands around the class in the names of one set of columns, such as `.pred_`."""

    prefix: str
    suffix: str

    @property
    def is_empty(self) -> bool:
        """Whether the columns are named by their classes alone."""
        return not (self.prefix or self.suffix)

    @property
    def text(self) -> str:
        """Both parts as one name, whose words say what the columns hold."""
        return f"{self.prefix} {self.suffix}"

    def strip(self, name: str) -> str | None:
        """Return the class in a column's name, or `None` if the name lacks this affix."""
        start, end = len(self.prefix), len(name) - len(self.suffix)
        fits = name[:start].casefold() == self.prefix and name[end:].casefold() == self.suffix
        return name[start:end] if fits and start < end else None


def match_names(names: Iterable[str], labels: Iterable[str]) -> dict[Affix, set[str]]:
    """Return each affix that turns a label into one of `names`, with those labels, normalized.

    For the names `p_cat` and `p_dog`, the prefix `p_` gives `{"cat", "dog"}`.
    """
    wanted = set(map(normalized, labels))
    found: dict[Affix, set[str]] = defaultdict(set)
    for name in names:
        for start, end in _spans(name):
            if (label := normalized(name[start:end])) in wanted:
                found[Affix(name[:start].casefold(), name[end:].casefold())].add(label)
    return found


def _spans(name: str) -> Iterator[tuple[int, int]]:
    """Yield the bounds of each run of whole tokens, so `cat` is in `p_cat` but not `bobcat`."""
    edges = [0, *(token.end() for token in _TOKEN.finditer(name))]
    if len(edges) > _MOST_TOKENS:
        edges = [*edges[:5], *edges[-5:]]
    for start, end in itertools.combinations(edges, 2):
        if name[start:end] == name[start:end].strip():
            yield start, end


def affixes(name: str) -> Iterator[Affix]:
    """Yield every prefix and every suffix of a name that could stand beside a class."""
    for start, end in _spans(name):
        if start == 0 or end == len(name):
            yield Affix(name[:start].casefold(), name[end:].casefold())
