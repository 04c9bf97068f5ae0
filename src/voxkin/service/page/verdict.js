// Rendering a verdict: its LLR on a scale that is centered on the threshold, and the check of each word.

import { describeReason } from "./messages.js";
import { cloneTemplate } from "./view.js";

const SCALE_LLR = 8; // an LLR this far from the threshold is drawn three quarters of the way to the end
const SCALE_HALF_WIDTH_PERCENT = 43;
const MIN_WORD_MATCH = 0.5;

function renderWord({ word, match }) {
  const isMismatch = match !== null && match < MIN_WORD_MATCH;
  const symbol = isMismatch ? "✗" : "✓";
  const label = word === "<extra>" ? "extra speech" : word;
  const item = document.createElement("li");
  item.classList.toggle("wrong", isMismatch);
  item.textContent = `${symbol} ${label}`;
  return item;
}

/** Returns a new element. `titles` maps a reason code, or else a decision, to its heading. */
export function renderVerdict(verdict, titles) {
  const element = cloneTemplate("verdict");
  element.classList.add(verdict.decision);
  element.dataset.reasonCode = verdict.reason_code;
  const title = titles[verdict.reason_code] ?? titles[verdict.decision] ?? "Undecided";
  element.querySelector("h3").textContent = title;
  element.querySelector(".reason").textContent = describeReason(verdict);

  const scoreLabel = `Score ${verdict.llr.toFixed(1)}`;
  const thresholdLabel = `Threshold ${verdict.threshold?.toFixed(1)}`;
  const scaleOffset = Math.tanh((verdict.llr - verdict.threshold) / SCALE_LLR);
  const scorePercent = 50 + SCALE_HALF_WIDTH_PERCENT * scaleOffset;
  element.querySelector(".scale").ariaLabel = `${scoreLabel}. ${thresholdLabel}.`;
  element.querySelector(".score").style.setProperty("--position", `${scorePercent}%`);
  element.querySelector(".score b").textContent = scoreLabel;
  element.querySelector(".threshold b").textContent = thresholdLabel;

  const words = verdict.words ?? [];
  element.querySelector(".words").append(...words.map(renderWord));
  return element;
}
