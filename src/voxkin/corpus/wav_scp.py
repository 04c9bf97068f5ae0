"""Parser for `wav.scp` entries. Common pipelines are translated to read options, and never executed."""

import re
import shlex
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from voxkin.arrays import Seconds
from voxkin.errors import InputError
from voxkin.frontend.audio import Audio, validate_audio_layout
from voxkin.frontend.formats import Encoding
from voxkin.frontend.reader import ReadOptions, read_audio

STDIN_PATH = Path("-")  # the path of a recording until a pipeline stage names its file

SOX_FILE_TYPES: dict[str, Encoding] = {"ul": "ulaw", "al": "alaw", "s16": "s16le", "sw": "s16le", "ub": "u8"}
SOX_ENCODINGS: dict[str, Encoding] = {"mu-law": "ulaw", "u-law": "ulaw", "a-law": "alaw"}
SOX_LONG_OPTIONS = {"--type": "-t", "--rate": "-r", "--channels": "-c", "--bits": "-b", "--encoding": "-e"}
SOX_RATE_FLAGS = ("-m", "-h", "-v", "-s", "-L", "-I", "-M")  # the others allow aliasing or remove a band
SOX_IGNORED_FLAGS = ("-q", "-D", "-G", "-R", "--no-dither", "--ignore-length")
FLAC_IGNORED_FLAGS = ("--stdout", "--decode", "--silent", "--totally-silent")
FFMPEG_GLOBAL_OPTIONS = ("-v", "-loglevel", "-threads")
FFMPEG_GLOBAL_FLAGS = ("-y", "-nostdin", "-hide_banner", "-nostats")
FFMPEG_CODEC_OPTIONS = ("-acodec", "-c:a", "-codec:a", "-c")
FFMPEG_OUTPUT_OPTIONS = (
    *FFMPEG_GLOBAL_OPTIONS,
    *FFMPEG_CODEC_OPTIONS,
    "-f",
    "-ar",
    "-ac",
    "-ab",
    "-b:a",
    "-map_channel",
)
FFMPEG_IGNORED_FLAGS = (*FFMPEG_GLOBAL_FLAGS, "-vn")

# A stage may write only these, since any other format or encoding would change the samples or their rate.
LOSSLESS_FORMATS = ("wav", "wavpcm", "w64", "flac", "sph", "nist", "aiff", "aif", "au", "caf", "sox")
LOSSLESS_SOX_ENCODING_PATTERN = re.compile(r"signed(-integer)?|float(ing(-point)?)?")
LOSSLESS_FFMPEG_CODEC_PATTERN = re.compile(r"pcm_(s16|s24|s32|f32|f64)[lb]e|flac|copy")
LOSSLESS_BIT_DEPTHS = ("16", "24", "32", "64")

MAX_PIPELINE_CHARACTERS = 20_000
_DECIMAL_PATTERN = re.compile(r"\+?(\d{1,9}(\.\d*)?|\.\d+)(e-\d+|e\+?0?\d)?", re.ASCII)


@dataclass(frozen=True)
class Recording:
    """An audio file, its read options, and the sample rates that it is then converted to, in order."""

    path: Path
    options: ReadOptions
    resample_rates: tuple[int, ...] = ()
    is_channel_selected: bool = False  # by an earlier pipeline stage, whose output is therefore mono

    def with_channel(self, channel: int) -> "Recording":
        """Select a one-based `channel` of the output of the pipeline so far."""
        if not self.is_channel_selected:
            return replace(self, options=replace(self.options, channel=channel), is_channel_selected=True)
        if channel != 1:
            raise ValueError(f"channel {channel} is selected from audio that is already mono")
        return self

    def __hash__(self) -> int:
        return hash(self.path)  # `Path` caches it, whereas `options` would be hashed at every lookup

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle an absolute path, since a worker process has another working directory."""
        return Recording, (self.path.absolute(), self.options, self.resample_rates, self.is_channel_selected)

    def read(self) -> Audio:
        audio = read_audio(self.path, self.options)
        for sample_rate in self.resample_rates:
            audio = audio.resample(sample_rate)
        return audio


def parse_wav_scp_entry(entry: str, options: ReadOptions) -> Recording:
    """Parse a path, or a pipeline of sph2pipe, flac, sox, ffmpeg or cat that ends in `|`.

    A channel or encoding in `entry` takes precedence over `options`.
    """
    if not entry.endswith("|"):
        is_quoted = len(entry) > 1 and entry[0] == entry[-1] and entry[0] in "'\""
        return Recording(Path(entry[1:-1] if is_quoted else entry), options)
    try:
        return _parse_pipeline(entry, options)
    except ValueError as error:
        raise InputError(
            f"unsupported command ({str(error).rstrip('.')}), and commands are never run. "
            "Run it yourself and list the file that it writes."
        ) from None


def _parse_pipeline(pipeline: str, options: ReadOptions) -> Recording:
    if len(pipeline) > MAX_PIPELINE_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_PIPELINE_CHARACTERS:,} characters")
    pipeline = re.sub(r"\s2> ?/dev/null(?=\s*\|)", "", pipeline)
    lexer = shlex.shlex(pipeline, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    recording = Recording(STDIN_PATH, options)
    command: list[str] = []
    for token in lexer:
        if token != "|":
            command.append(token)
            continue
        program = PurePath(command[0]).stem if command else ""
        if program not in COMMAND_PARSERS:
            raise ValueError(f"{program[:80]!r} is not one of {', '.join(COMMAND_PARSERS)}")
        recording = COMMAND_PARSERS[program](command[1:], recording)
        command = []
    if command or recording.path == STDIN_PATH:
        raise ValueError("it has no input file")
    return recording


def _parse_arguments(
    arguments: list[str], value_options: Container[str] = (), ignored_flags: Container[str] = ()
) -> tuple[dict[str, str], list[str]]:
    """Return the values of `value_options`, and the positional arguments."""
    values = {}
    positionals = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument in values:
            raise ValueError(f"{argument} is repeated")
        if argument in value_options:
            values[argument] = next(remaining, "")
        elif _is_positional(argument):
            positionals.append(argument)
        elif argument not in ignored_flags:
            raise ValueError(f"{argument[:80]} is not supported")
    return values, positionals


def _is_positional(argument: str) -> bool:
    return argument == "-" or not argument.startswith("-")


def _with_input(recording: Recording, inputs: list[str]) -> Recording:
    """The first stage must name one file, and later stages must read standard input."""
    is_first_stage = recording.path == STDIN_PATH
    reads_stdin = inputs in ([], ["-"])
    if len(inputs) > 1 or is_first_stage == reads_stdin:
        raise ValueError("it must read exactly one file")
    return replace(recording, path=Path(inputs[0])) if is_first_stage else recording


def _check_lossless(is_lossless: object, stage: str) -> None:
    if not is_lossless:
        raise ValueError(f"'{stage[:80]}' is a codec or a headerless format, which Voxkin does not apply")


def _with_resampling(recording: Recording, rate_text: str) -> Recording:
    sample_rate = _parse_sample_rate(rate_text)
    validate_audio_layout(sample_rate, 1)
    return replace(recording, resample_rates=(*recording.resample_rates, sample_rate))


def _with_time_range(recording: Recording, start: Seconds, end: Seconds | None) -> Recording:
    """`start` and `end` are relative to the start of the range that earlier stages selected."""
    options = recording.options
    absolute_end = options.end
    if end is not None:
        requested_end = options.start + end
        absolute_end = requested_end if options.end is None else min(options.end, requested_end)
    return replace(recording, options=replace(options, start=options.start + start, end=absolute_end))


def _parse_sample_rate(text: str) -> int:
    return round(_parse_decimal(text[:-1]) * 1000 if text.endswith("k") else _parse_decimal(text))


def _parse_decimal(text: str) -> float:
    if not _DECIMAL_PATTERN.fullmatch(text):
        raise ValueError(f"{text[:80]!r} is not a valid number")
    return float(text)


def _parse_channel(text: str) -> int:
    """Parse a one-based channel number."""
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise ValueError(f"{text[:80]!r} is not a channel number")
    return int(text)


def _parse_sox_time(text: str) -> Seconds:
    """Parse [[hours:]minutes:]seconds."""
    if text.startswith("-") or text.endswith("s") or text.count(":") > 2:
        raise ValueError(f"time {text} is not in seconds from the start")
    return sum(
        _parse_decimal(part) * 60.0**exponent for exponent, part in enumerate(reversed(text.split(":")))
    )


def _parse_cat(arguments: list[str], recording: Recording) -> Recording:
    _, inputs = _parse_arguments(arguments)
    return _with_input(recording, inputs)


def _parse_flac(arguments: list[str], recording: Recording) -> Recording:
    # The short flags -c, -d, -s and -f may be combined, as in -cds.
    remaining = [item for item in arguments if not re.fullmatch("-[cdsf]+", item)]
    _, inputs = _parse_arguments(remaining, ignored_flags=FLAC_IGNORED_FLAGS)
    return _with_input(recording, inputs)


def _parse_sph2pipe(arguments: list[str], recording: Recording) -> Recording:
    values, inputs = _parse_arguments(arguments, ("-f", "-c", "-t"), ignored_flags=("-p", "-u", "-a"))
    _check_lossless("-u" not in arguments, "sph2pipe -u")
    _check_lossless("-a" not in arguments, "sph2pipe -a")
    output_format = values.get("-f", "sph")
    _check_lossless(output_format in (*LOSSLESS_FORMATS, "rif"), f"sph2pipe -f {output_format}")
    recording = _with_input(recording, inputs)
    if "-c" in values:
        recording = recording.with_channel(_parse_channel(values["-c"]))
    if "-t" in values:
        start, separator, end = values["-t"].partition(":")
        if not separator:
            raise ValueError("-t needs a range, as START:END")
        recording = _with_time_range(
            recording, _parse_decimal(start or "0"), _parse_decimal(end) if end else None
        )
    return recording


def _parse_ffmpeg(arguments: list[str], recording: Recording) -> Recording:
    if arguments.count("-i") != 1 or arguments[-1] not in ("-", "pipe:", "pipe:1"):
        raise ValueError("it must read one file and write to standard output")
    input_index = arguments.index("-i") + 1
    # Options before -i describe the input, so only global ones and a container format are allowed there.
    input_values, input_positionals = _parse_arguments(
        arguments[: input_index - 1], (*FFMPEG_GLOBAL_OPTIONS, "-f"), FFMPEG_GLOBAL_FLAGS
    )
    values, outputs = _parse_arguments(
        arguments[input_index + 1 :], FFMPEG_OUTPUT_OPTIONS, FFMPEG_IGNORED_FLAGS
    )
    if input_positionals or len(outputs) != 1 or "-f" not in values:
        raise ValueError("it must read one file and write to standard output, with -f")
    for option in FFMPEG_CODEC_OPTIONS:
        codec = values.get(option, "copy")
        _check_lossless(LOSSLESS_FFMPEG_CODEC_PATTERN.fullmatch(codec), f"ffmpeg {option} {codec}")
    for file_format in (input_values.get("-f", "wav"), values["-f"]):
        _check_lossless(file_format in LOSSLESS_FORMATS, f"ffmpeg -f {file_format}")
    input_name = arguments[input_index]
    recording = _with_input(recording, ["-" if input_name in ("pipe:", "pipe:0") else input_name])
    if "-map_channel" in values:
        match = re.fullmatch(r"0\.0\.([0-9]{1,3})", values["-map_channel"])
        if match is None:
            raise ValueError("-map_channel must be 0.0.N")
        recording = recording.with_channel(int(match[1]) + 1)
    return _with_resampling(recording, values["-ar"]) if "-ar" in values else recording


def _parse_sox(arguments: list[str], recording: Recording) -> Recording:
    """Parse `sox [options] input [options] output [effects]`."""
    tokens = []
    for argument in arguments:
        tokens += argument.split("=", 1) if argument.startswith("--") else [argument]
    remaining = (SOX_LONG_OPTIONS.get(token, token) for token in tokens)
    files: list[tuple[str, dict[str, str]]] = []
    format_options: dict[str, str] = {}
    for token in remaining:
        if token in SOX_LONG_OPTIONS.values():
            format_options[token] = next(remaining, "")
        elif _is_positional(token):
            files.append((token, format_options))
            format_options = {}
            if len(files) == 2:
                break
        elif token in ("-B", "-L"):
            format_options["byte_order"] = token
        elif token not in SOX_IGNORED_FLAGS and not token.startswith("-V"):
            raise ValueError(f"{token} is not supported")
    if len(files) < 2 or files[1][0] != "-":
        raise ValueError("it must read one file and write to standard output")
    input_name, input_format = files[0]
    _, output_format = files[1]
    input_type = input_format.get("-t", PurePath(input_name).suffix).lstrip(".").lower()
    _check_sox_output_format({"-t": input_type or "wav"} | output_format)
    if recording.path == STDIN_PATH:
        options = _apply_sox_input_format(input_format, input_type, recording.options)
        recording = replace(recording, options=options)
    else:
        _check_lossless(not input_type or input_type in LOSSLESS_FORMATS, f"sox -t {input_type}")
        _apply_sox_input_format(input_format, input_type, recording.options)  # refuses -r
    recording = _with_input(recording, [input_name])
    recording = _apply_sox_effects(list(remaining), recording)
    return _with_resampling(recording, output_format["-r"]) if "-r" in output_format else recording


def _check_sox_output_format(output_format: dict[str, str]) -> None:
    file_type = output_format["-t"].lstrip(".").lower()
    encoding = output_format.get("-e", "signed")
    bit_depth = output_format.get("-b", "16")
    _check_lossless(file_type in LOSSLESS_FORMATS, f"sox -t {file_type}")
    _check_lossless(LOSSLESS_SOX_ENCODING_PATTERN.fullmatch(encoding), f"sox -e {encoding}")
    _check_lossless(bit_depth in LOSSLESS_BIT_DEPTHS, f"sox -b {bit_depth}")


def _apply_sox_input_format(
    input_format: dict[str, str], file_type: str, options: ReadOptions
) -> ReadOptions:
    if file_type != "raw" and file_type not in SOX_FILE_TYPES:
        if "-r" in input_format:
            raise ValueError("-r is not supported for an input file that has a header")
        return options
    sox_encoding = input_format.get("-e", "")
    encoding = SOX_FILE_TYPES.get(file_type) or SOX_ENCODINGS.get(sox_encoding)
    if encoding is None and sox_encoding.startswith("signed") and input_format.get("-b") == "16":
        encoding = "s16le"
    if encoding is None or input_format.get("-c", "1") != "1":
        raise ValueError("headerless input must be mono G.711 or 16-bit PCM")
    if encoding == "s16le" and input_format.get("byte_order") == "-B":
        encoding = "s16be"
    sample_rate = _parse_sample_rate(input_format["-r"]) if "-r" in input_format else None
    return replace(options, coding=encoding, rate=sample_rate)


def _split_sox_effects(tokens: list[str]) -> list[list[str]]:
    """Each alphabetic token starts an effect, and the following tokens are its arguments."""
    effects: list[list[str]] = []
    for token in tokens:
        if token.isalpha() or not effects:
            effects.append([])
        effects[-1].append(token)
    return effects


def _apply_sox_effects(tokens: list[str], recording: Recording) -> Recording:
    for effect in _split_sox_effects(tokens):
        match effect:
            case ["remix", channel] if channel.isdigit():
                recording = recording.with_channel(_parse_channel(channel))
            case ["remix", "-"] | ["channels", "1"]:
                pass  # channels are never downmixed: the reader selects the one with speech
            case ["rate", *flags, rate_text] if all(flag in SOX_RATE_FLAGS for flag in flags):
                recording = _with_resampling(recording, rate_text)
            case ["trim", start_text]:
                recording = _with_time_range(recording, _parse_sox_time(start_text), None)
            case ["trim", start_text, end_text]:
                start = _parse_sox_time(start_text)
                if end_text.startswith("="):
                    end = _parse_sox_time(end_text[1:])
                else:
                    end = start + _parse_sox_time(end_text)
                recording = _with_time_range(recording, start, end)
            case _:
                raise ValueError(f"'{' '.join(effect)}' is not supported")
    return recording


COMMAND_PARSERS: dict[str, Callable[[list[str], Recording], Recording]] = {
    "sph2pipe": _parse_sph2pipe,
    "flac": _parse_flac,
    "sox": _parse_sox,
    "ffmpeg": _parse_ffmpeg,
    "cat": _parse_cat,
}
