"""A generated sample of support tickets, for a run with no data."""

import itertools

NAME = "a generated sample of support tickets"

_OPENINGS = ("", "Hello, ", "Hi. ", "Good morning. ", "Sorry to bother you, but ", "This is urgent: ")
_ENDINGS = (".", ". Please help.", ". What should I do?", ". Thanks!", " since last week.")
_TOPICS = {
    "delivery": (
        ("my parcel", "the package", "my order", "the box with my lamp"),
        ("has not arrived", "went to the wrong address", "is stuck with the courier", "shows no tracking"),
    ),
    "billing": (
        ("my card", "my order", "the subscription", "my account"),
        (
            "was charged twice",
            "has an invoice that I do not understand",
            "cost more than agreed",
            "shows a strange fee",
        ),
    ),
    "login": (
        ("my account", "the app", "your website", "the sign-in page"),
        ("rejects my password", "is locked", "never sends the security code", "logs me out at once"),
    ),
    "damage": (
        ("the lamp", "my order", "the package", "the new kettle"),
        ("arrived broken", "has a crack", "is missing a part", "stopped working after a day"),
    ),
    "cancelling": (
        ("the subscription", "my order", "my account", "the trial"),
        ("should be cancelled", "is not needed any more", "must end this month", "has to be closed"),
    ),
}


def tickets() -> list[dict[str, str]]:
    return [
        {"text": f"{opening}{thing} {problem}{ending}", "label": label}
        for label, (things, problems) in _TOPICS.items()
        for opening, thing, problem, ending in itertools.product(_OPENINGS, things, problems, _ENDINGS)
    ]
