// Sign-in, and navigation between the views.

import { getKey, sendRequest } from "./api.js";
import { enrollView } from "./enroll.js";
import { liveView } from "./live.js";
import { loadSpeakers, showSpeakers, speakersView } from "./speakers.js";
import { timelineView } from "./timeline.js";
import { compareView, verifyView } from "./verify.js";
import { View, getElement } from "./view.js";

const VIEWS = [enrollView, verifyView, liveView, compareView, timelineView, speakersView];
const signInView = new View("sign-in");

function showCurrentView() {
  const hasKey = getKey() !== null;
  const links = [...document.querySelectorAll("nav a")];
  const currentLink = links.find((link) => link.hash === location.hash) ?? links[0];
  signInView.element.hidden = hasKey;
  getElement("app").hidden = !hasKey;
  getElement("sign-out").hidden = !hasKey;
  for (const link of links) link.ariaCurrent = link === currentLink ? "page" : null;
  for (const view of VIEWS) {
    view.element.hidden = !hasKey || `#${view.element.id}` !== `${currentLink.hash}-view`;
    if (view.element.hidden) view.clear();
  }
  if (hasKey) loadSpeakers();
}

async function signIn(signal) {
  const key = getElement("key").value.trim();
  // This route needs the scope `admin`, which includes every scope that the page uses.
  await sendRequest("GET", "speakers?limit=1", { key, signal });
  sessionStorage.setItem("key", key);
  signInView.element.reset();
  showCurrentView();
  document.querySelector("nav a[aria-current]").focus();
}

function signOut(message = "") {
  sessionStorage.removeItem("key");
  showCurrentView();
  showSpeakers([]);
  for (const form of document.forms) form.reset();
  signInView.setStatus(message, true);
  getElement("key").focus();
}

signInView.connectForm(signIn);
getElement("sign-out").addEventListener("click", () => signOut());
getElement("app").addEventListener("keyrefused", ({ detail }) => signOut(detail));
addEventListener("hashchange", showCurrentView);
showCurrentView();
