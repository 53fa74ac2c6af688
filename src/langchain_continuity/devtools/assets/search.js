// Looks a query up in the index that search_index.py computed, and shows the result.

// The current search. `textMatches[i]` is whether `data.texts[i]` matches `pattern`.
const search = { query: "", isExact: false, pattern: null, textMatches: null, spans: [] };

// Return the patterns for `query`, of which the first that matches any text applies.
function compileQuery(query, isExact) {
  if (isExact) return [new RegExp(data.value_patterns[query], "u")];
  const { whitespace, characters, word_start, word_end } = data.query_syntax;
  const escapeCodeUnit = (unit) => `\\\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  // `characters` has all of ASCII. Any other character also matches its JSON escape.
  const getPattern = (character) =>
    characters[character] ?? `(?:${character}|${character.replace(/./gs, escapeCodeUnit)})`;
  const words = query.split(new RegExp(whitespace)).filter(Boolean);
  const source = [...words.join(" ")].map(getPattern).join("");
  if (!source) return [];
  return [word_start + source + word_end, source].map((variant) => new RegExp(variant, "iu"));
}

// Return one span for each run of calls on which the same outcome takes precedence.
function buildSpans(thread, textMatches, query) {
  const outcomeIndexes = thread.calls.map(() => null);
  for (const [textIndex, first, last, outcomeIndex] of thread.appearances) {
    if (textIndex === null || textMatches[textIndex])
      outcomeIndexes.fill(outcomeIndex, first - 1, last);
  }
  const spans = [];
  for (const [callIndex, outcomeIndex] of outcomeIndexes.entries()) {
    if (outcomeIndex === null) continue;
    if (outcomeIndex !== outcomeIndexes[callIndex - 1]) {
      const [seen, ...stringIndexes] = data.outcomes[outcomeIndex];
      const [where, why, keep, ...codeParts] = stringIndexes.map((index) => data.strings[index]);
      const code = codeParts.join(JSON.stringify(query));
      spans.push({ thread: thread.name, first: callIndex + 1, seen, where, why, keep, code });
    }
    spans.at(-1).last = callIndex + 1;
  }
  return spans;
}

function runSearch(query, isExact) {
  Object.assign(search, { query, isExact, pattern: null, textMatches: null, spans: [] });
  for (const pattern of compileQuery(query, isExact)) {
    search.pattern = pattern;
    search.textMatches = data.texts.map((text) => pattern.test(text));
    if (search.textMatches.includes(true)) break;
  }
  if (search.pattern)
    search.spans = data.threads.flatMap((thread) => buildSpans(thread, search.textMatches, query));
}

// Select the first call of `span`, and scroll to the text if that call shows it.
function openSpan(span) {
  navigate({ thread: span.thread, call: span.first });
  getElement("call").querySelector("pre mark")?.scrollIntoView({ block: "nearest" });
}

// Return nodes for `span.where`, with its ref linked to the source dialog.
function renderSpanLocation(span) {
  const ref = /^m[0-9]+(?= \()/.exec(span.where)?.[0];
  if (!ref) return span.where;
  const callView = new CallView(threadsByName.get(span.thread), span.first - 1);
  return [callView.createRefLink(ref), span.where.slice(ref.length)];
}

// `shownAdvice` is shared by the rows, so that each advice text is shown only once.
function createSpanRow(span, showsThreadName, shownAdvice) {
  const callRange =
    span.first === span.last ? `Call ${span.first}` : `Calls ${span.first}-${span.last}`;
  const label = showsThreadName ? `${span.thread}, ${callRange.toLowerCase()}` : callRange;
  const advice = span.keep + span.code;
  const adviceElement =
    advice &&
    !shownAdvice.has(advice) &&
    createElement(
      "p",
      "keep",
      createElement("b", "", "To keep it: "),
      span.keep,
      " ",
      span.code && createElement("code", "", span.code),
    );
  shownAdvice.add(advice);
  return createElement(
    "div",
    "span",
    createButton("ref calls", () => openSpan(span), label),
    createElement("b", span.seen ? "good" : "bad", span.seen ? "Seen" : "Not seen"),
    createElement(
      "div",
      "",
      span.seen ? "in " : "from ",
      createElement("span", "where", renderSpanLocation(span)),
      !span.seen && [". ", createElement("span", "why", span.why), adviceElement],
    ),
  );
}

// Return the heading for `spans`. `thread` is undefined in the overview.
function summarizeSpans(spans, thread) {
  const hasRecordedRequests = data.threads.some(({ calls }) => calls.some((call) => call.request));
  if (!hasRecordedRequests) return `${RECORDING_HINT}and search the text.`;
  if (spans.length === 0)
    return `No recorded call or message ${thread ? "of this thread " : ""}holds this text.`;
  const countCalls = (isSeen) =>
    computeSum(
      spans.filter((span) => span.seen === isSeen).map((span) => span.last - span.first + 1),
    );
  const seenCount = countCalls(true);
  if (seenCount === 0) return "The model could not see it on any call here.";
  const unseenCount = countCalls(false);
  const unseenClause = unseenCount ? `could not on ${formatNumber(unseenCount)}` : "it never left";
  const summary = `The model could see it on ${formatCount(seenCount, "call")}, and ${unseenClause}.`;
  const firstRemoval = spans.find((span, index) => !span.seen && spans[index - 1]?.seen);
  return thread && firstRemoval
    ? `${summary} It first left on call ${firstRemoval.first}.`
    : summary;
}

function showSearchResults(thread) {
  const panel = getElement("results");
  panel.hidden = !search.pattern;
  if (panel.hidden) return;
  const isDisplayed = (span) => !thread || span.thread === thread.name;
  const spans = search.spans.filter(isDisplayed);
  const otherThreadNames = new Set(
    search.spans.filter((span) => !isDisplayed(span)).map((span) => span.thread),
  );
  const truncatedCount = Object.keys(data.untruncated_lengths).length;
  const shownAdvice = new Set();
  setChildren(
    panel,
    createHeading(summarizeSpans(spans, thread)),
    appendPaginated(
      createElement("div", "list"),
      spans,
      (span) => createSpanRow(span, !thread, shownAdvice),
      30,
    ),
    search.isExact && createHint("This is the exact value that the short call lacked."),
    otherThreadNames.size > 0 &&
      createHint(
        createButton(
          "ref",
          () => navigate({ thread: null }),
          `It is also in ${formatCount(otherThreadNames.size, "other thread")}.`,
        ),
      ),
    truncatedCount > 0 &&
      createHint(
        `Only the first ${formatNumber(data.limits.text)} characters of ${formatCount(truncatedCount, "longer message")} were searched.`,
      ),
  );
}
