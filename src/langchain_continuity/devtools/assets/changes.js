// The difference from the previous request, shown when it invalidated the prompt cache.

// Both in characters.
const DIFF_CONTEXT_LENGTH = 60;
const MAX_DIFF_LENGTH = 600;

// Return the span in which `oldText` and `newText` differ, with context on each side.
function createTextDiff(oldText, newText) {
  const minLength = Math.min(oldText.length, newText.length);
  let prefixLength = 0;
  while (prefixLength < minLength && oldText[prefixLength] === newText[prefixLength])
    prefixLength++;
  let suffixLength = 0;
  while (
    suffixLength < minLength - prefixLength &&
    oldText.at(-1 - suffixLength) === newText.at(-1 - suffixLength)
  ) {
    suffixLength++;
  }
  function extractChange(text) {
    const change = text.slice(prefixLength, text.length - suffixLength);
    return change.length > MAX_DIFF_LENGTH ? `${change.slice(0, MAX_DIFF_LENGTH)}…` : change;
  }
  return createElement(
    "pre",
    "",
    prefixLength > DIFF_CONTEXT_LENGTH && "…",
    oldText.slice(Math.max(prefixLength - DIFF_CONTEXT_LENGTH, 0), prefixLength),
    createElement("del", "", extractChange(oldText)),
    createElement("ins", "", extractChange(newText)),
    newText.slice(newText.length - suffixLength).slice(0, DIFF_CONTEXT_LENGTH),
    suffixLength > DIFF_CONTEXT_LENGTH && "…",
  );
}

// Return nodes that list `messages` by ref range or by section, as in "m1-m9, packet".
function renderMessageNames(callView, messages) {
  const groups = [];
  for (const { ref, section } of messages) {
    const lastGroup = groups.at(-1);
    if (ref && lastGroup?.lastRef && parseRef(ref) === parseRef(lastGroup.lastRef) + 1) {
      lastGroup.lastRef = ref;
    } else if (ref) {
      groups.push({ firstRef: ref, lastRef: ref });
    } else if (lastGroup?.section !== section) {
      groups.push({ section });
    }
  }
  return groups.map(({ firstRef, lastRef, section }, index) => {
    const refs = firstRef === lastRef ? firstRef : `${firstRef}-${lastRef}`;
    return [index > 0 && ", ", firstRef ? callView.linkRefs(refs) : section];
  });
}

function renderToolChanges(previousView, callView) {
  const oldNames = new Set(getTexts(previousView.thread, previousView.call, "tools"));
  const newNames = new Set(getTexts(callView.thread, callView.call, "tools"));
  const added = [...newNames].filter((name) => !oldNames.has(name));
  const removed = [...oldNames].filter((name) => !newNames.has(name));
  if (added.length === 0 && removed.length === 0) {
    return (
      callView.call.tools_changed &&
      createHint("The tools have the same names, but their order or a schema changed.")
    );
  }
  const renderNames = (label, names) =>
    names.length > 0 &&
    createRow(
      label,
      names.map((name) => createChip(name)),
    );
  return [renderNames("Tools added", added), renderNames("Tools removed", removed)];
}

function renderMessageChanges(previousView, callView) {
  const isSameMessage = (message, other) =>
    message.textIndex === other?.textIndex && message.speaker === other.speaker;
  const changeIndex = previousView.request.findIndex(
    (message, index) => !isSameMessage(message, callView.request[index]),
  );
  if (changeIndex < 0) return [];

  const getKey = (message) =>
    message.ref || `${message.section} ${message.speaker} ${message.textIndex}`;
  const indexByKey = (view) =>
    new Map(view.request.slice(changeIndex).map((message) => [getKey(message), message]));
  const oldMessages = indexByKey(previousView);
  const newMessages = indexByKey(callView);
  const removed = [...oldMessages.values()].filter((message) => !newMessages.has(getKey(message)));
  const added = [...newMessages.values()].filter(
    (message) => !message.ref && !oldMessages.has(getKey(message)),
  );
  const edited = [...newMessages.values()].filter((message) => {
    const oldMessage = oldMessages.get(getKey(message));
    return oldMessage && !isSameMessage(message, oldMessage);
  });

  const firstChanged = previousView.request[changeIndex];
  const replacement = firstChanged.ref
    ? newMessages.get(firstChanged.ref)
    : added.find((message) => message.section === firstChanged.section);
  const renderList = (label, view, messages) =>
    messages.length > 0 && createRow(label, renderMessageNames(view, messages));
  return [
    renderList("First difference", previousView, [firstChanged]),
    renderList("Taken out", previousView, removed),
    renderList("Sent with another text", callView, edited),
    renderList("Put in", callView, added),
    replacement &&
      replacement.text !== firstChanged.text &&
      createDisclosure(
        "",
        "Show the first difference",
        () => createTextDiff(firstChanged.text, replacement.text),
        !callView.call.compacted,
      ),
  ];
}

// Return the index of the last call before `callIndex` that has no error, or -1.
function findPreviousAnsweredIndex(thread, callIndex) {
  let index = callIndex - 1;
  while (thread.calls[index]?.error) index--;
  return index;
}

function showChanges(callView) {
  const { thread, callIndex, call } = callView;
  const panel = getElement("changes");
  panel.hidden = !call.prefix_break || Boolean(call.error);
  if (panel.hidden) return;
  const heading = createHeading(
    "Cache broken by ",
    createElement("span", "warn", call.prefix_break),
  );
  const previousIndex = findPreviousAnsweredIndex(thread, callIndex);
  if (previousIndex < 0) {
    setChildren(panel, heading, createHint("The call before this one is not on the page."));
    return;
  }
  const previousView = new CallView(thread, previousIndex);
  const previousCall = previousView.call;
  setChildren(
    panel,
    heading,
    createHint(`What changed since call ${previousIndex + 1}:`),
    previousCall.model !== call.model &&
      createRow("Model", `${previousCall.model} → ${call.model}`),
    renderToolChanges(previousView, callView),
    call.request && previousCall.request
      ? renderMessageChanges(previousView, callView)
      : createHint(`${RECORDING_HINT}which messages changed.`),
  );
}
