"""Write model-labelled transcripts of the `german` protocol, for `prompt_check.py --phrases`.

uv run --all-extras --with transformers benchmarks/label_phrases.py SPEECH OUTPUT_FILE
"""

from pathlib import Path

import torch
from harness import build_parser
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from voxkin.corpus.protocol import read_protocol

MODEL_NAME = "openai/whisper-base"
SAMPLE_RATE = 16000
WINDOW_SECONDS = 5  # in place of Whisper's 30, which would take six times as long
MAX_TOKENS = 24
BATCH_SIZE = 22


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("output_file", type=Path)
    parser.add_argument("--speakers", type=int, default=8)
    args = parser.parse_args()
    protocol = read_protocol(args.speech / "german")
    speakers = tuple(sorted({item.speaker for item in protocol.enroll.utterances})[: args.speakers])
    utterances = [
        item
        for item in (*protocol.enroll.utterances, *protocol.test.utterances)
        if item.id.startswith(speakers)
    ]

    processor = WhisperProcessor.from_pretrained(MODEL_NAME)
    model = WhisperForConditionalGeneration.from_pretrained(MODEL_NAME).eval()
    encoder = model.model.encoder
    position_count = model.config.max_source_positions = 50 * WINDOW_SECONDS
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:position_count]
    )
    with args.output_file.open("w") as stream:
        for start in range(0, len(utterances), BATCH_SIZE):
            batch = utterances[start : start + BATCH_SIZE]
            waveforms = [item.recording.read().resample(SAMPLE_RATE).samples for item in batch]
            inputs = processor(
                waveforms,
                sampling_rate=SAMPLE_RATE,
                max_length=WINDOW_SECONDS * SAMPLE_RATE,
                return_tensors="pt",
            )
            tokens = model.generate(inputs.input_features, language="de", max_new_tokens=MAX_TOKENS)
            for item, text in zip(
                batch, processor.batch_decode(tokens, skip_special_tokens=True), strict=True
            ):
                print(item.id, text.strip(), file=stream, flush=True)


if __name__ == "__main__":
    main()
