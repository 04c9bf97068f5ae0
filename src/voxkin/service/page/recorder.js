// Recording one file from the microphone, in the browser's own format.

import { openMicrophone } from "./microphone.js";

const MAX_RECORDING_MS = 30_000;

/** Returns a Blob after the user presses Stop in `view`, or after MAX_RECORDING_MS. An abort discards it. */
export async function recordAudio(view, signal, onStart = () => {}) {
  const microphone = await openMicrophone(view.find("meter"), signal);
  const recorder = new MediaRecorder(microphone.stream, { audioBitsPerSecond: 96_000 });
  const recording = new Promise((resolve) => {
    recorder.ondataavailable = ({ data }) => resolve(data);
  });

  function stopRecording() {
    if (recorder.state === "recording") recorder.stop();
  }

  recorder.start();
  const timeoutId = setTimeout(stopRecording, MAX_RECORDING_MS);
  signal.addEventListener("abort", stopRecording);
  onStart();
  view.setRecording(stopRecording);
  view.setStatus("Read it aloud, then press Stop.");

  const audio = await recording;
  clearTimeout(timeoutId);
  signal.throwIfAborted();
  microphone.close();
  view.setRecording(null);
  view.setStatus("Processing…");
  return audio;
}
