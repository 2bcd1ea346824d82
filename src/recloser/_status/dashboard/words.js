// The status document, in words. Nothing here touches the page.
"use strict";

const STATES = { closed: "Closed", open: "Open", half_open: "Half-open" };
const FAILING = 0.05; // the share of callers with no answer from which a closed breaker deserves a look
// The server's kinds of trouble, worst first: the badge if the circuit is closed, and the headline.
const TROUBLES = {
  rejecting: [null, "is rejecting calls"],
  limiting: ["Limiting", "is limiting calls"],
  forced_open: [null, "is forced open"],
  ramping: ["Ramping", "is coming back gradually"],
  keys: [null, "has tripped keys"],
  hanging: ["Hanging", "has calls that hang"],
  other_hosts: ["Closed here", "is in trouble on other hosts"],
  failing: ["Failing", "is failing"],
  untried: [null, "is waiting for a call to probe with"],
  shadow: ["Shadow", "would be rejecting calls"],
};
// The same kinds, as what went wrong in an incident or on another host.
const KINDS = {
  rejecting: "circuit open",
  limiting: "calls limited",
  forced_open: "forced open",
  ramping: "gradual return",
  keys: "keys tripped",
  hanging: "calls hanging",
  failing: "calls failing",
  shadow: "tripped in shadow",
};
const DURATIONS = ["window", "open_timeout", "call_timeout", "slow_call"];

const whole = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "long" }).format;
const dayOfYear = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" }).format;
const byName = new Intl.Collator("en", { numeric: true }).compare;

const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sentence = (text) => (/^[a-z]+_/.test(text) ? text : capital(text)); // a setting keeps its spelling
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

const isFailing = (breaker) => breaker.unanswered >= FAILING;

// A circuit can be closed and in trouble, and then the badge names the trouble.
// One in shadow mode refuses nobody, so it never has the colour of an outage.
function badge({ state, trouble, family, shadow }) {
  if (shadow && state !== "closed") return ["troubled", `${STATES[state]} in shadow`];
  if (state !== "closed" || !trouble) return [state, STATES[state]];
  return ["troubled", trouble === "keys" ? `${whole(family.tripped)} tripped` : TROUBLES[trouble][0]];
}

// Lowest first: by the kind of trouble, and within a kind by what else deserves a look.
function rank(breaker) {
  const kinds = [...Object.keys(TROUBLES), null];
  const isDown = breaker.settings.critical && ["rejecting", "forced_open"].includes(breaker.trouble);
  const marks = [breaker.override, isFailing(breaker), true];
  return isDown ? -1 : kinds.indexOf(breaker.trouble) * marks.length + marks.findIndex(Boolean);
}

// Half-open counts as open, or the figure would flicker with every probe.
function spread({ hosts }) {
  const all = hosts ? hosts.closed + hosts.open + hosts.half_open : 0;
  return all > 1 && hosts.closed < all ? `open on ${whole(all - hosts.closed)} of ${whole(all)} hosts` : "";
}

// With the token, the hosts have names.
function elsewhere({ elsewhere: kinds = [] }) {
  return kinds.map(({ trouble, hosts, names }) => {
    const which = names ? ` (${names.join(", ")}${hosts > names.length ? ", …" : ""})` : "";
    return `${capital(KINDS[trouble] ?? trouble)} on ${counted(hosts, "other host")}${which}`;
  });
}

function wrong(breaker) {
  const { trouble, override, unanswered } = breaker;
  if (spread(breaker) && ["rejecting", "other_hosts"].includes(trouble)) return `is ${spread(breaker)}`;
  const [worst] = breaker.elsewhere ?? [];
  if (trouble === "other_hosts" && TROUBLES[worst?.trouble]) return `${TROUBLES[worst.trouble][1]} on ${counted(worst.hosts, "other host")}`;
  const share = trouble === "failing" && unanswered ? ` ${percent(unanswered)} of calls` : "";
  return `${TROUBLES[trouble][1]}${share}${override === "closed" ? " while forced closed" : ""}`;
}

// Takes each breaker with its name.
function headline(named) {
  const troubled = named.filter(([, breaker]) => breaker.trouble).sort(([, a], [, b]) => rank(a) - rank(b));
  const told = troubled.slice(0, 2).map(([name, breaker]) => `${name} ${wrong(breaker)}`);
  if (troubled.length > 2) told.push(`${whole(troubled.length - 2)} more in trouble`);
  if (told.length) return told.join("; ");
  if (named.length === 0) return "No breakers yet";
  const forced = named.filter(([, breaker]) => breaker.override).length;
  const closed = named.length === 1 ? "The breaker is closed" : `All ${whole(named.length)} breakers are closed`;
  return forced ? `${closed}, ${whole(forced)} by force` : closed;
}

function coverage({ status, scope, workers, store }, breakers) {
  const some = counted(workers, "worker");
  const covered = {
    process: "this process only",
    host: `${some} on this host, shared through SQLite`,
    fleet: `${some} across hosts, shared through Redis`,
  }[scope];
  const down = status === "down" ? "A critical breaker is open, so the status route answers 503. " : "";
  const began = breakers.map((breaker) => breaker.counting_since).sort()[0];
  const counting = began ? ` Counting since ${moment(began)}.` : "";
  return `${down}Covers ${covered ?? `${some}, shared through ${store.kind}`}.${counting}`;
}

// What a breaker, or a key of a family, is doing, `elapsed` seconds after the server said so.
function doing(breaker, elapsed) {
  if (breaker.override) {
    const left = breaker.override_ends_in;
    const term = left === null ? "until reset" : `for another ${countdown(left - elapsed)}`;
    return [`Forced ${breaker.override} ${term}`, breaker.reason];
  }
  if (breaker.ramp) return [`${percent(breaker.ramp.share)} of calls ${breaker.shadow ? "would go" : "go"} through, and all in ${countdown(breaker.ramp.ends_in - elapsed)}`];
  if (breaker.state === "closed") return [];
  const left = (breaker.retry_after ?? 0) - elapsed;
  const probe = breaker.probing ? "A probe is running" : "The next call is a probe";
  return [left > 0 ? `Next probe in ${countdown(left)}` : probe, breaker.cause];
}

function limited({ limit, limit_cause, shadow }) {
  if (limit === null) return [];
  const allowed = limit ? `${counted(limit, "call")} at a time` : "trial calls";
  if (shadow) return [`Would be limited to ${allowed}: ${limit_cause}`];
  return limit ? [`Limited to ${allowed}: ${limit_cause}`, "It lifts after 10 s with no refusal"] : [`Only trial calls go: ${limit_cause}`, "It lifts at the first answer"];
}

function note(breaker, elapsed) {
  const { family, shadow, trouble, in_flight, oldest_call } = breaker;
  return [
    ...doing(breaker, elapsed),
    ...limited(breaker),
    oldest_call >= 1 && `${counted(in_flight, "call")} in flight, the oldest for ${countdown(oldest_call + elapsed)}`,
    capital(spread(breaker)),
    ...elsewhere(breaker),
    family && `${counted(family.tripped, "key")} tripped${breaker.elsewhere ? " here" : ""}`,
    shadow && `Would have rejected ${counted(breaker.would_reject, "call")}`,
    trouble === "failing" && !breaker.override && "Not enough to open it",
  ].filter(Boolean).join(" · ");
}

function typed(name, value) {
  if (value === null) return name === "max_concurrency" ? "auto" : "off";
  if (typeof value === "boolean") return value ? "on" : "off";
  return DURATIONS.includes(name) ? span(value) : value;
}

// The settings that an operator has ordered.
function configured({ configured: order }, elapsed) {
  if (!order) return "";
  const values = Object.entries(order.settings).map(([name, value]) => `${name} ${typed(name, value)}`);
  return [
    `Set for another ${countdown(order.ends_in - elapsed)}: ${values.join(", ")}`,
    order.reason,
    order.conflict && `Not obeyed by ${counted(order.workers_in_conflict, "worker")}: ${order.conflict}`,
  ].filter(Boolean).join(" · ");
}

function visitorsGet(breaker) {
  const refused = "get a fallback or a 503";
  return {
    rejecting: `Callers ${refused} at once`,
    forced_open: `Callers ${refused} at once`,
    limiting: `Callers past the limit ${refused}`,
    ramping: `The other callers ${refused}`,
    keys: `Callers with those keys ${refused}`,
    hanging: breaker.settings.call_timeout ? "Callers wait" : "Callers wait, with no call_timeout",
    other_hosts: spread(breaker) ? `Callers on those hosts ${refused}` : "This host’s calls go through",
    failing: "Callers get the errors, or a fallback",
    untried: "No caller has been refused lately",
    shadow: "No caller is refused",
  }[breaker.trouble];
}

// Since when, with which error, and what that means for callers.
function story(breaker) {
  const { trouble, trouble_since, incidents } = breaker;
  if (!trouble) return "";
  const error = trouble_since && trouble !== "forced_open" && incidents?.at(-1)?.last_error;
  return [trouble_since && `Since ${moment(trouble_since)}`, error, visitorsGet(breaker)].filter(Boolean).join(" · ");
}

// What an operator should know before giving an order.
function warnings({ shadow, family, settings }, action, { orders_outlive_restart }) {
  return [
    family && "It holds for every key.",
    action === "open" && settings.critical && !shadow && "It is critical: the status route will answer 503, and a health check on it will fail.",
    !["reset", "lift"].includes(action) && !orders_outlive_restart && "A restart of the server ends it.",
  ].filter(Boolean);
}

function tags({ override, configured, family, shadow, settings }) {
  const marks = { forced: override, configured, critical: settings.critical, family, shadow };
  return Object.keys(marks).filter((tag) => marks[tag]);
}

function changes(breaker) {
  const rows = breaker.changes.map(({ at, state, cause, probes }) => [moment(at), `${STATES[state]}: ${probes > 1 ? `${whole(probes)} probes failed` : cause}`]);
  return rows.length ? rows.reverse() : [[`Since ${moment(breaker.counting_since ?? breaker.since)}`, "The circuit has not changed state"]];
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

// Those that are failing come first, and then the slowest.
function operations({ operations: listed = [] }) {
  return [...listed].sort((a, b) => b.failing - a.failing || b.longest - a.longest);
}

function timeoutHint({ operations: listed = [] }) {
  const longest = Math.max(0, ...listed.map((operation) => operation.longest));
  return `Such as 2s or 500ms.${longest ? ` The longest recent answer in one worker took ${span(longest)}.` : ""}`;
}

// The keys in trouble that have this text in them.
function members({ family }, wanted) {
  if (!family) return [];
  if (!family.members) return family.tripped ? [[counted(family.tripped, "key"), "Their names show with the token"]] : [];
  return Object.entries(family.members)
    .filter(([key]) => key.toLowerCase().includes(wanted))
    .sort(([a], [b]) => byName(a, b))
    .map(([key, each]) => [key, [STATES[each.state], ...doing(each, 0), each.trouble_since && `since ${moment(each.trouble_since)}`].filter(Boolean).join(" · ")]);
}

function unguardedSummary({ calls, addresses }, hasToken) {
  if (!calls) return "No call to an unguarded address has been seen.";
  const seen = `${counted(calls, "call")} had no breaker.`;
  if (addresses) return `${seen} Under each address is the line that would guard it.`;
  return `${seen} ${hasToken ? "Unlock the page" : "Give the app a token"} to see the addresses.`;
}

function usage({ calls, failed, mean, longest }) {
  return `${counted(calls, "call")}, ${whole(failed)} failed; mean ${span(mean)}, longest ${span(longest)}`;
}
