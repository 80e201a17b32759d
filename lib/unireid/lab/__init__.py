"""The conflict lab: a toy and a linear world to learn from, and the instruments that measure forgetting."""

from unireid.lab import linear
from unireid.lab.controls import IdentityOnly, LastingTraits
from unireid.lab.exercises import check
from unireid.lab.premises import premises
from unireid.lab.toy import Toy

__all__ = ["IdentityOnly", "LastingTraits", "Toy", "check", "linear", "premises"]
