"""Random digit prompts."""

import secrets

from voxkin.errors import InputError

MIN_PROMPT_DIGITS = 4
MAX_PROMPT_DIGITS = 32


def random_prompt(digits: int = 6) -> str:
    """Return random digits for a speaker to read aloud, such as `"4 8 1 5 9 2"`. Use each prompt once.

    The digits come from a cryptographically secure source. Adjacent digits always differ, because speakers
    often merge a repeated digit into one word.

    Parameters
    ----------
    digits
        The number of digits, from 4 to 32.
    """
    if not MIN_PROMPT_DIGITS <= digits <= MAX_PROMPT_DIGITS:
        raise InputError(
            f"digits is {digits}, but a prompt has {MIN_PROMPT_DIGITS} to {MAX_PROMPT_DIGITS} digits."
        )
    sequence = [secrets.randbelow(10)]
    while len(sequence) < digits:
        nonzero_offset = 1 + secrets.randbelow(9)
        sequence.append((sequence[-1] + nonzero_offset) % 10)
    return " ".join(map(str, sequence))
