"""Sums of products of C++ expressions, with whole coefficients: the form in which indices are compared."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

_Term = tuple[str, ...]


@dataclass(frozen=True)
class IndexPolynomial:
    terms: tuple[tuple[_Term, int], ...] = ()
    """Each product of atoms with its coefficient, sorted. An atom is a name, or any expression that is left whole."""

    @staticmethod
    def of(value: "str | int") -> "IndexPolynomial":
        return _summed([((value,), 1) if isinstance(value, str) else ((), value)])

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: "IndexPolynomial") -> "IndexPolynomial":
        return _summed((*self.terms, *other.terms))

    def __sub__(self, other: "IndexPolynomial") -> "IndexPolynomial":
        return self + other * IndexPolynomial.of(-1)

    def __mul__(self, other: "IndexPolynomial") -> "IndexPolynomial":
        return _summed((one + two, first * second) for one, first in self.terms for two, second in other.terms)

    @property
    def atoms(self) -> set[str]:
        return {atom for term, _ in self.terms for atom in term}

    def coefficient(self, atom: str) -> "IndexPolynomial":
        having = ((term, term.index(atom), factor) for term, factor in self.terms if atom in term)
        return _summed((term[:at] + term[at + 1 :], factor) for term, at, factor in having)

    def without(self, *atoms: str) -> "IndexPolynomial":
        return _summed((term, factor) for term, factor in self.terms if set(atoms).isdisjoint(term))

    def factors_where(self, is_kept: Callable[[str], bool]) -> "IndexPolynomial":
        """Its distinct products of the atoms that are kept, with no numbers."""
        return _summed((term, 1) for term in {tuple(filter(is_kept, term)) for term, _ in self.terms})

    def substituted(self, values: Mapping[str, "IndexPolynomial"]) -> "IndexPolynomial":
        total = IndexPolynomial()
        for term, factor in self.terms:
            product = IndexPolynomial.of(factor)
            for atom in term:
                product *= values.get(atom, IndexPolynomial.of(atom))
            total += product
        return total

    def written(self, wide: bool = False) -> str:
        """As C++. `wide` keeps products from overflowing an int."""
        text = ""
        for term, factor in sorted(self.terms, key=lambda each: (each[1] < 0, -len(each[0]), abs(each[1]) == 1)):
            factors = sorted(term, key=lambda atom: not atom[0].islower())
            factors += [str(abs(factor))] * (abs(factor) != 1 or not term)
            text += f" {'-' if factor < 0 else '+'} {'(long long)' * (wide and len(factors) > 1)}{' * '.join(factors)}"
        return ("-" + text[3:] if text.startswith(" -") else text[3:]) or "0"


def _summed(terms: Iterable[tuple[_Term, int]]) -> IndexPolynomial:
    totals = Counter[_Term]()
    for term, factor in terms:
        totals[tuple(sorted(term))] += factor
    return IndexPolynomial(tuple(sorted(each for each in totals.items() if each[1])))


ONE = IndexPolynomial.of(1)
