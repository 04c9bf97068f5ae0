// The view that shows who speaks when in a file.

import { sendRequest } from "./api.js";
import { View, cloneTemplate } from "./view.js";

const SPEAKER_HUES = [255, 45, 155, 330, 95, 200];

export const timelineView = new View("timeline-view");
let audioUrl = "";

function formatTime(seconds) {
  const wholeSeconds = Math.floor(seconds); // as the audio player does
  return `${Math.floor(wholeSeconds / 60)}:${String(wholeSeconds % 60).padStart(2, "0")}`;
}

/** Returns a speaker's row, with a button for each turn that plays it in the audio element `player`. */
function renderTrack(diarization, speakerIndex, player) {
  const speaker = diarization.speakers[speakerIndex];
  const name = speaker.name ?? `Speaker ${speakerIndex + 1}`;
  const track = cloneTemplate("track");
  track.style.setProperty("--hue", SPEAKER_HUES[speakerIndex % SPEAKER_HUES.length]);
  track.querySelector("strong").textContent = name;
  track.querySelector("small").textContent = `${Math.round(speaker.speech_seconds)} s of speech`;
  for (const turn of diarization.turns.filter((turn) => turn.speaker === speaker.label)) {
    const button = document.createElement("button");
    button.type = "button";
    button.title = `${name}, ${formatTime(turn.start)} to ${formatTime(turn.end)}`;
    button.style.left = `${(100 * turn.start) / diarization.end}%`;
    button.style.width = `${(100 * (turn.end - turn.start)) / diarization.end}%`;
    button.addEventListener("click", () => {
      player.currentTime = turn.start;
      player.play().catch(() => timelineView.setStatus("This browser can't play the file."));
    });
    track.querySelector(".turns").append(button);
  }
  return track;
}

function renderTimeline(diarization, file) {
  const timeline = cloneTemplate("timeline");
  const player = timeline.querySelector("audio");
  URL.revokeObjectURL(audioUrl);
  audioUrl = URL.createObjectURL(file);
  player.src = audioUrl;
  player.ontimeupdate = () => {
    timeline.style.setProperty("--position", `${100 * Math.min(player.currentTime / diarization.end, 1)}%`);
  };
  const tracks = diarization.speakers.map((_, index) => renderTrack(diarization, index, player));
  timeline.querySelector(".tracks").append(...tracks);
  const ticks = [...timeline.querySelectorAll(".time-axis span")];
  ticks.forEach((tick, index) => {
    tick.textContent = formatTime((diarization.end * index) / (ticks.length - 1));
  });
  return timeline;
}

async function diarizeRecording(signal) {
  timelineView.setStatus("Processing…");
  const body = new FormData(timelineView.element);
  const diarization = await sendRequest("POST", "diarize", { body, signal });
  const speakerCount = diarization.speakers.length;
  if (speakerCount === 0) throw new Error("No speech was found in the recording.");
  timelineView.setStatus(speakerCount === 1 ? "Found one speaker." : `Found ${speakerCount} speakers.`);
  timelineView.showResult(renderTimeline(diarization, body.get("audio")));
}

timelineView.connectForm(diarizeRecording);
