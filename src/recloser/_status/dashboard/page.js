// Asks the status route, keeps the page up to date, and sends an operator's orders.

const POLL = 1000;
const TICK = 250;
const PATIENCE = 4000;
const ROUTE = location.origin + location.pathname.replace(/\/+$/, "");

const $ = (id) => document.getElementById(id);
const rows = new Map();
const addressItems = new Map();
// The token stays in this variable: in the browser's storage the app's own pages could read it.
let token = "";
let heard = null; // the last document, with when it came
let asked = 0; // the number of the latest poll; the answer to an earlier one is stale
let nextPoll;
let announced = null; // the order that the banner tells of, for as long as that is still so

async function ask(url, body) {
  const headers = { Accept: "application/json" };
  // The server compares UTF-8, and a header is sent a byte to a character.
  // Authorization is left to the browser, which may need it for a proxy's login.
  if (token) headers["X-Recloser-Token"] = String.fromCharCode(...new TextEncoder().encode(token));
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(url, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers,
    redirect: "error",
    signal: AbortSignal.timeout(PATIENCE),
  });
  const answer = (await response.json().catch(() => null)) ?? {};
  const isRefused = [401, 403].includes(response.status) && "detail" in answer; // and not by a proxy
  return { status: response.status, answer, isRefused, age: Number(response.headers.get("Age")) };
}

async function poll() {
  clearTimeout(nextPoll);
  const number = ++asked;
  const began = performance.now();
  const { status, answer, isRefused, age } = await ask(`${ROUTE}?format=json&detail`).catch(() => ({ answer: {} }));
  if (number !== asked) return;
  // A server that is slow to answer is asked less often, and a tab in the background seldom.
  const rest = Math.min(5 * POLL, Math.max(POLL, 3 * (performance.now() - began)));
  nextPoll = setTimeout(poll, document.hidden ? 10 * POLL : rest);
  if (answer.store && "authorized" in answer) show(answer, age); // a critical breaker's 503 has it too
  else if (isRefused) showLocked();
  else if (status === 404 && answer.detail) showUnknown(String(answer.detail));
  else showLost(status ? `The server answered ${status}` : "The server does not answer");
}

function showContact(contact, word, title) {
  document.body.dataset.contact = contact;
  setText($("contact"), word);
  $("lost").hidden = contact !== "lost";
  document.title = `${title} · Recloser`;
}

// An app that is being read too often gives an answer that is `age` seconds old.
function show(status, age) {
  const isFirst = !heard;
  heard = { status, at: performance.now() - age * 1000, date: new Date(Date.now() - age * 1000) };
  const breakers = new Map(status.breakers ? Object.entries(status.breakers) : [[status.name, status]]);
  const summary = headline([...breakers]);
  showContact("live", age > 1 ? `${countdown(age)} old` : "Live", summary);
  setText($("headline"), summary);
  setText($("coverage"), coverage(status, [...breakers.values()]));
  $("unshared").hidden = status.store.healthy;
  setText($("unshared"), `The ${status.store.kind} store cannot be used. Each worker decides alone, these figures are from whichever one answered, and an order reaches only one.`);
  // While the store is down, another worker's answer says nothing of whether an order still holds.
  if (announced && status.store.healthy && inForce(breakers.get(announced.name), announced.action) !== announced.inForce) $("result").hidden = true;
  showAccess(status);
  showRows(breakers, status.authorized);
  showUnguarded(status.unguarded, status.controls);
  const worst = [...rows.values()].find((row) => row.element === $("breakers").firstChild);
  if (isFirst && worst && (rows.size === 1 || worst.breaker.trouble)) worst.element.open = true;
}

function forget(why) {
  heard = null;
  showContact("locked", "Locked", why);
  setText($("headline"), why);
  setText($("coverage"), "");
  showResult("", true);
  showRows(new Map(), false);
  showUnguarded(undefined, false);
  $("order").close();
  $("order").firstElementChild.reset();
  for (const id of ["order-title", "order-error", "timeout-hint"]) setText($(id), "");
  document.querySelector("main").hidden = $("lock").hidden = $("unshared").hidden = $("result").hidden = true;
}

function showLocked() {
  forget("This status is private");
  setText($("why-token"), "Enter the app’s token to see its breakers.");
  if ($("unlock").hidden) askForToken();
  if (token) refuseToken();
}

function showUnknown(why) {
  forget(why);
  showContact("locked", "Not found", why);
  $("unlock").hidden = true;
}

function showLost(why) {
  showContact("lost", "No contact", "Lost contact");
  const age = heard ? ` What you see is from ${moment(heard.date)}.` : "";
  setText($("lost"), `Lost contact. ${why}; still trying.${age}`);
}

// The list

function showRows(breakers, authorized) {
  for (const [name, row] of rows) {
    if (!breakers.has(name)) {
      row.element.remove();
      rows.delete(name);
    }
  }
  for (const [name, breaker] of breakers) {
    if (!rows.has(name)) rows.set(name, new Row(name, askForOrder));
    rows.get(name).show(breaker, authorized);
  }
  const sorted = [...rows.values()].sort((a, b) => a.rank - b.rank || byName(a.name, b.name));
  arrange($("breakers"), sorted.map((row) => row.element));
  document.querySelector("main").hidden = false;
  applyFilter();
}

// An element that is moved loses focus, so the one that has it stays and the others go round it.
function arrange(list, elements) {
  elements.forEach((element, index) => {
    if (element.contains(document.activeElement)) {
      while (list.children[index] !== element) list.append(list.children[index]);
    } else if (list.children[index] !== element) {
      list.insertBefore(element, list.children[index] ?? null);
    }
  });
}

function applyFilter(typing) {
  const wanted = $("filter").value.trim().toLowerCase();
  for (const row of rows.values()) {
    if (row.filter(wanted) && typing) row.element.open = true;
  }
  const isEmpty = [...rows.values()].every((row) => row.element.hidden);
  showIncidents([...rows.values()].filter((row) => !row.element.hidden));
  $("tools").hidden = rows.size === 0;
  $("breakers").hidden = isEmpty;
  $("nothing").hidden = !isEmpty;
  setText($("nothing"), rows.size ? "No breaker has that name, state or tag, and no tripped key that you can see has that name." : "A breaker shows here as soon as the app registers it.");
}

// An address keeps its element and its place, so that its line can be selected and copied.
function showUnguarded(unguarded, hasToken) {
  $("unguarded").hidden = !unguarded;
  setText($("unguarded-summary"), unguarded ? unguardedSummary(unguarded, hasToken) : "");
  const listed = new Map((unguarded?.addresses ?? []).map((each) => [each.address, each]));
  for (const [address, item] of addressItems) {
    if (!listed.has(address)) {
      item.remove();
      addressItems.delete(address);
    }
  }
  for (const [address, each] of listed) {
    if (!addressItems.has(address)) {
      addressItems.set(address, $("addresses").appendChild($("address").content.firstElementChild.cloneNode(true)));
    }
    const [name, figures, line] = addressItems.get(address).children;
    setText(name, address);
    setText(figures, usage(each));
    setText(line, each.guard);
  }
}

function tick() {
  if (document.body.dataset.contact !== "live") return;
  for (const row of rows.values()) {
    if (row.breaker.trouble || row.breaker.override || row.breaker.configured) row.tick((performance.now() - heard.at) / 1000);
  }
}

// The token

function showAccess({ controls, authorized }) {
  $("lock").hidden = !controls;
  setText($("lock"), authorized ? "Lock" : "Unlock controls");
  setText($("why-token"), "The app’s token turns on the controls, and shows operations, hosts, errors’ text and families’ keys.");
  if (authorized || !controls) {
    $("unlock").hidden = true;
    $("token").value = "";
  } else if (token) {
    refuseToken();
  }
}

function askForToken() {
  $("unlock").hidden = false;
  $("token").focus();
}

function refuseToken() {
  token = "";
  $("unlock").hidden = false;
  setText($("token-error"), "The server refused that token.");
}

function useToken(given) {
  token = given;
  setText($("token-error"), "");
  poll();
}

// All that the token showed goes first, since the server may not be there to answer.
function lock() {
  token = "";
  forget("Locked");
  useToken("");
}

function toggleLock() {
  if (heard.status.authorized) lock();
  else if ($("unlock").hidden) askForToken();
  else $("unlock").hidden = true;
}

// Orders. The dialog names the breaker, since rows may move between a look and a click.

function askForOrder(name, action) {
  const [label, effect] = ORDERS[action];
  const { breaker } = rows.get(name);
  const outcome = breaker.shadow && action === "open" ? "Nothing will be rejected: the breaker is in shadow mode. It will only show as open." : effect;
  $("order").firstElementChild.reset();
  setText($("order-title"), `${label}: ${name}`);
  setText($("order-effect"), [outcome, ...warnings(breaker, action, heard.status)].join(" "));
  setText($("order-error"), "");
  setText($("confirm"), label);
  $("confirm").disabled = false;
  $("term").hidden = ["reset", "lift"].includes(action);
  setText($("term-hint"), `Such as 90s or 5m. Left empty, it holds ${action === "configure" ? "for an hour" : "until reset"}.`);
  $("new-settings").hidden = action !== "configure";
  setText($("timeout-hint"), timeoutHint(breaker));
  $("thread-warning").hidden = true;
  $("new-settings").oninput = () => {
    const isTimed = /\d/.test(typedSettings().call_timeout ?? "");
    $("thread-warning").hidden = !isTimed || Boolean(breaker.settings.call_timeout);
  };
  $("order").onsubmit = (event) => {
    event.preventDefault();
    const order = { action, reason: $("reason").value, duration: $("duration").value };
    if (action === "lift") Object.assign(order, { action: "configure", settings: {} });
    if (action === "configure") order.settings = typedSettings();
    if (action === "configure" && Object.keys(order.settings).length === 0) setText($("order-error"), "Give at least one setting.");
    else sendOrder(name, order);
  };
  $("order").showModal();
}

// The server checks names and values. A value may have a space in it, as in "2 s".
function typedSettings() {
  const pairs = $("others").value.replace(/\s*[=:]\s*/g, "=").split(/[,;]|\s+(?=[\w-]+=)/).filter((pair) => pair.trim());
  const settings = pairs.map((pair) => pair.match(/^([^=]*)=?(.*)$/).slice(1).map((part) => part.trim()));
  if ($("timeout").value.trim()) settings.push(["call_timeout", $("timeout").value]);
  return Object.fromEntries(settings);
}

// What an order of this kind has put in force, in a form that can be compared.
const inForce = (breaker, action) => (action === "configure" ? JSON.stringify(breaker?.configured?.settings) : breaker?.override);

function whatWasDone({ action, configured, override }) {
  if (action === "configure") return configured ? "was given new settings" : "went back to its own settings";
  return override ? `was forced ${override}` : "was reset";
}

async function sendOrder(name, order) {
  const url = heard.status.breakers ? `${ROUTE}/${encodeURIComponent(name)}` : ROUTE;
  const submit = $("order").onsubmit;
  $("confirm").disabled = true;
  const { status, answer, isRefused } = await ask(url, order).catch(() => ({ answer: {} }));
  if (!token) return; // locked meanwhile
  const isItsDialog = $("order").open && $("order").onsubmit === submit; // by now it may be another's
  if (isItsDialog) $("confirm").disabled = false;
  if ("shared" in answer) {
    if (isItsDialog) $("order").close();
    const isIdle = answer.shadow && answer.override === "open";
    const isEverywhere = answer.shared || answer.store.kind === "memory";
    showResult(`${name} ${whatWasDone(answer)} at ${moment(Date.now())}. ${answer.detail}`, !isIdle && isEverywhere);
    announced = { name, action: order.action, inForce: inForce(answer, order.action) };
  } else {
    const doubt = `${status ? `The server answered ${status}` : "No answer"}. The order may have been carried out: check the breaker.`;
    const problem = isRefused ? "The server refused the token." : sentence(String(answer.detail ?? doubt));
    if (isItsDialog) setText($("order-error"), problem);
    else showResult(`${name}: ${problem}`, false);
  }
  poll();
}

function showResult(text, isGood) {
  announced = null;
  setText($("result").firstChild, text);
  $("result").classList.toggle("bad", !isGood);
  $("result").hidden = false;
}

setText($("place"), location.host);
$("filter").addEventListener("input", applyFilter);
$("older").addEventListener("click", () => {
  incidentsShown += MORE_INCIDENTS;
  applyFilter();
});
$("lock").addEventListener("click", toggleLock);
$("cancel").addEventListener("click", () => $("order").close());
$("result").lastChild.addEventListener("click", () => ($("result").hidden = true));
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken($("token").value.trim());
});
document.addEventListener("visibilitychange", () => document.hidden || poll());
// The notices stay at the top of the window, and what has the focus must not be scrolled under them.
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingTop = `${$("notices").offsetHeight + 8}px`;
}).observe($("notices"));
setInterval(tick, TICK);
poll();
