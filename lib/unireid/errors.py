"""The errors that the command line shows without a traceback."""


class UserError(ValueError):
    """A fault in the input, the settings or the files, which the message says how to cure."""


class DivergedError(UserError):
    """Training met a number that is not finite."""


NO_MEMORY = "There is too little memory. Close other programs, or choose smaller batches or pictures."


def lacks_memory(error: BaseException) -> bool:
    """On the CPU, torch says so only in words."""
    words = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "MemoryError")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)
