"""The library's advice, put for someone who has a terminal and no Python."""

import re

_REWORDINGS = {
    r"fit with errors='sandwich'": "`torchal fit --errors sandwich` allows for that",
    r"set prior_sd, use a smaller model": "use a smaller model, fix a parameter",
    r", start nearer or raise max_iterations": ", or start from better guesses",
    r"start elsewhere or raise restarts": "start from other guesses",
    r", pass earlier runs as given, or set prior_sd": "",
    r"Widen the space, [^.]*prior_sd": "Add settings, change the guesses, or fix a parameter",
    r"No design on this space can estimate .*?: the space determines": (
        "No plan can reach the goal: at the guesses, these settings determine"
    ),
    r"The gradient of the target of .*": (
        "The goal has no value at the guesses; for a parameter near 0, ask for it within a "
        "number, not within a percentage or a fold."
    ),
    r"\b[ACDI]Optimal\([^()]*\)": "the goal",
    r"a starting value in start": "a guess, with --guess NAME=VALUE or under [parameters]",
    r"^start names": "There is a guess for",
    r"[Tt]he module's output": "The model",
}


def reworded(text: str) -> str:
    for pattern, words in _REWORDINGS.items():
        text = re.sub(pattern.replace(" ", r"\s+"), words, text)  # a summary wraps its lines
    return text
