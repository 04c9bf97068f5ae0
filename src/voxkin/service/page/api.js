// Requests to the service, authenticated with the key in this tab's session storage.

import { describeError } from "./messages.js";

/** An error that the service reported, with its stable `code`. */
export class ApiError extends Error {
  constructor({ code, message }) {
    super(describeError(code, message));
    this.code = code;
  }
}

export function getKey() {
  return sessionStorage.getItem("key");
}

/** Returns the parsed response, or null for status 204. Throws an ApiError if the service refuses. */
export async function sendRequest(method, path, { body, signal, key = getKey() } = {}) {
  // A header can't hold other characters, so fetch would fail as if the service were down.
  if (!/^[ -~\xa0-\xff]+$/.test(key)) throw new ApiError({ code: "unauthorized", message: "" });
  const headers = { Authorization: `Bearer ${key}` };
  let response;
  try {
    response = await fetch(`v1/${path}`, { method, headers, body, signal });
  } catch {
    throw new Error("The service did not respond. Check that it is running.");
  }
  if (response.status === 204) return null;

  const responseBody = await response.json().catch(() => null);
  signal?.throwIfAborted();
  if (response.ok && responseBody) return responseBody;
  // A proxy's response has another format.
  if (!responseBody?.error?.code) throw new Error(`The service responded with status ${response.status}.`);
  throw new ApiError(responseBody.error);
}

export function buildSpeakerPath(name) {
  const trimmedName = name.trim();
  // The browser would resolve such a segment, and so request another route.
  if (["", ".", ".."].includes(trimmedName)) throw new Error("Enter a name with a letter or a digit.");
  return `speakers/${encodeURIComponent(trimmedName)}`;
}
