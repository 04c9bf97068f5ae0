// The view that lists and deletes speakers. Its list also suggests names in the other views.

import { buildSpeakerPath, sendRequest } from "./api.js";
import { View, cloneTemplate, getElement } from "./view.js";

export const speakersView = new View("speakers-view");
let speakers = [];
let nextPageCursor = null;

export function showSpeakers(newSpeakers) {
  speakers = newSpeakers;
  getElement("speaker-list").replaceChildren(...speakers.map(renderSpeakerRow));
  getElement("names").replaceChildren(...speakers.map(({ name }) => new Option("", name)));
  getElement("no-speakers").hidden = speakers.length > 0;
  getElement("more").hidden = nextPageCursor === null;
}

/** It is not a task of the view, so it also works while the list loads. */
async function deleteSpeaker(name) {
  if (!confirm(`Delete the voiceprint of ${name}?`)) return;
  try {
    await sendRequest("DELETE", buildSpeakerPath(name));
  } catch (error) {
    if (error.code !== "unknown_speaker") return speakersView.showError(error);
  }
  // A list that is still loading may have been read before the deletion.
  if (speakersView.isBusy) loadSpeakers();
  showSpeakers(speakers.filter((speaker) => speaker.name !== name));
  speakersView.find("h2").focus();
  speakersView.setStatus(`Deleted ${name}.`);
}

function renderSpeakerRow(speaker) {
  const row = cloneTemplate("speaker");
  const speechSeconds = Math.round(speaker.speech_seconds);
  const lastUsedDate = new Date(speaker.last_used_at).toLocaleDateString(undefined, { dateStyle: "medium" });
  row.querySelector("strong").textContent = speaker.name;
  row.querySelector("small").textContent = `${speechSeconds} s of speech · last used ${lastUsedDate}`;
  const deleteButton = row.querySelector("button");
  deleteButton.ariaLabel = `Delete ${speaker.name}`;
  deleteButton.addEventListener("click", () => deleteSpeaker(speaker.name));
  return row;
}

/** Loads the first page of speakers, or appends the page that follows the name `after`. */
export function loadSpeakers(after = null) {
  speakersView.runTask(async (signal) => {
    const path = after ? `speakers?after=${encodeURIComponent(after)}` : "speakers";
    const page = await sendRequest("GET", path, { signal });
    const newSpeakers = after ? [...speakers, ...page.speakers] : page.speakers;
    nextPageCursor = page.next;
    // Replacing an unchanged row would lose its focus, or a click that has begun.
    const isUnchanged = speakers.length > 0 && JSON.stringify(newSpeakers) === JSON.stringify(speakers);
    if (isUnchanged) getElement("more").hidden = nextPageCursor === null;
    else showSpeakers(newSpeakers);
  });
}

getElement("more").addEventListener("click", () => {
  if (!speakersView.isBusy) loadSpeakers(nextPageCursor);
});
