// The view that enrolls a voice, one sentence at a time.

import { buildSpeakerPath, sendRequest } from "./api.js";
import { recordAudio } from "./recorder.js";
import { View, getElement } from "./view.js";

const ENROLLMENT_SENTENCES = [
  "Zero, one, two, three, four, five, six, seven, eight, nine.",
  "The morning train was late again, so we walked along the river and talked about the garden.",
  "Nine, seven, five, three, one, zero, two, four, six, eight.",
  "Please bring a jug of fresh orange juice, six thick slices of bread and some yellow cheese.",
  "Few of the visitors thought that such a small village could have a theater of its own.",
];
const FLAG_MESSAGES = {
  goat: "That recording does not match the enrolled speech, so false rejects are likely. Record a few more.",
  lamb: "Another enrolled voice matches this one.",
};

class EnrollView extends View {
  isUploading = false;

  /** A finished recording is still enrolled if the user leaves the view. */
  clear() {
    if (!this.isUploading) super.clear();
  }
}

export const enrollView = new EnrollView("enroll-view");
const { speaker: nameInput, consent: consentInput } = enrollView.element.elements;
const dialog = getElement("name-exists");
let sentenceIndex = 0;

function showSentence() {
  enrollView.find(".prompt").textContent = ENROLLMENT_SENTENCES[sentenceIndex % ENROLLMENT_SENTENCES.length];
}

function resetSpeakerState() {
  enrollView.find("progress").value = 0;
  consentInput.checked = false;
}

function showEnrollment(enrollment, notes) {
  const recommendedSeconds = enrollment.speech_seconds + enrollment.more_seconds;
  enrollView.find("progress").value = enrollment.speech_seconds / recommendedSeconds;
  const messages = [`Enrolled ${Math.round(enrollment.speech_seconds)} s of speech.`];
  if (enrollment.more_seconds >= 1) {
    messages.push(`About ${Math.round(enrollment.more_seconds)} s more is recommended.`);
  } else {
    messages.push("That is enough: try Verify.");
  }
  messages.push(...notes);
  messages.push(...enrollment.flags.map((flag) => FLAG_MESSAGES[flag]));
  enrollView.setStatus(messages.join(" "));
}

/** Returns the speaker's record, or null if the name is free. */
async function findSpeaker(speakerPath, signal) {
  try {
    return await sendRequest("GET", speakerPath, { signal });
  } catch (error) {
    if (error.code === "unknown_speaker") return null;
    throw error;
  }
}

/** Asks whether the user is `speaker`. If not, it prepares the form for another name, and throws. */
async function confirmSameSpeaker(speaker, signal) {
  dialog.querySelector("strong").textContent = speaker.name;
  dialog.returnValue = "";
  dialog.showModal();
  signal.addEventListener("abort", () => dialog.close());
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  signal.throwIfAborted();
  if (dialog.returnValue === "add") return;
  resetSpeakerState();
  nameInput.focus();
  nameInput.select();
  throw new Error("Nothing was added. Enter another name.");
}

async function uploadRecording(speakerPath, body) {
  const path = `${speakerPath}/enrollments?consent=ticked+on+the+web+page`;
  const transcript = encodeURIComponent(enrollView.find(".prompt").textContent);
  const notes = [];
  let enrollment;
  try {
    // The transcript adapts the phone models to this speaker's pronunciation.
    enrollment = await sendRequest("POST", `${path}&text=${transcript}`, { body });
  } catch (error) {
    if (error.code !== "text_mismatch") throw error;
    notes.push("The words did not match the sentence, so the recording was enrolled without its text.");
    enrollment = await sendRequest("POST", path, { body });
  }
  showEnrollment(enrollment, notes);
  sentenceIndex += 1;
  showSentence();
}

async function enrollSpeaker(signal) {
  const speakerPath = buildSpeakerPath(nameInput.value);
  // Each recording needs a confirmation, because the page can't know who is at the microphone now.
  const existingSpeaker = await findSpeaker(speakerPath, signal);
  if (existingSpeaker) await confirmSameSpeaker(existingSpeaker, signal);
  const audio = await recordAudio(enrollView, signal);
  for (const input of document.querySelectorAll("input[list=names]")) input.value = nameInput.value;
  enrollView.isUploading = true;
  try {
    const concurrentSpeaker = existingSpeaker ? null : await findSpeaker(speakerPath, signal);
    if (concurrentSpeaker) await confirmSameSpeaker(concurrentSpeaker, signal);
    await uploadRecording(speakerPath, audio);
  } finally {
    enrollView.isUploading = false;
  }
}

enrollView.connectForm(enrollSpeaker);
nameInput.addEventListener("input", resetSpeakerState);
enrollView.element.addEventListener("reset", resetSpeakerState);
for (const button of dialog.querySelectorAll("button")) {
  button.addEventListener("click", () => dialog.close(button.value));
}
showSentence();
