// A view runs one task at a time, and shows its status and its result.
// To prevent script injection, user input is only ever assigned to textContent or value.

export function getElement(id) {
  return document.getElementById(id);
}

export function cloneTemplate(id) {
  return getElement(id).content.firstElementChild.cloneNode(true);
}

export class View {
  #abortController = null; // of the running task
  #stopRecording = null;

  constructor(id) {
    this.element = getElement(id);
  }

  get isBusy() {
    return this.#abortController !== null;
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  setStatus(text, isError = false) {
    this.find(".status").textContent = text;
    this.find(".status").classList.toggle("failed", isError);
  }

  /** Shows `error`. An error about the key bubbles up as the event `keyrefused`. */
  showError(error) {
    this.setStatus(error.message, true);
    if (["unauthorized", "forbidden"].includes(error.code)) {
      this.element.dispatchEvent(new CustomEvent("keyrefused", { bubbles: true, detail: error.message }));
    }
  }

  showResult(...elements) {
    this.find(".result")?.replaceChildren(...elements);
    // On a phone, the result is below the visible part of the page.
    this.find(".result :is(.reason, .tracks)")?.scrollIntoView({ block: "nearest" });
  }

  /** Aborts the running task, and removes what it has shown. */
  clear() {
    this.#abortController?.abort();
    this.#setRunningTask(null);
    this.setStatus("");
    this.showResult();
  }

  /** Runs `task(signal)` in place of the running one. No button is disabled, so none loses the focus. */
  async runTask(task) {
    this.#abortController?.abort();
    const controller = new AbortController();
    this.#setRunningTask(controller);
    try {
      await task(controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) this.showError(error);
    }
    if (this.#abortController === controller) this.#setRunningTask(null);
    controller.abort(); // releases the microphone, however the task ended
  }

  /** Submitting the form stops its recording, or else runs `task`. Editing it clears the last result. */
  connectForm(task) {
    this.element.addEventListener("input", () => this.clear());
    this.element.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#stopRecording) {
        this.#stopRecording();
      } else if (!this.isBusy) {
        this.clear();
        this.runTask(task);
      }
    });
  }

  /** While `stopRecording` is not null, the recorder's button calls it. */
  setRecording(stopRecording) {
    this.#stopRecording = stopRecording;
    this.element.classList.toggle("recording", stopRecording !== null);
    const button = this.find(".recorder button");
    if (button) button.textContent = stopRecording ? "Stop" : button.dataset.label;
  }

  #setRunningTask(controller) {
    this.#abortController = controller;
    this.element.ariaBusy = String(this.isBusy);
    this.setRecording(null);
    // A recording belongs to the name and the consent that it was started with.
    for (const input of this.element.querySelectorAll("[name=speaker]")) input.readOnly = this.isBusy;
    for (const input of this.element.querySelectorAll("[name=consent]")) input.disabled = this.isBusy;
  }
}
