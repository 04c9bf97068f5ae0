"""The commands that enroll speakers and decide on recordings."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import voxkin
from voxkin.cli import audio_arguments, batch, microphone, options
from voxkin.cli.audio_arguments import AudioPath
from voxkin.cli.display import format_count, print_result, show_progress
from voxkin.cli.exit_codes import DECISION_EXIT_CODES
from voxkin.cli.models import suggest_install_once

MIN_WORD_MATCH = 0.5  # a word with a lower `match` is listed as not recognized
FLAG_MESSAGES = {
    "goat": (
        "The new speech does not match the speaker's other speech, so false rejects are likely. "
        "Enroll more speech from the same device."
    ),
    "lamb": "Another enrolled voice matches this one. They may be accepted as each other, or be one person.",
}

commands = typer.Typer()


@dataclass(frozen=True)
class _PromptResult:
    prompt: str


def _format_verdict(verdict: Any) -> str:
    summary = f"{verdict.decision}: {verdict.reason}"
    if verdict.decision != "undecided" and verdict.threshold is not None:
        summary += f" (LLR {verdict.llr:.1f}, threshold {verdict.threshold:.1f})"
    if verdict.reason_code == "not_calibrated":
        summary += f" (raw score {verdict.llr:.4f})"
    if verdict.decision != "accept":
        summary += f" [{verdict.reason_code}]"
    lines = [summary]
    if verdict.voiceprint_updated:
        lines.append("The speech was added to the voiceprint.")

    words = verdict.words or ()
    mismatched_words = [word.word for word in words if word.match is not None and word.match < MIN_WORD_MATCH]
    # The words are checked with the claimed speaker's model, so the result is unreliable for another voice.
    if mismatched_words and verdict.llr >= (verdict.threshold or 0):
        distinct_words = " ".join(dict.fromkeys(mismatched_words))
        lines.append(f"Not recognized as prompted: {distinct_words.replace('<extra>', '(other speech)')}")
    unchecked_words = [word.word for word in words if word.match is None]
    if unchecked_words:
        lines.append(f"Not checked, because the pronunciation is missing: {' '.join(unchecked_words)}")
    return "\n".join(lines)


def _format_enrollment(enrollment: Any) -> str:
    summary = (
        f"{enrollment.name} has {enrollment.speech_seconds:.1f} s of speech: "
        f"{format_count(enrollment.added, 'recording')} added, {enrollment.ignored} already enrolled."
    )
    if enrollment.more_seconds >= 1:
        summary += f" About {enrollment.more_seconds:.0f} s more is recommended."
    if enrollment.restarted:
        summary += " This replaces another model's voiceprint."
    if enrollment.language:
        summary += f"\nPrompts are checked against the words enrolled in the language {enrollment.language}."
    if enrollment.missing_digits:
        summary += (
            f" Random prompts still need the digits {' '.join(enrollment.missing_digits)}: "
            "enroll a recording of them, with numerals in --text."
        )
    flag_messages = [FLAG_MESSAGES[flag] for flag in enrollment.flags]
    return "\n".join([summary, *flag_messages])


@commands.command("enroll")
def enroll_speaker(
    name: options.SpeakerName,
    audio_paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="AUDIO...", help="Recordings of the speaker, each of at most one hour, or - for stdin."
        ),
    ] = None,
    use_microphone: microphone.UseMicrophone = False,
    model_path: options.ModelPath = None,
    transcripts: Annotated[
        list[str] | None,
        typer.Option(
            "--text", metavar="WORDS", help="A file's transcript. Repeat it for each file, in order."
        ),
    ] = None,
    language: Annotated[
        str | None,
        typer.Option(
            metavar="TAG",
            help="Check this speaker's prompts against the digits or passphrase in --text, as said in this "
            "language (such as de), and not against English pronunciations.",
        ),
    ] = None,
    consent: Annotated[
        str | None, typer.Option(help="A note of how the speaker gave consent, stored with the voiceprint.")
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Enroll recordings that seem to have another speaker or do not match their transcripts, and "
            "allow a short enrollment to replace another model's voiceprint.",
        ),
    ] = False,
    excluded_name: options.ExcludedSpeaker = None,
    lexicon: options.Lexicon = None,
    store: options.StoreLocation = None,
    channels: audio_arguments.Channels = None,
    starts: audio_arguments.Starts = None,
    ends: audio_arguments.Ends = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    as_json: options.AsJson = False,
) -> None:
    """Create a speaker's voiceprint, or add recordings to it.

    About 15 s of speech in total is recommended. A recording that is already enrolled is skipped. If one
    recording is refused, none is stored. The store keeps no audio.
    """
    microphone.validate_audio_source(
        use_microphone, bool(audio_paths), channels, starts, ends, encoding, sample_rate, excluded_name
    )
    sources = audio_arguments.resolve_audio_arguments(audio_paths or [])
    read_options = audio_arguments.build_per_file_read_options(
        len(sources) or 1, channels, starts, ends, encoding, sample_rate
    )
    verifier = voxkin.Verifier(model_path, store, lexicon=lexicon)
    if use_microphone:
        sources = [microphone.record_enrollment(transcripts)]
    with show_progress() as progress:
        enrollment = verifier.enroll(
            name,
            sources,
            transcripts,
            language=language,
            force=force,
            consent=consent,
            reading=read_options,
            exclude_speaker=excluded_name,
            progress=progress,
        )
    print_result(enrollment, _format_enrollment(enrollment), as_json)
    suggest_install_once(model_path)


@commands.command("verify")
def verify_speaker(
    name: options.SpeakerName,
    audio_path: audio_arguments.OptionalAudioPath = None,
    use_microphone: microphone.UseMicrophone = False,
    model_path: options.ModelPath = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="WORDS", help="The words that the speaker was asked to say. An accept requires them."
        ),
    ] = None,
    update_voiceprint: Annotated[
        bool,
        typer.Option(
            "--update-voiceprint", help="Add the speech to the voiceprint, if it is strongly accepted."
        ),
    ] = False,
    excluded_name: options.ExcludedSpeaker = None,
    target_far: options.TargetFar = None,
    lexicon: options.Lexicon = None,
    store: options.StoreLocation = None,
    channel: options.Channel = None,
    start: audio_arguments.Start = 0,
    end: audio_arguments.End = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    as_json: options.AsJson = False,
) -> None:
    """Decide whether a recording is the named speaker.

    The exit code is 0 for accept, 1 for reject, 3 for undecided (such as too little speech), 2 for invalid
    input and 4 for another failure. Unless the decision is accept, its reason code is in brackets.
    """
    microphone.validate_audio_source(
        use_microphone, bool(audio_path), channel, start, end, encoding, sample_rate, excluded_name
    )
    if use_microphone and update_voiceprint:
        raise voxkin.InputError("--update-voiceprint needs a recording. Give AUDIO instead of --microphone.")
    read_options = options.build_read_options(channel, encoding, sample_rate, start, end)
    sources = audio_arguments.resolve_audio_arguments([audio_path] if audio_path else [])
    verifier = voxkin.Verifier(
        model_path, store, false_accepts=target_far, reading=read_options, create=not store, lexicon=lexicon
    )
    if use_microphone:
        verdict = microphone.verify_speaker(verifier, name, prompt)
    else:
        verdict = verifier.verify(
            name, sources[0], prompt, exclude_speaker=excluded_name, update_voiceprint=update_voiceprint
        )
    print_result(verdict, _format_verdict(verdict), as_json)
    raise typer.Exit(DECISION_EXIT_CODES[verdict.decision])


@commands.command("identify")
def identify_speaker(
    audio_path: AudioPath,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Search only this group. See 'voxkin groups'.")
    ] = None,
    closed_set: Annotated[
        bool,
        typer.Option(
            "--closed-set", help="Name the best match, however low its score. This is never an accept."
        ),
    ] = False,
    model_path: options.ModelPath = None,
    target_far: options.TargetFar = None,
    store: options.StoreLocation = None,
    channel: options.Channel = None,
    start: audio_arguments.Start = 0,
    end: audio_arguments.End = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    as_json: options.AsJson = False,
) -> None:
    """Find which enrolled speaker a recording is, if any.

    Prints the name or 'unknown' and the threshold, then up to five speakers with their log-likelihood ratios.
    The false accept rate applies to the whole store or group. No prompt is checked, and the exit code does
    not depend on the decision.
    """
    read_options = options.build_read_options(channel, encoding, sample_rate, start, end)
    [source] = audio_arguments.resolve_audio_arguments([audio_path])
    verifier = voxkin.Verifier(
        model_path, store, false_accepts=target_far, reading=read_options, create=not store
    )
    identification = verifier.identify(source, group=group, closed_set=closed_set)
    summary = f"{identification.name or 'unknown'}: {identification.reason}"
    if identification.threshold is not None:
        summary += f" (threshold {identification.threshold:.1f})"
    if identification.decision != "accept":
        summary += f" [{identification.reason_code}]"
    lines = [summary]
    for candidate in identification.ranked:
        lines.append(f"{candidate.llr:8.1f}  {candidate.name}")
    print_result(identification, "\n".join(lines), as_json)


@commands.command("compare")
def compare_recordings(
    audio_paths: batch.AudioPaths,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Write scores.csv, recordings.csv and report.html here."),
    ] = None,
    model_path: options.ModelPath = None,
    target_far: options.TargetFar = None,
    channels: audio_arguments.Channels = None,
    starts: audio_arguments.Starts = None,
    ends: audio_arguments.Ends = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    as_json: options.AsJson = False,
) -> None:
    """Decide whether two recordings have the same speaker, or do so for every pair of more.

    Prints the decision and the log-likelihood ratio (LLR), or the raw score of an uncalibrated model. Nothing
    is stored, the order of the files does not matter, and the exit code does not depend on the decision.
    With more than two recordings or --out, a bad one is reported and skipped, and the exit code is then 2.
    """
    read_options = audio_arguments.build_per_file_read_options(
        len(audio_paths), channels, starts, ends, encoding, sample_rate
    )
    sources = audio_arguments.resolve_audio_arguments(audio_paths)
    if len(sources) == 2 and output_directory is None and not any(map(os.path.isdir, audio_paths)):
        verdict = voxkin.compare(
            sources[0], sources[1], model_path, false_accepts=target_far, reading=read_options
        )
        print_result(verdict, _format_verdict(verdict), as_json)
        return
    with show_progress() as progress:
        comparison = voxkin.compare_all(
            sources,
            model_path,
            output_directory,
            false_accepts=target_far,
            reading=read_options,
            progress=progress,
        )
    batch.print_comparison(comparison, output_directory, as_json)


@commands.command("prompt")
def print_prompt(
    digit_count: Annotated[int, typer.Option("--digits", help="The number of digits, from 4 to 32.")] = 6,
    as_json: options.AsJson = False,
) -> None:
    """Print random digits for a speaker to read aloud.

    Pass them to 'voxkin verify' as --prompt. Use each prompt once.
    """
    prompt = voxkin.random_prompt(digit_count)
    print_result(_PromptResult(prompt), prompt, as_json)


@commands.command("demo")
def run_demo(as_json: options.AsJson = False) -> None:
    """Run an example with synthetic voices.

    Enrolls one voice in a temporary store, then verifies that speaker, an impostor and a replay.
    """
    # On the first run, a second process compiles half of the kernels.
    precompile_command = [sys.executable, "-P", "-m", "voxkin.kernels.precompile"]
    with show_progress() as progress:
        # Leaving the context waits for that process, so that this one does not compile its kernels again.
        with subprocess.Popen(precompile_command, stderr=subprocess.DEVNULL):
            progress("Loading", 0, 1)
            from voxkin.workflows.demo import compile_probe_kernels  # imports Numba

            compile_probe_kernels()
        progress("Loading", 1, 1)
        result = voxkin.demo(progress=progress)
    enrollment_summary = f"Enrolled a synthetic voice from {result.speech_seconds:.0f} s of speech."
    paragraphs = [f"{enrollment_summary} The prompt is {result.prompt}."]
    for attempt in result.attempts:
        paragraphs.append(f"{attempt.what}\n{_format_verdict(attempt.verdict)}")
    paragraphs.append("To try your own voice: voxkin enroll NAME AUDIO..., then voxkin verify NAME AUDIO")
    print_result(result, "\n\n".join(paragraphs), as_json)
