// All that is known of one result.

const resultMark = (result) => namedMark(result.verdict, Boolean(result.problem));
const unitName = (result) => [element("b", {}, result.op), ` ${result.dtype}, in ${result.suite}`];

function factsOf(result) {
  const fact = (name, text) => text && element("p", {}, element("b", {}, `${name}: `), text);
  return [
    fact("Fails the gate", result.problem),
    fact("Known", result.known_reason),
    fact("Ran on the CPU", result.host_ops.join(", ")),
    result.detail && element("pre", {}, result.detail),
    result.command && commandBox(result.command),
  ];
}

const resultCard = (result, title) =>
  element("article", {}, element("p", {}, title, " ", resultMark(result), ` · ${counted(result.cases, "case")}`), factsOf(result));

// Its body is built when it is opened, since a list may hold thousands.
function folded(summary, body, open = false) {
  const node = element("details", { className: "folded", open }, element("summary", {}, summary));
  const unfold = () => node.append(element("div", {}, body()));
  if (open) unfold();
  else node.addEventListener("toggle", unfold, { once: true });
  return node;
}

// The verdict of each run in turn.
const verdictSteps = (results) =>
  runs.map((run) => inRun(results, run)).map((some, index) => [index && " → ", namedMark(worstVerdict(some), failsGate(some))]);

// Only the last run's standing counts: an earlier failure may have been fixed.
function standingNote(unit) {
  const last = unit.at(-1);
  if (!last.problem) return null;
  const isStale = outcomeOf(last) === "passes" && last.problem.startsWith("passes");
  return element("span", { className: isStale ? "quiet" : "alarm" }, isStale ? " (update the baseline)" : " fails the gate");
}

function unitLine(title, unit, open) {
  const summary = [title, ": ", verdictSteps(unit), standingNote(unit)];
  return folded(summary, () => unit.map((result) => resultCard(result, result.run.name)), open);
}
