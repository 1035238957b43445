// The header and filters, and which view the address asks for.

const form = byId("filters");
const NARROWING = ["search", "suite", "family"];
const VIEWS = new Map([
  runs.length && ["failures", { title: "Failures", draw: failuresView, filters: NARROWING, count: runs.reduce((sum, run) => sum + problemCount(run), 0) }],
  runs.length > 1 && ["changes", { title: "Changes", draw: changesView, filters: NARROWING, count: changedUnits(everyResult).length }],
  program && ["program", { title: "Your program", draw: programView, filters: [] }],
  runs.length && ["ops", { title: "Ops", draw: matrixView, filters: [...NARROWING, "verdict", ...(runs.length > 1 ? ["differ"] : [])] }],
  runs.length && ["coverage", { title: "Coverage", draw: coverageView, filters: ["suite"] }],
  speedRuns.length && ["speed", { title: "Speed", draw: speedView, filters: ["search", "family"] }],
].filter(Boolean));
const FIRST_VIEW = ["program", runs.at(-1)?.passed === false && "failures", "changes", "ops", "speed"].find((view) => VIEWS.has(view));

const present = (field) => distinct([...everyResult, ...timings].map((entry) => entry[field]).filter(Boolean));
const CHOICES = {
  suite: present("suite").sort(byName),
  family: present("family").sort(byName),
  verdict: present("verdict").sort((a, b) => VERDICTS.get(a).rank - VERDICTS.get(b).rank),
};
const resultsByName = everyResult.toSorted((a, b) => byName(a.op, b.op));

// A filter that this view or these runs lack is dropped, so that what is shown is what is applied.
function currentState() {
  const asked = readAddress();
  const view = VIEWS.has(asked.view) ? asked.view : FIRST_VIEW;
  const filters = VIEWS.get(view).filters.filter((name) => asked[name] && (CHOICES[name]?.includes(asked[name]) ?? true));
  return { view, ...Object.fromEntries(filters.map((name) => [name, asked[name]])), all: asked.all };
}

function filtered({ view, suite, family, verdict, differ, search: text = "" }) {
  const results = (view === "speed" ? timings : resultsByName).filter((result) =>
    (!suite || result.suite === suite) && (!family || result.family === family) && (!differ || result.differs));
  const rowOf = (result) => keyOf(differ ? result.suite : result.area, result.op);
  const rows = new Set(results.filter((result) => result.verdict === verdict).map(rowOf));
  return search(verdict ? results.filter((result) => rows.has(rowOf(result))) : results, text);
}

function showControls(state) {
  const { filters } = VIEWS.get(state.view);
  for (const control of form.elements) {
    const value = state[control.name] ?? "";
    control.parentNode.hidden = !filters.includes(control.name);
    if (control.type === "checkbox") control.checked = Boolean(value);
    else if (control.value !== value) control.value = value;
  }
  form.hidden = !filters.length;
  byId("key").hidden = state.view === "speed";
  Object.assign(byId("clear"), { href: addressOf({ view: state.view }), hidden: !filters.some((name) => state[name]) });
  for (const tab of byId("views").children) {
    tab.href = addressOf({ ...state, view: tab.dataset.view, all: "" });
    tab.ariaCurrent = tab.dataset.view === state.view ? "page" : null;
  }
}

const drawn = { view: null, address: null, cell: null };

function show() {
  const state = currentState(), { cell } = readAddress();
  if (drawn.address !== addressOf(state)) {
    showControls(state);
    const lookUp = state.search && state.view !== "ops" && VIEWS.has("ops") && link({ ...state, view: "ops" }, "Look this up among all ops");
    const { list } = document.activeElement.dataset;
    fill(byId("view"), lookUp, VIEWS.get(state.view).draw(filtered(state), state));
    fitMatrices();
    if (list && state.all) focusRevealed(list);
    if (drawn.view && drawn.view !== state.view) scrollTo(0, 0);
    Object.assign(drawn, { view: state.view, address: addressOf(state), cell: null });
  }
  if (drawn.cell !== cell) openCell((drawn.cell = cell));
}

function go(state, method = "assign") {
  location[method](addressOf(state));
  show();
}

function factsOfRun(run, ...others) {
  const { device, name, runtime, torch } = run.target;
  const started = run.started.replace("T", " ").replace("+00:00", " UTC");
  return quiet([device, name, `runtime ${runtime}`, `torch ${torch}`, run.commit, started, ...others].filter(Boolean).join(" · "));
}

const speedCard = (run) => element("section", { className: "run" },
  element("p", {}, element("b", {}, run.timings.length ? `speed ${ratioText(meanSpeed(run.timings))}` : "nothing timed"), " ", code(run.label)),
  factsOfRun(run, `${counted(run.threads, "thread")} of ${run.processor}`));

function runCard(run) {
  const standing = run.passed ? "gate passed" : link({ view: "failures" }, "gate FAILED");
  return element("section", { className: run.passed ? "run" : "run failed" },
    element("p", {}, element("b", {}, run.name && `${run.name}: `, standing), " ", code(run.label)),
    factsOfRun(run, run.shard && `shard ${run.shard}`, counted(run.results.length, "result")));
}

fill(byId("runs"), runs.map(runCard), speedRuns.map(speedCard));
for (const [view, { title, count }] of VIEWS) {
  const tab = element("a", {}, title, count && [" ", element("span", { className: "count" }, number(count))]);
  tab.dataset.view = view;
  byId("views").append(tab);
}
for (const [name, values] of Object.entries(CHOICES)) {
  fill(form.elements[name], new Option("all", ""), values.map((value) => new Option(value, value)));
}
showKey([...VERDICTS].filter(([verdict, { outcome }]) => outcome !== "uncounted" || CHOICES.verdict.includes(verdict)).map(([verdict]) => verdict));

// Back undoes a whole search, not each of its letters.
let typedAddress = null;
form.oninput = ({ target }) => {
  const value = target.type === "checkbox" ? target.checked && "1" : target.value;
  const isTyping = target.name === "search";
  go({ ...currentState(), [target.name]: value, all: "" }, isTyping && typedAddress === location.hash ? "replace" : "assign");
  typedAddress = isTyping ? location.hash : null;
};
form.onsubmit = (event) => event.preventDefault();
listenToMatrices(byId("view"), (cell) => go({ ...currentState(), cell }, "replace"));
addEventListener("hashchange", show);
let width = innerWidth; // a phone's height changes as it scrolls
addEventListener("resize", () => {
  if (width !== innerWidth) fitMatrices();
  width = innerWidth;
});
show();
