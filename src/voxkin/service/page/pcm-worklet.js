// An audio worklet that posts its mono input as Float32Array chunks.

const CHUNK_SAMPLE_COUNT = 4096; // a multiple of the 128 samples that each call has

class PcmProcessor extends AudioWorkletProcessor {
  #chunk = new Float32Array(CHUNK_SAMPLE_COUNT);
  #sampleCount = 0;

  process([[samples = []]]) {
    this.#chunk.set(samples, this.#sampleCount);
    this.#sampleCount += samples.length;
    if (this.#sampleCount === CHUNK_SAMPLE_COUNT) {
      this.port.postMessage(this.#chunk);
      this.#sampleCount = 0;
    }
    return true;
  }
}

registerProcessor("pcm", PcmProcessor);
