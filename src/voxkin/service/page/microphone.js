// The microphone, with a level meter.

const METER_RANGE_DB = 60;
const METER_INTERVAL_MS = 50;
const MAX_SAMPLE_RATE = 96_000; // the limit of the streaming route
// The browser's speech enhancement alters the speaker's characteristics.
const AUDIO_CONSTRAINTS = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };

async function requestStream() {
  if (!navigator.mediaDevices) {
    throw new Error("Browsers allow microphone access only on localhost or over HTTPS.");
  }
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: AUDIO_CONSTRAINTS });
  } catch {
    throw new Error("No microphone was found, or this page has no permission to use it.");
  }
}

/** Prefers the device's sample rate, because some browsers can't resample a microphone. */
function createAudioContext() {
  const context = new AudioContext();
  if (context.sampleRate <= MAX_SAMPLE_RATE) return context;
  context.close();
  return new AudioContext({ sampleRate: MAX_SAMPLE_RATE });
}

/** Shows the level of the audio node `source` in the `meter` element. Returns the id of its interval. */
function startLevelMeter(source, meter) {
  const analyser = source.connect(source.context.createAnalyser());
  const samples = new Float32Array(analyser.fftSize);
  return setInterval(() => {
    analyser.getFloatTimeDomainData(samples);
    const energy = samples.reduce((sum, sample) => sum + sample * sample, 1e-9);
    const levelDb = 10 * Math.log10(energy / samples.length);
    meter.value = 1 + levelDb / METER_RANGE_DB;
  }, METER_INTERVAL_MS);
}

/** Returns the microphone's `stream` and its audio node `source`, which last until `close()` or an abort. */
export async function openMicrophone(meter, signal) {
  const stream = await requestStream();
  const source = createAudioContext().createMediaStreamSource(stream);
  source.context.resume().catch(() => {}); // Safari may suspend a context that no click created
  const intervalId = startLevelMeter(source, meter);

  function closeMicrophone() {
    signal.removeEventListener("abort", closeMicrophone);
    stream.getTracks().forEach((track) => track.stop());
    clearInterval(intervalId);
    meter.value = 0;
    source.context.close().catch(() => {}); // it may be closed already
  }

  signal.addEventListener("abort", closeMicrophone);
  // The user may have left the view while the browser asked for permission.
  if (signal.aborted) closeMicrophone();
  signal.throwIfAborted();
  return { stream, source, close: closeMicrophone };
}
