// The chart of one thread: subplots that share an x axis of calls. Each series is a single SVG
// path, so the element count does not grow with the number of calls.

// All in pixels.
const CHART_MARGIN_LEFT = 112;
const CHART_MARGIN_RIGHT = 6;
const MAX_BAR_WIDTH = 56;
const LANE_HEIGHT = 14;
const MIN_TICK_SPACING = 45;

// Return the sections that occur in `calls`: the built-in ones in request order, then the others.
function listSections(calls) {
  const usedSections = new Set(calls.flatMap((call) => Object.keys(call.sections)));
  return [...new Set([...SECTION_COLORS.keys(), ...usedSections])].filter((section) =>
    usedSections.has(section),
  );
}

// The constructor draws the chart, from top to bottom.
class CallChart {
  #svg = setChildren(getElement("chart"));
  #width = Math.max(getElement("plot").clientWidth, 240);
  // The y coordinate of the bottom edge of what has been drawn.
  #bottom = 0;
  #calls;
  #columnWidth;
  #barGap;
  #cursor;

  constructor(thread) {
    this.#calls = thread.calls;
    const plotWidth = this.#width - CHART_MARGIN_LEFT - CHART_MARGIN_RIGHT;
    this.#columnWidth = Math.min(plotWidth / thread.calls.length, MAX_BAR_WIDTH);
    this.#barGap = this.#columnWidth > 5 ? Math.min(this.#columnWidth / 6, 6) : 0;
    this.#drawTokens();
    this.#drawLanes(thread);
    this.#drawCosts();
    this.#drawDurations();
    this.#drawXAxis();
    this.#cursor = this.#append("rect", {
      class: "cursor",
      y: 20,
      height: this.#bottom - 19,
      width: Math.max(this.#columnWidth, 2),
    });
    this.#svg.setAttribute("height", this.#bottom + 20);
    setChildren(
      getElement("legend"),
      listSections(thread.calls).map((section) =>
        createElement("span", "", createLegendEntry(section)),
      ),
    );
  }

  // Return the index of the call under the pointer. It may be out of range.
  getCallIndex(event) {
    const x = event.clientX - this.#svg.getBoundingClientRect().left;
    return Math.floor((x - CHART_MARGIN_LEFT) / this.#columnWidth);
  }

  moveCursor(callIndex) {
    this.#cursor.setAttribute("x", this.#scaleX(callIndex));
  }

  #scaleX(callIndex) {
    return CHART_MARGIN_LEFT + callIndex * this.#columnWidth;
  }

  #append(tag, attributes, ...children) {
    return this.#svg.appendChild(createSvgElement(tag, attributes, ...children));
  }

  // A call with an error has the value 0, and so no bar: it was not sent, or not answered.
  #getSeries(getValue) {
    return this.#calls.map((call) => (call.error ? 0 : (getValue(call) ?? 0)));
  }

  #drawGridLine(y) {
    this.#append("line", {
      class: "grid",
      x1: CHART_MARGIN_LEFT,
      x2: this.#width - CHART_MARGIN_RIGHT,
      y1: y,
      y2: y,
    });
  }

  #drawYLabel(y, text) {
    this.#append("text", { x: CHART_MARGIN_LEFT - 6, y, "text-anchor": "end" }, text);
  }

  // Draw the title and the y axis of a subplot, and return its y scale.
  #drawSubplot(title, height, maxValue, formatValue) {
    this.#append("text", { class: "title", x: CHART_MARGIN_LEFT, y: this.#bottom + 15 }, title);
    this.#bottom += 22 + height;
    const baseline = this.#bottom;
    const scaleY = (value) => baseline - (height * value) / (maxValue || 1);
    const ticks = height > 80 ? [0, maxValue / 2, maxValue] : [0, maxValue];
    for (const value of ticks) {
      this.#drawGridLine(scaleY(value));
      this.#drawYLabel(scaleY(value) + 4, value ? formatValue(value) : "0");
    }
    return scaleY;
  }

  // Return path data for bars from `lowerValues` (default 0) to `upperValues`.
  #buildBarPath(scaleY, upperValues, lowerValues = []) {
    const commands = upperValues.map((upper, callIndex) => {
      const lower = lowerValues[callIndex] ?? 0;
      if (upper <= lower) return "";
      const x = this.#scaleX(callIndex) + this.#barGap / 2;
      return `M${x} ${scaleY(lower)}V${scaleY(upper)}h${this.#columnWidth - this.#barGap}V${scaleY(lower)}z`;
    });
    return commands.join("");
  }

  // Return path data for a step line through `values`, with a gap at each 0.
  #buildStepPath(scaleY, values) {
    const commands = values.map((value, callIndex) => {
      if (!value) return "";
      const command = values[callIndex - 1] ? "L" : "M";
      return `${command}${this.#scaleX(callIndex)} ${scaleY(value)}h${this.#columnWidth}`;
    });
    return commands.join("");
  }

  #drawTokens() {
    const budgets = this.#calls.map((call) => call.budget);
    const peakTokens = computeMax(this.#getSeries((call) => call.tokens));
    const maxBudget = computeMax(budgets);
    // A budget far above every request would flatten the bars.
    const isBudgetVisible = maxBudget <= 4 * peakTokens;
    const title = `Tokens sent, against the budget of ${formatNumber(maxBudget)} (${isBudgetVisible ? "dashed" : "off the scale"})`;
    const maxValue = isBudgetVisible ? Math.max(peakTokens, maxBudget) : peakTokens;
    const scaleY = this.#drawSubplot(title, 120, maxValue, formatCompactNumber);
    let lowerValues = this.#calls.map(() => 0);
    for (const section of listSections(this.#calls)) {
      const sectionTokens = this.#getSeries((call) =>
        Object.hasOwn(call.sections, section) ? call.sections[section] : 0,
      );
      const upperValues = sectionTokens.map((tokens, callIndex) => lowerValues[callIndex] + tokens);
      this.#append("path", {
        d: this.#buildBarPath(scaleY, upperValues, lowerValues),
        fill: getSectionColor(section),
        "data-section": section,
      });
      lowerValues = upperValues;
    }
    if (isBudgetVisible)
      this.#append("path", { class: "budget", d: this.#buildStepPath(scaleY, budgets) });
  }

  // `rangesByClass` maps a CSS class to inclusive ranges of call indexes.
  #drawLane(label, rangesByClass) {
    this.#drawYLabel(this.#bottom + 10, label);
    this.#drawGridLine(this.#bottom + 6);
    for (const [className, ranges] of Object.entries(rangesByClass)) {
      const commands = ranges.map(([firstIndex, lastIndex]) => {
        const width = Math.max((lastIndex - firstIndex + 1) * this.#columnWidth - this.#barGap, 2);
        return `M${this.#scaleX(firstIndex) + this.#barGap / 2} ${this.#bottom + 1}h${width}v10h${-width}z`;
      });
      this.#append("path", { class: className, d: commands.join("") });
    }
    this.#bottom += LANE_HEIGHT;
  }

  #drawLanes(thread) {
    this.#bottom += 7;
    for (const { className, label, callIndexes } of thread.markers) {
      this.#drawLane(label, { [className]: callIndexes.map((index) => [index, index]) });
    }
    if (!search.pattern) return;
    const getRanges = (isSeen) =>
      search.spans
        .filter((span) => span.thread === thread.name && span.seen === isSeen)
        .map((span) => [span.first - 1, span.last - 1]);
    this.#drawLane("text searched for", { seen: getRanges(true), unseen: getRanges(false) });
  }

  #drawCosts() {
    const costs = this.#getSeries((call) => call.cost);
    const unmanagedCosts = this.#getSeries((call) => call.unmanaged_cost);
    const maxCost = Math.max(computeMax(costs), computeMax(unmanagedCosts));
    const scaleY = this.#drawSubplot(
      "Cost of each call (bars), and with no middleware (line)",
      46,
      maxCost,
      formatCompactNumber,
    );
    this.#append("path", { class: "cost", d: this.#buildBarPath(scaleY, costs) });
    this.#append("path", { class: "unmanaged", d: this.#buildStepPath(scaleY, unmanagedCosts) });
  }

  #drawDurations() {
    const modelDurations = this.#getSeries((call) => call.model_ms);
    const totalDurations = this.#getSeries(
      (call) => (call.model_ms ?? 0) + (call.overhead_ms ?? 0),
    );
    const scaleY = this.#drawSubplot(
      "Time in the model (grey) and in the library (blue)",
      20,
      computeMax(totalDurations),
      formatDuration,
    );
    this.#append("path", { class: "model", d: this.#buildBarPath(scaleY, modelDurations) });
    this.#append("path", {
      class: "library",
      d: this.#buildBarPath(scaleY, totalDurations, modelDurations),
    });
  }

  #drawXAxis() {
    const minInterval = MIN_TICK_SPACING / this.#columnWidth;
    const tickInterval =
      [1, 2, 5, 10, 20, 50, 100, 200, 500].find((interval) => interval >= minInterval) ??
      1000 * Math.ceil(minInterval / 1000);
    const y = this.#bottom + 15;
    this.#append("text", { x: CHART_MARGIN_LEFT - 24, y, "text-anchor": "end" }, "call");
    for (
      let callNumber = tickInterval;
      callNumber <= this.#calls.length;
      callNumber += tickInterval
    ) {
      const x = Math.min(this.#scaleX(callNumber - 0.5), this.#width - 16);
      this.#append("text", { x, y, "text-anchor": "middle" }, formatNumber(callNumber));
    }
  }
}

function showTooltip(event, thread, callIndex) {
  const tooltip = getElement("tip");
  const call = thread.calls[callIndex];
  tooltip.hidden = !call;
  if (!call) return;
  let outcome = formatCount(call.tokens, "token");
  if (call.refused) outcome = "refused";
  else if (call.error) outcome = "failed";
  const markers = thread.markers.filter((marker) => marker.callIndexes.includes(callIndex));
  setChildren(
    tooltip,
    createRow(createElement("b", "", `Call ${callIndex + 1}`), createElement("b", "", outcome)),
    createSectionRows(call),
    createRow("with no middleware", formatNumber(call.unmanaged_tokens), "soft"),
    !call.error && createRow("cost", formatNumber(call.cost), "soft"),
    markers.map((marker) => createElement("div", marker.className, marker.label)),
    call.missing_values
      ?.slice(0, 3)
      .map(({ value }) => createElement("div", "short", `lacked ${value.slice(0, 60)}`)),
  );
  const plot = getElement("plot");
  const pointerX = event.clientX - plot.getBoundingClientRect().left;
  tooltip.style.left = `${pointerX > plot.clientWidth / 2 ? pointerX - 226 : pointerX + 16}px`;
}
