// The list of incidents, across the breakers that the filter has left.

const MORE_INCIDENTS = 20;
let incidentsShown = MORE_INCIDENTS;

function showIncidents(shownRows) {
  const known = shownRows.filter((row) => row.breaker.incidents); // an older worker may have answered
  const all = known.flatMap((row) => row.breaker.incidents.map((incident) => ({ ...incident, row })));
  all.sort((a, b) => Boolean(a.ended) - Boolean(b.ended) || b.began.localeCompare(a.began));
  const since = heard?.status.incidents_since;
  $("incidents").hidden = !since;
  setText($("reach"), since ? reach(all.length, moment(since)) : "");
  const make = () => $("incident").content.firstElementChild.cloneNode(true);
  setItems($("incident-list"), all.slice(0, incidentsShown), make, showIncident);
  $("older").hidden = all.length <= incidentsShown;
  setText($("older"), "Show older ones");
}

function reach(count, since) {
  if (!heard.status.store.healthy) return "The store cannot be used, so some may be missing.";
  if (count === 0) return `None since ${since}, which is as far back as the record goes.`;
  return `The record is complete since ${since}. Each breaker keeps its last 20, and its last 20 that refused calls.`;
}

function showIncident(item, incident) {
  const { row, began, ended, troubles, failed, refused, last_error } = incident;
  const part = (name) => item.querySelector(name);
  setAttribute(item, "data-lasting", !ended);
  setText(part("time"), moment(began));
  setText(part(".length"), howLong(incident));
  setText(part(".whose"), row.name);
  setText(part(".kinds"), troubles.map((kind) => KINDS[kind] ?? kind).join(", "));
  setText(part(".toll"), [`${counted(failed, "call")} failed, ${whole(refused)} refused`, last_error].filter(Boolean).join(" · "));
  setChildren(part(".particulars"), ["dt", "dd"], particulars(incident).flat());
}

function howLong({ began, ended, row }) {
  if (!ended) return row.breaker.trouble ? "Still going on" : "Recovering";
  const seconds = (new Date(ended) - new Date(began)) / 1000;
  return seconds ? `Lasted ${countdown(seconds)}` : "Lasted under a second";
}

// What the token shows.
function particulars({ hosts = [], operations = [], keys = [], orders = [] }) {
  const lists = Object.entries({ Hosts: hosts, Operations: operations, Keys: keys }).filter(([, names]) => names.length);
  return [
    ...lists.map(([label, names]) => [label, names.join(", ")]),
    ...orders.map(({ at, action, reason }) => ["Order", [`${capital(action)} at ${moment(at)}`, reason].filter(Boolean).join(" · ")]),
  ];
}
