"""The conflict lab: a toy to learn from, and the instruments that notebook 08 turns on real models."""

from unireid.lab.exercises import check
from unireid.lab.premises import premises
from unireid.lab.toy import Toy

__all__ = ["Toy", "check", "premises"]
