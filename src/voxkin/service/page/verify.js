// The views that verify a recorded answer to a challenge, and that compare two files.

import { buildSpeakerPath, sendRequest } from "./api.js";
import { recordAudio } from "./recorder.js";
import { renderVerdict } from "./verdict.js";
import { View } from "./view.js";

export const VERIFICATION_TITLES = { accept: "Accepted", reject: "Rejected" };
const COMPARISON_TITLES = {
  accept: "Same speaker",
  reject: "No match",
  insufficient_evidence: "Insufficient evidence",
};

/** A view with a challenge's prompt, which is cleared with the verdict. */
export class ChallengeView extends View {
  get speakerName() {
    return this.element.elements.speaker.value;
  }

  createChallenge(signal) {
    return sendRequest("POST", `${buildSpeakerPath(this.speakerName)}/challenges`, { signal });
  }

  showPrompt(prompt) {
    this.find(".prompt").textContent = prompt;
  }

  clear() {
    super.clear();
    this.showPrompt("");
  }
}

export const verifyView = new ChallengeView("verify-view");
export const compareView = new View("compare-view");

async function verifySpeaker(signal) {
  const challenge = await verifyView.createChallenge(signal);
  const body = await recordAudio(verifyView, signal, () => verifyView.showPrompt(challenge.prompt));
  const path = `${buildSpeakerPath(verifyView.speakerName)}/verify?challenge=${challenge.id}`;
  const verdict = await sendRequest("POST", path, { body, signal });
  verifyView.setStatus("");
  verifyView.showResult(renderVerdict(verdict, VERIFICATION_TITLES));
}

async function compareRecordings(signal) {
  compareView.setStatus("Processing…");
  const verdict = await sendRequest("POST", "compare", { body: new FormData(compareView.element), signal });
  compareView.setStatus("");
  compareView.showResult(renderVerdict(verdict, COMPARISON_TITLES));
}

verifyView.connectForm(verifySpeaker);
compareView.connectForm(compareRecordings);
