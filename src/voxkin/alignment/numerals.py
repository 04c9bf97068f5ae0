"""English verbalization of digit strings."""

from collections.abc import Iterator

SMALL_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
TENS_WORDS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
SCALE_WORDS = ((10**6, "million"), (1000, "thousand"), (100, "hundred"))
REPETITION_WORDS = ((2, "double"), (3, "triple"))
IRREGULAR_ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}
MAX_CARDINAL_DIGITS = 4  # a longer string is read as a code, unless it is round or has thousands separators


def generate_digit_readings(digits: str, *, has_separators: bool = False) -> Iterator[tuple[int, int, str]]:
    """Yield (start, end, words) for each way to read the substring `digits[start:end]`."""
    for start, digit in enumerate(digits):
        digit_names = ("zero", "oh") if digit == "0" else (SMALL_NUMBER_WORDS[int(digit)],)
        for name in digit_names:
            yield start, start + 1, name
            for count, repetition_word in REPETITION_WORDS:
                if digits.startswith(digit * count, start):
                    yield start, start + count, f"{repetition_word} {name}"
        # Pairs are counted from the end, as in 62-31-53 and 4-15.
        if digit != "0" and (len(digits) - start) % 2 == 0:
            yield start, start + 2, format_cardinal(int(digits[start : start + 2]))

    if digits[0] == "0" or not 2 < len(digits) < 10:
        return
    is_round = len(digits.rstrip("0")) <= 2
    if has_separators or is_round or len(digits) <= MAX_CARDINAL_DIGITS:
        number = int(digits)
        for words in sorted({format_cardinal(number), format_cardinal(number, "and ")}):
            yield 0, len(digits), words
    if len(digits) == 4 and digits[1] != "0" and digits.endswith("00"):
        yield 0, 4, f"{format_cardinal(int(digits[:2]))} hundred"


def format_cardinal(number: int, conjunction: str = "") -> str:
    """Spell out a `number` below one billion, with `conjunction` before a remainder below 100."""
    for scale, scale_word in SCALE_WORDS:
        if number >= scale:
            quotient, remainder = divmod(number, scale)
            prefix = f"{format_cardinal(quotient, conjunction)} {scale_word}"
            if not remainder:
                return prefix
            separator = conjunction if remainder < 100 else ""
            return f"{prefix} {separator}{format_cardinal(remainder, conjunction)}"
    if number < 20:
        return SMALL_NUMBER_WORDS[number]
    tens, ones = divmod(number, 10)
    return f"{TENS_WORDS[tens]} {SMALL_NUMBER_WORDS[ones]}" if ones else TENS_WORDS[tens]


def format_ordinal(number: int, conjunction: str = "") -> str:
    """Spell out `number` as an ordinal, such as "twenty first"."""
    *leading_words, last_word = format_cardinal(number, conjunction).split()
    if last_word in IRREGULAR_ORDINALS:
        ordinal = IRREGULAR_ORDINALS[last_word]
    elif last_word.endswith("y"):
        ordinal = f"{last_word[:-1]}ieth"
    else:
        ordinal = f"{last_word}th"
    return " ".join([*leading_words, ordinal])
