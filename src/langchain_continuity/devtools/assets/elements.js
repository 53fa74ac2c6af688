"use strict";
// The page data, formatters and element factories. Every element is created here, and a string
// child always becomes a text node, so recorded text is never parsed as HTML.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const PAGE_SIZE = 200;
const RECORDING_HINT = "Pass record_requests=True to see ";

// Return the rows that `call` references in one pool. page_data.py describes the pools.
function getRows(thread, call, poolName) {
  const ranges = call[poolName] ?? [];
  return ranges.flatMap(([start, end]) => thread.pools[poolName].slice(start, end));
}

// Return the texts that `call` references in a pool whose rows are text indexes.
function getTexts(thread, call, poolName) {
  return getRows(thread, call, poolName).map((textIndex) => data.texts[textIndex]);
}

// Return the report items of `call` that were omitted or truncated.
function getOmittedItems(thread, call) {
  thread.omittedItems ??= (thread.pools.omitted ?? []).map(
    ([ref, section, status, reason, , first, last]) => ({
      ref,
      section,
      status,
      reason,
      first,
      last,
    }),
  );
  return (call.omitted ?? []).flatMap(([start, end]) => thread.omittedItems.slice(start, end));
}

// Return the 1-based message number of a ref such as "m7".
const parseRef = (ref) => Number(ref.slice(1));

// Replace the children of `node`. Nested arrays are flattened and falsy values are skipped.
function setChildren(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child);
  }
  return node;
}

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  return setChildren(node, children);
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS(getElement("chart").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return setChildren(node, children);
}

function createButton(className, onClick, ...children) {
  const button = createElement("button", className, children);
  button.onclick = onClick;
  return button;
}

// Append the first `pageSize` of `values` to `container`, with a button that appends the next page.
function appendPaginated(container, values, renderValue, pageSize = PAGE_SIZE) {
  let renderedCount = 0;
  const moreButton = createButton("more", appendPage);
  function appendPage() {
    moreButton.remove();
    container.append(...values.slice(renderedCount, renderedCount + pageSize).map(renderValue));
    renderedCount += pageSize;
    if (renderedCount < values.length) {
      container.append(
        setChildren(moreButton, `Show more (${formatNumber(values.length - renderedCount)} left)`),
      );
    }
  }
  appendPage();
  return container;
}

// Scroll each <pre> element in `container` to its first search match, without moving the page.
function scrollToMatches(container) {
  for (const block of container.querySelectorAll("pre:has(mark)")) {
    const matchTop = block.querySelector("mark").getBoundingClientRect().top;
    block.scrollTop += matchTop - block.getBoundingClientRect().top - block.clientHeight / 2;
  }
}

// Return a <details> element that calls `renderContent` when it is first opened.
function createDisclosure(className, summary, renderContent, isOpen = false) {
  const details = createElement("details", className, createElement("summary", "", summary));
  function appendContent() {
    if (details.children.length === 1) {
      details.append(renderContent());
      scrollToMatches(details);
    }
  }
  details.ontoggle = appendContent;
  if (isOpen) {
    details.open = true;
    appendContent();
  }
  return details;
}

const createRow = (label, value, className = "") =>
  createElement(
    "div",
    `row ${className}`,
    createElement("span", "", label),
    createElement("span", "", value),
  );
const createHeading = (...children) => createElement("h2", "", children);
const createHint = (...children) => createElement("p", "soft", children);
const createChip = (text, className = "") => createElement("span", `chip ${className}`, text);

const GROUPED_FORMAT = new Intl.NumberFormat("en");
const COMPACT_FORMAT = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
const formatNumber = (value) => GROUPED_FORMAT.format(Math.round(value ?? 0));
const formatCompactNumber = (value) => COMPACT_FORMAT.format(value);
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (value, total = 1, fractionDigits = 0) =>
  `${((100 * value) / (total || 1)).toFixed(fractionDigits)}%`;

function formatDuration(milliseconds = 0) {
  if (milliseconds >= 1000) return `${(milliseconds / 1000).toFixed(1)} s`;
  return `${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`;
}

const computeSum = (values) => values.reduce((total, value) => total + value, 0);
const computeMax = (values) => values.reduce((maximum, value) => Math.max(maximum, value ?? 0), 0);

// In request order, which is also the stacking order of the chart's bars.
const SECTION_COLORS = new Map(
  Object.entries({
    tools: "#8d99ab",
    system: "#4b5a70",
    pinned: "#8c6d4f",
    packet: "#8a63d2",
    history: "#5b9bd9",
    results: "#3fae8f",
    facts: "#c0c94a",
    memories: "#e58fb8",
    documents: "#4cc3d6",
    recalled: "#edb24a",
    request: "#e2673f",
  }),
);
const getSectionColor = (section) => SECTION_COLORS.get(section) ?? "#b0a8a0";

// Return a color swatch followed by `label`.
function createLegendEntry(label, color = getSectionColor(label)) {
  const swatch = createElement("span", "swatch");
  swatch.style.background = color;
  return [swatch, label];
}
