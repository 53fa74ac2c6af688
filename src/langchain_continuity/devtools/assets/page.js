// The entry point, and the view state: the selected thread, call, query and sort order. The state
// is mirrored in the URL fragment, so that a view can be shared.

const SEARCH_DEBOUNCE_MS = 200;
const threadsByName = new Map(data.threads.map((thread) => [thread.name, thread]));
const hasOverview = data.threads.length > 1 || Boolean(data.plot);
// The iframe in a notebook has no URL of its own.
const hasUrl = location.protocol !== "about:";
let viewState = {};
let callChart;

// Return the closest valid state to one that may come from the URL or from an input.
function normalizeViewState({ thread: threadName, call, query, exact, sort }) {
  const isUnknownThread = threadName != null && !threadsByName.has(threadName);
  let thread = threadsByName.get(threadName);
  if (!thread && !hasOverview && !isUnknownThread) thread = data.threads[0];
  // A value that a short call lacked is matched by the pattern that found it missing.
  const isExact = Boolean(exact) && Object.hasOwn(data.value_patterns, query);
  let callNumber = null;
  if (thread) {
    const callCount = thread.calls.length;
    callNumber = Math.max(1, Math.min(callCount, Math.trunc(call ?? callCount) || 1));
  }
  return {
    thread: thread?.name ?? null,
    call: callNumber,
    query: isExact ? query : (query ?? "").slice(0, data.limits.query),
    exact: isExact,
    sort: sort ?? "",
    unknownThreadName: isUnknownThread ? threadName : null,
  };
}

// Apply `changes` to the view state and update the URL. `replace` reuses the current history entry,
// for small changes that the Back button should not have to undo one by one.
function navigate(changes, { replace = false } = {}) {
  const isThreadChange = "thread" in changes && changes.thread !== viewState.thread;
  const call = isThreadChange ? null : viewState.call;
  showView(normalizeViewState({ ...viewState, call, ...changes }));
  if (isThreadChange) scrollTo(0, 0);
  const parameters = ["thread", "call", "query", "exact", "sort"]
    .filter((name) => viewState[name])
    .map((name) => [name, viewState[name]]);
  const fragment = `#${new URLSearchParams(parameters)}`;
  if (!hasUrl || fragment === (location.hash || "#")) return;
  if (replace) history.replaceState(null, "", fragment);
  else history.pushState(null, "", fragment);
}

function showViewFromUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  showView(normalizeViewState(Object.fromEntries(parameters)));
}

function showView(state) {
  const thread = threadsByName.get(state.thread);
  const isNewSearch = state.query !== search.query || state.exact !== search.isExact;
  const needsRedraw = state.thread !== viewState.thread || isNewSearch;
  viewState = state;
  if (isNewSearch) runSearch(state.query, state.exact);
  if (getElement("query").value !== state.query) getElement("query").value = state.query;
  getElement("unknown").hidden = state.unknownThreadName === null;
  setChildren(getElement("unknown"), `This page has no thread called ${state.unknownThreadName}.`);
  // The first option is the overview.
  getElement("thread").selectedIndex = data.threads.indexOf(thread) + 1;
  getElement("overview").hidden = Boolean(thread);
  getElement("one-thread").hidden = !thread;
  if (needsRedraw) {
    setChildren(getElement("totals"), (thread ?? data).tiles.map(createTile));
    showSearchResults(thread);
    showThread(thread);
  }
  if (!thread) {
    showThreadTable(state.sort);
    return;
  }
  getElement("number").value = state.call;
  getElement("previous").disabled = state.call === 1;
  getElement("next").disabled = state.call === thread.calls.length;
  callChart.moveCursor(state.call - 1);
  showCall(thread, state.call - 1);
}

function createTile([label, value, caption, isWarning]) {
  return createElement(
    "div",
    "",
    createElement("dt", "", label),
    createElement("dd", isWarning ? "bad" : "", value),
    createElement("dd", "aside", caption),
  );
}

// Return a button that selects the next call with this marker, wrapping around after the last.
function createMarkerButton({ className, label, callIndexes }) {
  function selectNextCall() {
    const nextIndex = callIndexes.find((index) => index >= viewState.call) ?? callIndexes[0];
    navigate({ call: nextIndex + 1 });
  }
  return createButton("", selectNextCall, createElement("span", className, "■ "), label);
}

// Draw the header and the chart of `thread`. If it is undefined, draw the overview's chart.
function showThread(thread) {
  getElement("whose").hidden = !thread?.subagent;
  if (!thread) {
    if (data.plot) showTuningResult(data.plot);
    return;
  }
  const [parentName, parentCall] = thread.parent ?? [];
  setChildren(
    getElement("whose"),
    createChip("subagent"),
    " These are a subagent's own calls and messages.",
    parentName && [
      " It started after ",
      createButton(
        "ref",
        () => navigate({ thread: parentName, call: parentCall }),
        `call ${parentCall} of ${parentName}`,
      ),
      ".",
    ],
  );
  setChildren(getElement("of"), `of ${formatNumber(thread.calls.length)}`);
  const { markers } = thread;
  setChildren(
    getElement("jumps"),
    markers.length > 0 && createElement("span", "soft", "Next:"),
    markers.map(createMarkerButton),
  );
  callChart = new CallChart(thread);
}

const getSelectedThread = () => threadsByName.get(viewState.thread);
const moveSelection = (offset) => navigate({ call: viewState.call + offset }, { replace: true });

function handleKeyDown(event) {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!offset || event.altKey || event.metaKey) return;
  if (!getSelectedThread() || getElement("source").open || event.target.matches("input, select"))
    return;
  // Browsers rate-limit history updates, so a held key updates the URL only on release.
  showView(normalizeViewState({ ...viewState, call: viewState.call + offset }));
  document.onkeyup = () => {
    moveSelection(0);
    document.onkeyup = null;
  };
}

function addEventHandlers() {
  let searchTimer;
  getElement("thread").onchange = ({ target }) =>
    navigate({ thread: data.threads[target.selectedIndex - 1]?.name ?? null });
  getElement("previous").onclick = () => moveSelection(-1);
  getElement("next").onclick = () => moveSelection(1);
  getElement("number").onchange = ({ target }) => navigate({ call: Number(target.value) });
  getElement("query").oninput = ({ target }) => {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(
      () => navigate({ query: target.value, exact: false }, { replace: Boolean(viewState.query) }),
      SEARCH_DEBOUNCE_MS,
    );
  };
  getElement("close").onclick = () => getElement("source").close();
  getElement("chart").onclick = (event) => navigate({ call: callChart.getCallIndex(event) + 1 });
  getElement("chart").onmousemove = (event) =>
    showTooltip(event, getSelectedThread(), callChart.getCallIndex(event));
  getElement("chart").onmouseleave = () => {
    getElement("tip").hidden = true;
  };
  document.onkeydown = handleKeyDown;
  window.onresize = () => {
    const thread = getSelectedThread();
    showThread(thread);
    if (thread) callChart.moveCursor(viewState.call - 1);
  };
  window.onpopstate = () => {
    getElement("source").close();
    showViewFromUrl();
  };
}

function initializePage() {
  const hasContent = data.threads.length > 0 || Boolean(data.plot);
  getElement("empty").hidden = hasContent;
  if (!hasContent) return;
  document.querySelector("main").hidden = false;
  getElement("controls").hidden = false;
  getElement("threads").hidden = !hasOverview;
  getElement("tuning").hidden = !data.plot;
  getElement("query").maxLength = data.limits.query;
  setChildren(
    getElement("thread"),
    createElement("option", "", `All ${formatCount(data.threads.length, "thread")}`),
    data.threads.map(({ name }) => createElement("option", "", name)),
  );
  addEventHandlers();
  showViewFromUrl();
}

initializePage();
