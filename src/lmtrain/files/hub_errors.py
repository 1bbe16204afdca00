"""Saying why the Hugging Face hub refused. Its libraries put the useful part below a first line such as "401"."""

from collections.abc import Iterator
from contextlib import contextmanager

from lmtrain.errors import UserError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_CAUSES = {
    "GatedRepoError": f"It is gated. Accept its terms on its page, and then {_LOG_IN}.",
    "RevisionNotFoundError": "It has no such revision. Check what follows the @.",
    "RepositoryNotFoundError": f"The hub shows nothing of that name. Check the spelling. If it is private, {_LOG_IN}.",
}


@contextmanager
def explain_hub_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        kinds = {kind.__name__ for one in (error, error.__cause__) for kind in type(one).__mro__}
        if cause := next((cause for kind, cause in _CAUSES.items() if kind in kinds), None):
            raise UserError(f"{problem}. {cause}") from error
        whole = " ".join(str(error).partition("Example of usage")[0].split())[:1500] or type(error).__name__
        raise UserError(f"{problem}: {whole.rstrip('.')}. {remedy}") from error
