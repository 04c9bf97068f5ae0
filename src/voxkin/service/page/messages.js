// The page's wording of the service's errors and reasons, whose advice is for programmers and operators.

const MULTIPLE_SPEAKERS_MESSAGE = "The recording has more than one speaker. Record one person alone.";
const ERROR_MESSAGES = {
  unauthorized: "That key is not valid.",
  forbidden: "That key lacks the scope “admin”, which this page needs to enroll, list and delete speakers.",
  unknown_speaker: "Nobody is enrolled under that name.",
  voice_mismatch: "That voice differs from the one enrolled under this name, so it was not added.",
  multiple_speakers: MULTIPLE_SPEAKERS_MESSAGE,
  invalid_challenge: "The digits have expired. Try again.",
  audio_too_long: "The audio is too long. The limit is 3 minutes in all, or less at a very high sample rate.",
};
const REASON_MESSAGES = {
  multiple_speakers: MULTIPLE_SPEAKERS_MESSAGE,
  not_calibrated: "The service's model is not calibrated for this kind of recording.",
};
// Advice to use a command, a flag or a request field, none of which the page has.
const OPTION_ADVICE = /,? or pass [^.]*/g;
const OPTION_SENTENCE = /[ (]--[a-z]|'voxkin |^Pass |^Choose a channel|specify its coding/i;

function removeOptionAdvice(message) {
  const [cause, ...advice] = message.replace(OPTION_ADVICE, "").split(/\.(?: (?=[A-Z])|$)/);
  const usableAdvice = advice.filter((sentence) => sentence && !OPTION_SENTENCE.test(sentence));
  return [cause, ...usableAdvice].join(". ") + (message.endsWith(".") ? "." : "");
}

export function describeError(code, message) {
  return ERROR_MESSAGES[code] ?? removeOptionAdvice(message);
}

export function describeReason({ reason_code, reason }) {
  return REASON_MESSAGES[reason_code] ?? removeOptionAdvice(reason);
}
