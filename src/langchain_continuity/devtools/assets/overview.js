// The overview: a table of all threads, and the result of `tune` as a scatter plot.

// `key` names the column in a thread's `cells`, and in the URL's `sort` parameter.
const THREAD_COLUMNS = [
  { key: "name", label: "Thread" },
  { key: "calls", label: "Calls" },
  { key: "tokens", label: "Tokens sent" },
  { key: "peak", label: "Largest request" },
  { key: "cost", label: "Cost" },
  { key: "bill", label: "Against no middleware" },
  { key: "short", label: "Short calls", highlightsNonzero: true },
  { key: "compactions", label: "Compactions" },
  { key: "errors", label: "Errors", highlightsNonzero: true },
];

function createColumnHeader(column, sortKey, isDescending) {
  const isSorted = column.key === sortKey;
  // The first click sorts names in ascending order and numbers in descending order.
  const isNextDescending = isSorted ? !isDescending : column.key !== "name";
  const nextSort = isNextDescending ? `-${column.key}` : column.key;
  let arrow = "↕";
  if (isSorted) arrow = isDescending ? "↓" : "↑";
  function sortTable() {
    navigate({ sort: nextSort });
    // The table was rebuilt, which removed the focused button.
    getElement("thread-table").querySelector("[aria-sort] button").focus();
  }
  const arrowElement = createElement("span", "soft", `\u00a0${arrow}`);
  const cell = createElement("th", "", createButton("", sortTable, column.label, arrowElement));
  if (isSorted) cell.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  return cell;
}

function createThreadRow({ name, subagent, cells }) {
  const nameCell = createElement(
    "td",
    "",
    subagent && createElement("span", "soft", "↳ "),
    createButton("ref", () => navigate({ thread: name }), name),
  );
  const numberCells = THREAD_COLUMNS.slice(1).map(({ key, highlightsNonzero }) => {
    const [value, text] = cells[key];
    return createElement("td", highlightsNonzero && value ? "bad" : "", text);
  });
  return createElement("tr", "", nameCell, numberCells);
}

// `sort` is a column's key, prefixed with "-" for descending order.
function showThreadTable(sort) {
  const isDescending = sort.startsWith("-");
  const sortKey = isDescending ? sort.slice(1) : sort;
  const threads = [...data.threads];
  if (THREAD_COLUMNS.some((column) => column.key === sortKey)) {
    const collator = new Intl.Collator("en", { numeric: true });
    const compareThreads = (a, b) =>
      sortKey === "name"
        ? collator.compare(a.name, b.name)
        : a.cells[sortKey][0] - b.cells[sortKey][0];
    const sign = isDescending ? -1 : 1;
    threads.sort((a, b) => sign * compareThreads(a, b));
  }
  const headers = THREAD_COLUMNS.map((column) => createColumnHeader(column, sortKey, isDescending));
  setChildren(
    getElement("thread-table"),
    createElement("thead", "", createElement("tr", "", headers)),
    appendPaginated(createElement("tbody"), threads, createThreadRow),
  );
}

const SERIES_COLORS = ["#4b5a70", "#1f6fd6", "#d9822b", "#2f9e7d", "#b052b8", "#8c6d4f"];
const LABEL_CHARACTER_WIDTH = 6.6;

const formatTrialLabel = (point) =>
  point.fidelity == null ? point.name : `${point.name}, fidelity ${point.fidelity}`;

// Return evenly spaced round values from 0 to the first one above `maxValue`.
function computeTicks(maxValue) {
  const magnitude = 10 ** Math.floor(Math.log10(maxValue / 5));
  const interval = [1, 2, 5, 10].find((factor) => 6 * factor * magnitude >= maxValue) * magnitude;
  return Array.from(
    { length: Math.floor(maxValue / interval) + 2 },
    (_, index) => index * interval,
  );
}

function drawTuningChart(points, getColor) {
  const svg = setChildren(getElement("tuning-chart"));
  const appendShape = (tag, attributes, ...children) =>
    svg.appendChild(createSvgElement(tag, attributes, ...children));
  const width = Math.max(svg.parentNode.clientWidth, 280);
  const left = 46;
  const right = width - 20;
  const top = 26;
  const bottom = 340;
  const xTicks = computeTicks(Math.max(computeMax(points.map((point) => point.short_share)), 0.01));
  const yTicks = computeTicks(Math.max(computeMax(points.map((point) => point.bill)), 1));
  const scaleX = (missRate) => left + 14 + ((right - left - 14) * missRate) / xTicks.at(-1);
  const scaleY = (relativeCost) => bottom - ((bottom - top) * relativeCost) / yTicks.at(-1);
  svg.setAttribute("height", bottom + 38);

  for (const value of yTicks) {
    appendShape("line", {
      class: "grid",
      x1: left,
      x2: right,
      y1: scaleY(value),
      y2: scaleY(value),
    });
    appendShape(
      "text",
      { x: left - 6, y: scaleY(value) + 4, "text-anchor": "end" },
      formatPercent(value),
    );
  }
  const fractionDigits = xTicks[1] < 0.01 ? 1 : 0;
  for (const value of xTicks) {
    appendShape(
      "text",
      { x: scaleX(value), y: bottom + 15, "text-anchor": "middle" },
      formatPercent(value, 1, fractionDigits),
    );
  }
  appendShape("text", { class: "title", x: 0, y: 12 }, "Bill, against no middleware");
  appendShape(
    "text",
    { class: "title", x: right, y: bottom + 33, "text-anchor": "end" },
    "Short calls",
  );
  appendShape("text", { x: left + 14, y: bottom - 8 }, "↙ better");

  for (const budget of new Set(points.map((point) => point.budget))) {
    const curve = points
      .filter((point) => point.fidelity != null && point.budget === budget)
      .sort((a, b) => a.fidelity - b.fidelity);
    if (curve.length < 2) continue;
    const vertices = curve.map((point) => `${scaleX(point.short_share)},${scaleY(point.bill)}`);
    appendShape("polyline", {
      class: "curve",
      stroke: getColor(curve[0]),
      points: vertices.join(" "),
    });
  }

  // A label that would overlap a point or another label is omitted, unless its point is the
  // recommended one. The tooltip and the table have it.
  const occupiedBoxes = points.map((point) => ({
    x: scaleX(point.short_share) - 5,
    y: scaleY(point.bill),
    width: 10,
  }));
  function canPlaceLabel(box) {
    const isOverlapping = occupiedBoxes.some(
      (other) =>
        Math.abs(other.y - box.y) < 10 &&
        other.x < box.x + box.width &&
        box.x < other.x + other.width,
    );
    return box.x > left && box.x + box.width < width && !isOverlapping;
  }
  for (const point of points.toSorted((a, b) => b.recommended - a.recommended)) {
    const cx = scaleX(point.short_share);
    const cy = scaleY(point.bill);
    const color = getColor(point);
    const isWithinBudget = !point.over_budget && !point.refused;
    const [budget, bill, missRate] = point.cells;
    const tooltip = `${formatTrialLabel(point)}, budget ${budget || "none"}: bill ${bill}, short calls ${missRate}`;
    if (point.recommended) appendShape("circle", { class: "ring", cx, cy, r: 10, stroke: color });
    appendShape(
      "circle",
      {
        class: "point",
        cx,
        cy,
        r: 4.5,
        stroke: color,
        fill: isWithinBudget ? color : "transparent",
      },
      createSvgElement("title", {}, tooltip),
    );

    // The first point is the agent with no middleware.
    let label = point === points[0] ? point.name : formatCompactNumber(point.budget);
    if (point.recommended) label += ", recommended";
    const labelWidth = LABEL_CHARACTER_WIDTH * label.length;
    const offset = point.recommended ? 14 : 8;
    const positions = [
      [cx + offset, cy],
      [cx - offset - labelWidth, cy],
    ];
    if (point.recommended) {
      const centeredX = Math.max(left + 1, Math.min(cx - labelWidth / 2, width - labelWidth - 1));
      positions.push([centeredX, cy + 20], [centeredX, cy - 20]);
    }
    const boxes = positions.map(([x, y]) => ({ x, y, width: labelWidth }));
    const box = boxes.find(canPlaceLabel) ?? (point.recommended && boxes.at(-1));
    if (!box) continue;
    occupiedBoxes.push(box);
    appendShape(
      "text",
      { class: point.recommended ? "label title" : "label", x: box.x, y: box.y + 4 },
      label,
    );
  }
}

function showTuningResult(plot) {
  const { advice, code, notes } = plot;
  const points = plot.points.map((point, index) => ({ ...point, cells: plot.cells[index] }));
  const seriesNames = [...new Set(points.map((point) => point.name))];
  const getColor = ({ name }) => SERIES_COLORS[seriesNames.indexOf(name) % SERIES_COLORS.length];
  const createCells = (tag, ...values) => values.map((value) => createElement(tag, "", value));
  const createTrialRow = (point) =>
    createElement(
      "tr",
      point.recommended ? "recommended" : "",
      createCells(
        "td",
        createLegendEntry(formatTrialLabel(point), getColor(point)),
        ...point.cells,
      ),
    );
  const headers = createCells(
    "th",
    "Setting",
    "Budget",
    "Bill",
    "Short calls",
    "Over budget",
    "Refused",
  );
  setChildren(
    getElement("advice"),
    createElement("p", "", advice),
    code && createElement("pre", "", code),
  );
  setChildren(
    getElement("tuning-legend"),
    seriesNames.map((name) =>
      createElement("span", "", createLegendEntry(name, getColor({ name }))),
    ),
  );
  setChildren(
    getElement("trials"),
    createElement("thead", "", createElement("tr", "", headers)),
    createElement("tbody", "", points.map(createTrialRow)),
  );
  setChildren(
    getElement("tuning-notes"),
    createHint(
      "A hollow point has calls that were over its budget or refused. A line joins the fidelities of one budget. ",
      notes.join(" "),
    ),
    data.threads.length > 0 &&
      createHint(
        `The threads below were replayed with the ${code ? "recommended" : "closest"} setting.`,
      ),
  );
  drawTuningChart(points, getColor);
}
