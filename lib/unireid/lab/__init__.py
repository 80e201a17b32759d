"""Instruments for measuring what an encoder forgets: two controls, and probes of an embedding."""

from unireid.lab.controls import IdentityOnly, LastingTraits
from unireid.lab.probes import descriptions, look_alike_accuracy, sample_of, what_is_kept

__all__ = [
    "IdentityOnly",
    "LastingTraits",
    "descriptions",
    "look_alike_accuracy",
    "sample_of",
    "what_is_kept",
]
