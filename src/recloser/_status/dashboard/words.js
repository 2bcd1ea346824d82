// The status document, in words. Nothing here touches the page.
"use strict";

const STATES = { closed: "Closed", open: "Open", half_open: "Half-open" };
const FAILING = 0.05; // the share of recent calls from which a closed breaker deserves a look
const MEMBERS_SHOWN = 20;
const DURATIONS = ["window", "open_timeout", "call_timeout", "slow_call"];

const whole = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" }).format;
const dayOfYear = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" }).format;

const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const percent = (share) => (share === null ? "–" : `${short(Math.round(share * 1000) / 10)}%`);

function span(seconds) {
  if (seconds === null) return "–";
  if (seconds >= 0.9995) return `${short(seconds)} s`;
  return seconds < 0.00005 ? "<0.1 ms" : `${Number((seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
}

function countdown(seconds) {
  const left = Math.max(0, Math.ceil(seconds));
  if (left < 60) return `${left} s`;
  if (left < 3600) return `${Math.floor(left / 60)} min ${left % 60} s`;
  return `${Math.floor(left / 3600)} h ${Math.floor((left % 3600) / 60)} min`;
}

function moment(when) {
  const date = new Date(when);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? timeOfDay(date) : `${dayOfYear(date)} ${timeOfDay(date)}`;
}

const isTripped = (breaker) => breaker.state !== "closed" || breaker.family?.tripped > 0;
const isFailing = (breaker) => breaker.failure_rate >= FAILING;

// A family is itself closed whatever its keys do, so it shows theirs.
function badge({ state, family }) {
  if (state !== "closed" || !family?.tripped) return [state, STATES[state]];
  return ["tripped", `${whole(family.tripped)} of ${whole(family.keys)} tripped`];
}

// Open and half-open rank the same, or a row would jump with every probe. What an operator has
// forced open is already known, so it comes after what opened by itself.
function rank(breaker) {
  const rejects = breaker.state !== "closed" && !breaker.shadow;
  const troubles = [
    rejects && breaker.settings.critical,
    rejects && !breaker.override,
    rejects,
    isTripped(breaker),
    breaker.override,
    isFailing(breaker),
  ];
  return [...troubles, true].findIndex(Boolean);
}

function headline(breakers) {
  const all = counted(breakers.length, "breaker");
  const tripped = breakers.filter(isTripped).length;
  if (tripped) return `${whole(tripped)} of ${all} ${tripped === 1 ? "needs" : "need"} attention`;
  if (breakers.length === 0) return "No breakers yet";
  return breakers.length === 1 ? "The breaker is closed" : `All ${all} are closed`;
}

function coverage({ status, scope, workers, store }) {
  const some = counted(workers, "worker");
  const covered = {
    process: "this process only",
    host: `${some} on this host, shared through SQLite`,
    fleet: `${some} across hosts, shared through Redis`,
  }[scope];
  const down = status === "down" ? "A critical breaker is open, so the status route answers 503. " : "";
  return `${down}Covers ${covered ?? `${some}, shared through ${store.kind}`}.`;
}

// What a breaker, or a key of a family, is doing, `elapsed` seconds after the server said so.
function doing(breaker, elapsed) {
  if (breaker.override) {
    const left = breaker.override_ends_in;
    const term = left === null ? "until reset" : `for another ${countdown(left - elapsed)}`;
    return [`Forced ${breaker.override} ${term}`, breaker.reason];
  }
  if (breaker.state === "closed") return [];
  const left = (breaker.retry_after ?? 0) - elapsed;
  return [left > 0 ? `Next probe in ${countdown(left)}` : "The next call is a probe", breaker.cause];
}

function note(breaker, elapsed) {
  const { family, shadow } = breaker;
  return [
    ...doing(breaker, elapsed),
    family && `${whole(family.tripped)} of ${counted(family.keys, "key")} tripped`,
    shadow && `Would have rejected ${counted(breaker.would_reject, "call")}`,
  ].filter(Boolean).join(" · ");
}

function tags({ override, family, shadow, settings }) {
  const marks = { forced: override, critical: settings.critical, family, shadow };
  return Object.keys(marks).filter((tag) => marks[tag]);
}

function changes(breaker) {
  const rows = breaker.changes.map(({ at, state, cause }) => [moment(at), `${STATES[state]}: ${cause}`]);
  return rows.length ? rows.reverse() : [[moment(breaker.since), "Closed from the start"]];
}

const calls = (breaker) => Object.entries(breaker.calls).map(([outcome, count]) => [capital(outcome), whole(count)]);

// Settings that are off are left out.
function settings({ settings: given, threshold }) {
  const shown = {
    ...given,
    failure_threshold: given.failure_threshold ?? (threshold && `self-tuned, now ${threshold}`),
    failure_rate: given.failure_rate && percent(given.failure_rate),
    open_timeout: given.open_timeout ?? "self-tuned",
    retry: given.retry && counted(given.retry.attempts, "attempt"),
    ...(given.failure_rate ? {} : { window: null, minimum_calls: null }),
  };
  return Object.entries(shown)
    .filter(([, value]) => value && value.length !== 0)
    .map(([name, value]) => {
      if (DURATIONS.includes(name) && typeof value === "number") return [name, span(value)];
      return [name, value === true ? "on" : [value].flat().join(", ")];
    });
}

function members({ family }) {
  if (!family) return [];
  if (!family.members) return family.tripped ? [[counted(family.tripped, "key"), "Their names show with the token"]] : [];
  const all = Object.entries(family.members).sort(([a], [b]) => a.localeCompare(b));
  const rows = all.slice(0, MEMBERS_SHOWN).map(([key, each]) => [key, [STATES[each.state], ...doing(each, 0)].filter(Boolean).join(" · ")]);
  return all.length > MEMBERS_SHOWN ? [...rows, ["…", `and ${whole(all.length - MEMBERS_SHOWN)} more`]] : rows;
}
