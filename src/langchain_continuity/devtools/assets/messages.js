// Renders messages, links the refs in library-generated text, and shows a ref's source dialog.

// The sections that the library generates. In any other section, text such as "m3" is not a ref.
const GENERATED_SECTIONS = new Set(["packet", "pinned", "recalled", "facts"]);
const LEADING_REFS_PATTERN =
  /^((?:<continuity>)?(?:[0-9]+ earlier, )?)(m[0-9]+(?:(?:-|,? )m[0-9]+)*)(?=:| \S)/;
// Matches the source that starts an item, as in "m3 user: " or "m5, m7: ".
const ITEM_SOURCE_PATTERN = /^[^\n]*?:(?: |$)/m;
const CALL_RESULT_SEPARATOR = ") →";

// Split a generated message into lines. Each has `refs`, the refs that it starts with, and
// `itemRefs`, the refs of the item that it is part of. Only refs at the start of an unquoted line
// count: quoted lines start with "|" or are inside a code fence.
function parseLines({ text, section }, callView) {
  const lines = text.split("\n");
  let openFence = "";
  let itemRefs = "";
  return lines.map((line, lineIndex) => {
    const match = openFence ? null : LEADING_REFS_PATTERN.exec(line);
    const linePrefix = match?.[1] ?? "";
    let refs = match?.[2] ?? "";
    if (section === "pinned") {
      // A pin's name also starts a line, so a ref counts only if its speaker follows it.
      const speaker = callView.getOriginal(refs)?.speaker.replace(/^tool /, "");
      if (!line.includes(`${speaker}:`)) refs = "";
    }
    if (openFence) {
      if (line.replace("</continuity>", "") === openFence) openFence = "";
    } else if (/^`{3,}$/.test(line)) {
      openFence = line;
    } else {
      const continuesItem = /^[|[]/.test(line) || /^(```|\|)/.test(lines[lineIndex + 1] ?? "");
      if (refs || !continuesItem) itemRefs = refs;
    }
    return { line, linePrefix, refs, itemRefs };
  });
}

// Split an item of the form "name(arguments) → result" into the call and the rest. Any other item
// has only `content`.
function splitItem(item, speaker) {
  const isAction = speaker.startsWith("tool ") && item.startsWith(`${speaker.slice(5)}(`);
  const separatorIndex = isAction ? item.indexOf(CALL_RESULT_SEPARATOR) : -1;
  if (separatorIndex < 0) return { call: "", content: item };
  return {
    call: item.slice(0, separatorIndex + 1),
    content: item.slice(separatorIndex + CALL_RESULT_SEPARATOR.length).trim(),
  };
}

// One call of a thread, with its pool rows decoded.
class CallView {
  #originalRows;
  #itemsByRef;

  constructor(thread, callIndex) {
    this.thread = thread;
    this.callIndex = callIndex;
    this.call = thread.calls[callIndex];
    this.request = getRows(thread, this.call, "request").map(
      ([ref, section, speaker, textIndex], index) => ({
        ref,
        speaker,
        textIndex,
        section: index === this.call.current_request_index ? "request" : section,
        text: data.texts[textIndex],
      }),
    );
    this.omittedItems = getOmittedItems(thread, this.call);
    this.#originalRows = getRows(thread, this.call, "originals");
  }

  // Return the transcript message with this `ref`, or undefined.
  getOriginal(ref) {
    const [, speaker, textIndex] = this.#originalRows[parseRef(ref) - 1] ?? [];
    return speaker ? { speaker, textIndex, text: data.texts[textIndex] } : undefined;
  }

  // Return the generated text that quotes the message `ref`, or undefined if it quotes nothing.
  getExcerpts(ref) {
    this.#itemsByRef ??= this.#indexItems();
    const getItems = (itemRef) => this.#itemsByRef.get(itemRef) ?? [];
    const { speaker, text } = this.getOriginal(ref);
    const excerpts = getItems(ref).map((item) => splitItem(item, speaker).content);
    // A tool call is rendered in the item of its result, which follows the call's message.
    for (let number = parseRef(ref) + 1; speaker === "assistant"; number++) {
      const resultSpeaker = this.getOriginal(`m${number}`)?.speaker;
      if (!resultSpeaker?.startsWith("tool ")) break;
      excerpts.push(...getItems(`m${number}`).map((item) => splitItem(item, resultSpeaker).call));
    }
    // An item may have only a marker for a message, such as "…".
    const quotesText = (excerpt) =>
      excerpt.match(/[\p{L}\p{N}]+/gu)?.some((word) => text.includes(word));
    return excerpts.filter(quotesText).join("\n") || undefined;
  }

  // Return the items of the generated messages, without their sources, by each ref that they cite.
  #indexItems() {
    const items = [];
    const generatedMessages = this.request.filter((message) =>
      GENERATED_SECTIONS.has(message.section),
    );
    for (const { line, refs, itemRefs } of generatedMessages.flatMap((message) =>
      parseLines(message, this),
    )) {
      if (refs) items.push({ refs, lines: [] });
      if (itemRefs) items.at(-1).lines.push(line);
    }
    const itemsByRef = new Map();
    for (const { refs, lines } of items) {
      // A range such as m3-m9 quotes no single message, and a notice has no source.
      if (refs.includes("-") || !ITEM_SOURCE_PATTERN.test(lines[0])) continue;
      const text = lines
        .join("\n")
        .replace(ITEM_SOURCE_PATTERN, "")
        .replace(/<\/continuity>$/, "");
      for (const ref of refs.split(/,? /))
        itemsByRef.set(ref, [...(itemsByRef.get(ref) ?? []), text]);
    }
    return itemsByRef;
  }

  // Return a button that opens the source dialog, or `ref` as text if no message has that ref.
  createRefLink(ref) {
    return this.getOriginal(ref)
      ? createButton("ref", () => showSourceDialog(this, ref), ref)
      : ref;
  }

  // Return nodes for a text such as "m3-m9, m12", with each ref linked.
  linkRefs(refs) {
    return refs
      .split(/(m[0-9]+)/)
      .map((segment, index) => (index % 2 ? this.createRefLink(segment) : segment));
  }

  // Return nodes for a generated message, with its refs linked and search matches highlighted.
  renderGeneratedMessage(message) {
    // Text at the even indexes, refs at the odd ones.
    const segments = [""];
    for (const [lineIndex, { line, linePrefix, refs }] of parseLines(message, this).entries()) {
      if (lineIndex > 0) segments[segments.length - 1] += "\n";
      segments[segments.length - 1] += refs ? linePrefix : line;
      if (refs) segments.push(refs, line.slice(linePrefix.length + refs.length));
    }
    return segments.map((segment, index) =>
      index % 2 ? this.linkRefs(segment) : highlightMatches(segment),
    );
  }
}

// Return nodes for `text`, with the first matches of the current search in <mark> elements.
function highlightMatches(text) {
  if (!search.pattern) return [text];
  const nodes = [];
  let offset = 0;
  for (const match of text.matchAll(new RegExp(search.pattern, `g${search.pattern.flags}`))) {
    nodes.push(text.slice(offset, match.index), createElement("mark", "", match[0]));
    offset = match.index + match[0].length;
    if (nodes.length > 2 * PAGE_SIZE) break;
  }
  return [nodes, text.slice(offset)];
}

function formatTextLength(textIndex) {
  const untruncatedLength = data.untruncated_lengths[textIndex];
  if (untruncatedLength)
    return `the first ${formatNumber(data.limits.text)} of ${formatNumber(untruncatedLength)} characters`;
  return formatCount([...data.texts[textIndex]].length, "character");
}

// Return the omitted item whose range includes `ref`, or undefined.
function findOmittedItem(omittedItems, ref) {
  const messageNumber = parseRef(ref);
  return omittedItems.find(({ first, last }) => first <= messageNumber && messageNumber <= last);
}

function showSourceDialog(callView, ref) {
  const original = callView.getOriginal(ref);
  const sentText =
    callView.request.find((message) => message.ref === ref)?.text ?? callView.getExcerpts(ref);
  const isVerbatim = sentText === original.text;
  const omittedItem = findOmittedItem(callView.omittedItems, ref);
  const callLabel = `call ${callView.callIndex + 1}`;
  setChildren(getElement("source-title"), `${ref} (${original.speaker})`);
  setChildren(
    getElement("original"),
    createElement("h3", "", `The original: ${formatTextLength(original.textIndex)}`),
    isVerbatim && createHint(`The request of ${callLabel} holds it whole.`),
    createElement("pre", "", highlightMatches(original.text)),
  );
  getElement("as-seen").hidden = isVerbatim;
  setChildren(
    getElement("as-seen"),
    createElement(
      "h3",
      "",
      `In the request of ${callLabel}`,
      omittedItem && `: ${omittedItem.reason}`,
    ),
    sentText === undefined
      ? createHint("Nothing of it.")
      : createElement("pre", "", highlightMatches(sentText)),
  );
  getElement("source").showModal();
  scrollToMatches(getElement("source"));
}

const createPreview = (text) =>
  createElement("span", "preview soft", text.trim().slice(0, 200) || "(no text)");

function createMessageElement(callView, message, isExpanded) {
  const { ref, speaker, section, text, textIndex } = message;
  const trimReason = callView.omittedItems.find(
    (item) => item.status === "trimmed" && item.ref === ref,
  )?.reason;
  const summary = [
    createElement("b", "", ref ? `${ref} ${speaker}` : section),
    search.textMatches?.[textIndex] && createElement("mark", "", "match"),
    trimReason && createElement("span", "warn", trimReason),
    createPreview(text),
  ];
  const renderContent = () =>
    createElement(
      "div",
      "",
      trimReason &&
        callView.getOriginal(ref) &&
        createHint("The original is ", callView.createRefLink(ref), "."),
      createElement(
        "pre",
        "",
        GENERATED_SECTIONS.has(section)
          ? callView.renderGeneratedMessage(message)
          : highlightMatches(text),
      ),
    );
  const element = createDisclosure("message", summary, renderContent, isExpanded);
  element.style.borderLeftColor = getSectionColor(section);
  return element;
}

// Return the label for how much of `text` is in `excerpts`.
function describeExcerptCoverage(text, excerpts) {
  if (!excerpts) return "not shown";
  const normalizeText = (value) => value.replaceAll("\n| ", " ").replace(/\s+/g, " ").trim();
  const isComplete =
    excerpts.length >= text.trim().length && normalizeText(excerpts).includes(normalizeText(text));
  return isComplete ? "quoted whole" : "quoted in part";
}

// Return a list of the messages numbered `first` to `last`, which the request omits.
function createOmittedMessageList(callView, { first, last }) {
  const refs = Array.from({ length: last - first + 1 }, (_, offset) => `m${first + offset}`).filter(
    (ref) => callView.getOriginal(ref),
  );
  if (refs.length === 0) return null;
  function renderMessage(ref) {
    const { speaker, text } = callView.getOriginal(ref);
    const excerpts = callView.getExcerpts(ref);
    return createElement(
      "div",
      "folded",
      callView.createRefLink(ref),
      createElement("b", "", speaker),
      createPreview(text),
      createElement("span", excerpts ? "good" : "soft", describeExcerptCoverage(text, excerpts)),
    );
  }
  return createDisclosure("range", `List the ${formatCount(refs.length, "message")}`, () =>
    appendPaginated(createElement("div", "list"), refs, renderMessage),
  );
}
