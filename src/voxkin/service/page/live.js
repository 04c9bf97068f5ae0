// The view that verifies the microphone's audio over a WebSocket, while the user talks.

import { ApiError, getKey } from "./api.js";
import { openMicrophone } from "./microphone.js";
import { renderVerdict } from "./verdict.js";
import { ChallengeView, VERIFICATION_TITLES } from "./verify.js";

const LIVE_TITLES = { ...VERIFICATION_TITLES, speaker_changed: "Speaker changed" };
const MONITORING_MESSAGE = "Still listening. If another person takes over, the accept is revoked.";
const MONO_INPUT_OPTIONS = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };

export const liveView = new ChallengeView("live-view");

function openSocket(request, signal) {
  const url = new URL("v1/streams", document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url);
  socket.onopen = () => socket.send(JSON.stringify(request));
  signal.addEventListener("abort", () => socket.close());
  return socket;
}

/** Calls `onReady` when audio is expected, and shows each verdict. Resolves after the final one. */
function receiveVerdicts(socket, onReady) {
  return new Promise((resolve, reject) => {
    socket.onclose = () => reject(new Error("The connection to the service was lost. Try again."));
    socket.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      if (message.event === "ready") onReady();
      if (message.event === "error") reject(new ApiError(message.error));
      if (message.event === "progress") {
        liveView.find(".speech-seconds").textContent = `${message.speech_seconds.toFixed(1)} s of speech`;
      }
      if (message.event === "verdict") {
        liveView.showResult(renderVerdict(message.verdict, LIVE_TITLES));
        liveView.setStatus(message.final ? "" : MONITORING_MESSAGE);
        if (message.final) resolve();
      }
    };
  });
}

async function verifyLiveAudio(signal) {
  const challenge = await liveView.createChallenge(signal);
  const microphone = await openMicrophone(liveView.find("meter"), signal);
  const context = microphone.source.context;
  await context.audioWorklet.addModule(new URL("pcm-worklet.js", import.meta.url));
  signal.throwIfAborted();
  const worklet = new AudioWorkletNode(context, "pcm", MONO_INPUT_OPTIONS);
  const request = {
    key: getKey(),
    speaker: liveView.speakerName,
    challenge: challenge.id,
    sample_rate: context.sampleRate,
    encoding: "f32le",
  };
  const socket = openSocket(request, signal);

  // Audio from before the service is ready waits in the port, until it has a message handler.
  microphone.source.connect(worklet);

  function stopStreaming() {
    worklet.port.onmessage = null;
    microphone.close();
    socket.send(JSON.stringify({ event: "stop" }));
    liveView.setRecording(null);
    liveView.setStatus("Processing…");
  }

  function startStreaming() {
    worklet.port.onmessage = ({ data }) => socket.send(data);
    liveView.showPrompt(challenge.prompt);
    liveView.find(".speech-seconds").textContent = "";
    liveView.setRecording(stopStreaming);
    liveView.setStatus("Read the digits aloud, then pause.");
  }

  try {
    await receiveVerdicts(socket, startStreaming);
  } catch (error) {
    // An accept is no longer monitored.
    if (!signal.aborted) liveView.showResult();
    throw error;
  }
}

liveView.connectForm(verifyLiveAudio);
