"""What is refused, and the errors that the command line shows without a traceback."""

from pathlib import Path

# Each limit is far above real use, and is checked before the work is done.
PICTURE_PIXELS = 64_000_000
CAPTION_LETTERS = 10_000
MEBIBYTES = {"picture": 256, "profile": 1, "CSV": 1024, "annotation file": 8192, "stored file": 1024}
NO_MEMORY = "There is too little memory. Close other programs, or choose smaller batches or images."


class UserError(ValueError):
    """A fault in the input, the settings or the files, which the message says how to cure."""


class DivergedError(UserError):
    """Training met a number that is not finite."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise UserError(fault)


def lacks_memory(error: BaseException) -> bool:
    """On the CPU, torch says so only in words."""
    words = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "MemoryError")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def require_size(file: Path, kind: str) -> None:
    if (size := file.stat().st_size) > MEBIBYTES[kind] * 2**20:
        raise UserError(
            f"{file} has {size / 2**20:,.1f} MiB, past the limit of {MEBIBYTES[kind]:,} for any {kind}."
        )


def require_caption(text: str) -> str:
    if len(text) > CAPTION_LETTERS:
        raise UserError(f"Shorten a caption of {len(text):,} characters: the limit is {CAPTION_LETTERS:,}")
    return text


def printable(name: str) -> str:
    """A file's name may hold line breaks, a terminal's control codes, or bytes that are not Unicode."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
