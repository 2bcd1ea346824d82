// One breaker on the page. Its elements last, and change only where their text does, so that an
// update takes away neither focus nor a selection. Text is only ever set as text.

const PLOT = { width: 360, height: 40, gap: 2, least: 2 };
const PLOTTED = ["failure", "rejected", "success"]; // from the baseline up
const ORDERS = {
  open: ["Force open", "Every call is rejected, and the fallbacks answer."],
  close: ["Force closed", "Every call goes through, however many of them fail."],
  reset: ["Reset", "Lifts any override, closes the breaker and forgets its past failures."],
  configure: ["Change settings", "Every worker uses these in place of the app’s own. Calls that are already waiting are not cut short."],
  lift: ["Lift settings", "Every worker goes back to the app’s own settings."],
};

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function setAttribute(element, name, value) {
  if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
}

// Gives an element one child for each text, with the tags taken in turn.
function setChildren(element, tagNames, texts) {
  while (element.children.length > texts.length) element.lastChild.remove();
  const children = [...element.children];
  texts.forEach((text, index) => {
    const child = children[index] ?? element.appendChild(document.createElement(tagNames[index % tagNames.length]));
    setText(child, text);
  });
}

// Gives a list one child for each item, and lets `fill` bring each up to date.
function setItems(list, items, make, fill) {
  while (list.children.length > items.length) list.lastElementChild.remove();
  items.forEach((item, index) => fill(list.children[index] ?? list.appendChild(make()), item));
}

class Row {
  constructor(name, onOrder) {
    this.name = name;
    this.element = document.getElementById("row").content.firstElementChild.cloneNode(true);
    setText(this.part("name"), name);
    for (const button of this.part("controls").children) {
      setText(button, ORDERS[button.value][0]);
      button.addEventListener("click", () => onOrder(name, button.value));
    }
  }

  part(name) {
    return this.element.querySelector(`.${name}`);
  }

  show(breaker, authorized) {
    this.breaker = breaker;
    this.rank = rank(breaker);
    const [state, label] = badge(breaker);
    setAttribute(this.element, "data-state", state);
    setAttribute(this.element, "data-trouble", Boolean(breaker.trouble || breaker.override));
    setAttribute(this.element, "data-failing", isFailing(breaker));
    setText(this.part("state"), label);
    setText(this.part("story"), story(breaker));
    setText(this.part("running"), whole(breaker.in_flight));
    setText(this.part("rate"), percent(breaker.unanswered ?? null));
    setText(this.part("p50"), span(breaker.latency.p50));
    setText(this.part("p99"), span(breaker.latency.p99));
    setText(this.part("last-error"), [breaker.last_error, breaker.last_error_text].filter(Boolean).join(": "));
    setChildren(this.part("tags"), ["span"], tags(breaker));
    for (const [name, rows] of Object.entries({ changes, calls, settings })) {
      setChildren(this.part(name), ["dt", "dd"], rows(breaker).flat());
    }
    this.part("last-error").parentNode.hidden = !this.part("last-error").textContent;
    this.part("controls").hidden = !authorized;
    this.part("controls [value=lift]").hidden = !breaker.configured;
    this.showOperations(operations(breaker));
    this.plot(breaker.timeline);
    this.tick(0);
  }

  showOperations(listed) {
    this.part("operations").parentNode.hidden = listed.length === 0;
    setItems(this.part("operations tbody"), listed, () => document.createElement("tr"), (line, each) => {
      setAttribute(line, "data-failing", each.failing);
      const name = each.failing ? `${each.name} (failing)` : each.name;
      setChildren(line, ["td"], [name, whole(each.success), whole(each.failure), span(each.usual), span(each.longest)]);
    });
  }

  // A family that is found by a key shows only the keys that match. Says whether it was found so.
  filter(wanted) {
    const { state, trouble } = this.breaker;
    const labels = [STATES[state], badge(this.breaker)[1], trouble ?? "", ...tags(this.breaker)];
    const isNamed = this.name.toLowerCase().includes(wanted) || labels.some((label) => label.toLowerCase().startsWith(wanted));
    const keys = isNamed || this.breaker.family?.members ? members(this.breaker, isNamed ? "" : wanted) : [];
    setChildren(this.part("members"), ["dt", "dd"], keys.flat());
    this.part("members").parentNode.hidden = keys.length === 0;
    this.element.hidden = !isNamed && keys.length === 0;
    return !isNamed && keys.length > 0;
  }

  tick(elapsed) {
    setText(this.part("note"), note(this.breaker, elapsed));
    setText(this.part("configured"), configured(this.breaker, elapsed));
  }

  // Stacked bars. One failure among thousands of successes still gets a mark that can be seen.
  plot(timeline) {
    const totals = timeline.success.map((_, step) => PLOTTED.reduce((sum, outcome) => sum + timeline[outcome][step], 0));
    const peak = Math.max(...totals);
    const scale = (PLOT.height - 2 * PLOT.least) / peak;
    const pitch = PLOT.width / totals.length;
    const tops = totals.map(() => PLOT.height);
    const sums = PLOTTED.map((outcome) => {
      const bars = timeline[outcome].map((count, step) => {
        if (!count) return "";
        const height = Math.max(PLOT.least, count * scale);
        tops[step] -= height;
        return `M${step * pitch} ${tops[step].toFixed(1)}h${pitch - PLOT.gap}v${height.toFixed(1)}h${PLOT.gap - pitch}z`;
      });
      setAttribute(this.part(outcome), "d", bars.join(""));
      return `${outcome} ${whole(timeline[outcome].reduce((sum, count) => sum + count))}`;
    });
    setAttribute(this.part("plot svg"), "aria-label", `Recent calls: ${sums.join(", ")}`);
    setText(this.part("peak"), peak ? `peak ${short(peak / timeline.step)}/s` : "no recent calls");
    const minutes = (totals.length * timeline.step) / 60;
    setChildren(this.part("axis"), ["span"], [1, 2 / 3, 1 / 3, 0].map((ago) => (ago ? `−${short(minutes * ago)} min` : "now")));
  }
}
