"""A user's objective. An override that nothing calls would train the usual loss under another name."""

import difflib
from typing import Any

from torch import nn

from unireid.training.joint import Rehearsal
from unireid.training.stage1 import Stage1Objective
from unireid.utils.errors import UserError
from unireid.utils.user_code import Custom, Plain, described, names_in

# What torch and the loop call. Every other method is called by one of these, or never.
CALLED = {*dir(nn.Module), "build", "setup", "parameter_groups", "start_epoch", "load", "gradient_scaler"}
CALLED |= {"backward", "after_step"}
KNOWN = {name for name in dir(Stage1Objective) + dir(Rehearsal) if name[0] != "_"}


def custom(kind: Any, **settings: Plain) -> Custom:
    """For an arm's `objective`: a subclass of its stage's objective, and the keywords of its `setup`."""
    result = described(kind, settings)
    for name in sorted(set(dir(kind)) - _reached(kind)):
        method = getattr(kind, name)
        is_own = callable(method) and not getattr(method, "__module__", "").startswith("unireid.")
        # A helper of another name may be for the user's own use, and does no harm.
        like = difflib.get_close_matches(name, KNOWN, 1, cutoff=0.85)
        if is_own and like:
            cure = "Call it from your own `forward`." if name in like else f"Did you mean `{like[0]}`?"
            raise UserError(f"{kind.__name__} defines `{name}`, which this objective never calls. {cure}")
    return result


def _reached(kind: type) -> set[str]:
    """Every name in the code that training can reach."""
    reached = set(CALLED)
    pending = list(CALLED)
    for name in pending:
        for base in kind.__mro__:
            if name in vars(base) and base not in nn.Module.__mro__:
                names = names_in(vars(base)[name], kind)
                pending += names - reached
                reached |= names
                if name not in names:  # It does not go on to `super()`.
                    break
    return reached
