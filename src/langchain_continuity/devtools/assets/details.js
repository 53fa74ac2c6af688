// The panels for the selected call: request, response, metrics, omitted items, facts and tools.

function showRequest(callView) {
  const { call, request } = callView;
  const panel = getElement("request");
  let title = "What the model saw";
  if (call.refused) title = "What did not fit";
  else if (call.error) title = "What was sent";
  if (!call.request) {
    setChildren(
      panel,
      createHeading(title),
      createHint(`${RECORDING_HINT}the text.`),
      createSectionRows(call),
    );
    return;
  }
  const firstMatch = request.find((message) => search.textMatches?.[message.textIndex]);
  const messageElements = request.map((message, index) => {
    const isCompactedHistory = message.section === "packet" && message.speaker !== "assistant";
    const isExpanded =
      index === request.length - 1 ||
      message.textIndex === firstMatch?.textIndex ||
      isCompactedHistory;
    return createMessageElement(callView, message, isExpanded);
  });
  setChildren(panel, createHeading(title), messageElements);
}

// Return one row for each section of `call`, with its token count.
function createSectionRows(call) {
  return Object.entries(call.sections).map(([section, tokens]) =>
    createRow(createLegendEntry(section), formatNumber(tokens)),
  );
}

function showResponse({ call }) {
  const unofferedNames = new Set(call.unoffered_calls);
  const text = data.texts[call.answer?.text];
  const toolCalls = call.answer?.calls ?? (call.tool_calls ?? []).map((name) => [name]);
  const renderToolCall = ([name, argumentsIndex]) => [
    createElement(
      "p",
      "",
      createElement("span", "soft", "Called "),
      createElement("b", "", name),
      unofferedNames.has(name) && createElement("span", "bad", " (not offered)"),
    ),
    argumentsIndex !== undefined &&
      createElement("pre", "", highlightMatches(data.texts[argumentsIndex])),
  ];
  const panel = getElement("answer");
  panel.hidden = Boolean(call.error);
  setChildren(
    panel,
    createHeading("What it answered"),
    text && createElement("pre", "", highlightMatches(text)),
    toolCalls.map(renderToolCall),
    call.answer && !text && toolCalls.length === 0 && createHint("Nothing."),
    !call.answer && createHint(`${RECORDING_HINT}the text and the arguments.`),
  );
}

function showMissingValues(callView) {
  const missingValues = callView.call.missing_values ?? [];
  function searchForValue(value) {
    navigate({ query: value, exact: true });
    scrollTo(0, 0);
  }
  function renderValue({ kind, value, ref }) {
    const code = createElement("code", "", value);
    if (kind === "recall_call") return createElement("p", "", code);
    return createElement(
      "p",
      "",
      `The ${kind} `,
      code,
      " from ",
      callView.createRefLink(ref),
      ". ",
      createButton("ref", () => searchForValue(value), "Trace it"),
    );
  }
  const description =
    missingValues[0]?.kind === "recall_call"
      ? "The model had to ask for what the request lacked:"
      : "The recorded answer used what the request no longer held:";
  const panel = getElement("lacked");
  panel.hidden = missingValues.length === 0;
  setChildren(
    panel,
    createHeading(createElement("span", "short", "Short call")),
    createHint(description),
    appendPaginated(createElement("div"), missingValues, renderValue, 5),
  );
}

function formatUsage(usage) {
  const cachedTokens = usage.input_token_details?.cache_read;
  const cachedSuffix = cachedTokens ? ` (${formatNumber(cachedTokens)} cached)` : "";
  return `${formatNumber(usage.input_tokens)} in${cachedSuffix}, ${formatNumber(usage.output_tokens)} out`;
}

function showMetrics({ call, callIndex }) {
  const tokenText = `${call.exact ? "" : "about "}${formatNumber(call.tokens)} of ${formatNumber(call.budget)}`;
  const reusedTokens = call.reused_tokens ?? 0;
  setChildren(
    getElement("figures"),
    createHeading(
      `Call ${callIndex + 1}`,
      call.model && createElement("span", "soft", ` to ${call.model}`),
    ),
    call.error &&
      createElement(
        "p",
        "bad",
        createElement("b", "", call.refused ? "Refused, and not sent. " : "Failed. "),
        call.error,
      ),
    createRow("Tokens", `${tokenText}; ${formatNumber(call.unmanaged_tokens)} with no middleware`),
    !call.error && [
      createRow(
        "Cost",
        `${formatNumber(call.cost)}; ${formatNumber(call.unmanaged_cost)} with no middleware`,
      ),
      createRow(
        "Reusable from cache",
        `${formatNumber(reusedTokens)} (${formatPercent(reusedTokens, call.tokens)})`,
      ),
    ],
    call.usage && createRow("Provider's count", formatUsage(call.usage)),
    createRow(
      "Time",
      `model ${formatDuration(call.model_ms)}, library ${formatDuration(call.overhead_ms)}`,
    ),
    (call.events ?? []).map((event) => createHint(event)),
  );
}

function showOmittedItems(callView) {
  function renderItem(item) {
    const isMessageRange = item.first > 0;
    return createElement(
      "div",
      "",
      createRow(isMessageRange ? callView.linkRefs(item.ref) : item.ref, item.reason),
      isMessageRange && item.status === "excluded" && createOmittedMessageList(callView, item),
    );
  }
  const items = callView.omittedItems;
  setChildren(
    getElement("left-out"),
    createHeading("Left out, and why"),
    items.length > 0
      ? appendPaginated(createElement("div"), items, renderItem, 30)
      : createHint("Nothing."),
  );
}

function renderFactState(callView, state) {
  const refsBySource = new Map(Object.entries(state.refs ?? {}));
  const formatValue = (fact) =>
    typeof fact.value === "string" ? fact.value : JSON.stringify(fact.value);
  const renderOrigin = (fact) => [
    ` (${fact.origin}`,
    refsBySource.has(fact.source) && [", ", callView.createRefLink(refsBySource.get(fact.source))],
    fact.version != null && `, version ${fact.version}`,
    ")",
  ];
  const renderStatus = (status) =>
    status !== "fact" && [" ", createChip(status, status === "pending" ? "warn" : "good")];
  const renderRelatedFacts = (facts, relation) =>
    (facts ?? []).map((fact) =>
      createElement(
        "div",
        "soft",
        `${relation} ${formatValue(fact) ?? ""}`,
        renderStatus(fact.status),
        renderOrigin(fact),
      ),
    );
  const currentValue = formatValue(state.current);
  return createElement(
    "div",
    "fact",
    createElement("b", "", state.key),
    currentValue && `: ${currentValue}`,
    renderStatus(state.status),
    state.expired && renderStatus("expired"),
    renderOrigin(state.current),
    renderRelatedFacts(state.conflicts, "conflicts with"),
    renderRelatedFacts(state.replaced, "replaced"),
    renderRelatedFacts(state.outranked, "outranks"),
  );
}

function showFacts(callView) {
  const serializedStates = getTexts(callView.thread, callView.call, "facts");
  const renderState = (json) => renderFactState(callView, JSON.parse(json));
  const panel = getElement("facts");
  panel.hidden = serializedStates.length === 0;
  setChildren(
    panel,
    createHeading("Facts"),
    appendPaginated(createElement("div"), serializedStates, renderState, 30),
  );
}

function showTools({ thread, call, omittedItems }) {
  const offeredNames = getTexts(thread, call, "tools");
  const withheldNames = getTexts(thread, call, "withheld");
  const renderNames = (names) =>
    appendPaginated(createElement("div"), names, (name) => createChip(highlightMatches(name)));
  setChildren(
    getElement("tools"),
    createHeading("Tools"),
    createElement(
      "div",
      "offered",
      createHint(`Offered: ${formatNumber(offeredNames.length)}`),
      renderNames(offeredNames),
    ),
    withheldNames.length > 0 &&
      createDisclosure(
        "withheld",
        `Withheld: ${formatNumber(withheldNames.length)}`,
        () => renderNames(withheldNames),
        withheldNames.length <= 12,
      ),
    !call.request &&
      omittedItems.some((item) => item.section === "tools") &&
      createHint(`${RECORDING_HINT}the names of those withheld.`),
  );
}

function showCall(thread, callIndex) {
  const callView = new CallView(thread, callIndex);
  showRequest(callView);
  showResponse(callView);
  showMissingValues(callView);
  showMetrics(callView);
  showChanges(callView);
  showOmittedItems(callView);
  showFacts(callView);
  showTools(callView);
  scrollToMatches(getElement("call"));
}
