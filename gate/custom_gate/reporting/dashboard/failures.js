// Why did the gate fail, and what is known or unverified?

const problemCount = (run) => run.problems.length + run.results.filter((result) => result.problem).length;

function fixedIn(result) {
  const last = result.unit.at(-1);
  return last !== result && !last.problem && outcomeOf(last) === "passes" && ` (fixed in ${last.run.name.toLowerCase()})`;
}

function newFailures(run, results, state) {
  const failing = inRun(results, run).filter((result) => result.problem);
  const hidden = problemCount(run) - run.problems.length - failing.length;
  const [shown, more] = shortened(failing, state, `new ${run.name}`);
  return element("section", { className: "new" },
    element("h2", {}, `${run.name ? `${run.name}: ` : ""}${counted(problemCount(run), "new problem")}`),
    run.problems.map((text) => element("article", {}, element("p", {}, element("b", {}, "The run as a whole: "), text))),
    shown.map((result) => resultCard(result, [unitName(result), fixedIn(result)])),
    more,
    hidden && quiet(`The filters hide ${number(hidden)}.`));
}

// One entry for each reason, with the results that it explains.
function byReason(className, title, results, reasonOf, state) {
  const line = (result) => folded([resultMark(result), " ", unitName(result), result.run.name && ` · ${result.run.name}`], () => factsOf(result));
  const [shown, more] = shortened(groups(results, reasonOf), state, className);
  const entry = ([reason, members]) => {
    const names = someOf(distinct(members.map((result) => result.op)), 3);
    return folded([element("b", {}, names), `: ${reason}`], () => members.map(line));
  };
  return results.length && element("section", { className },
    element("h2", {}, `${title}: ${number(unitsOf(results).length)}`), shown.map(entry), more);
}

function uncheckedOf(run) {
  const kernels = run.unlaunched.length && `Kernels that the sizes suite never launched: ${run.unlaunched.join(", ")}`;
  return [...run.notes, kernels].filter(Boolean).map((text) => element("p", {}, run.name && `${run.name}: `, text));
}

function failuresView(results, state) {
  const failed = runs.filter((run) => !run.passed).reverse(); // the last is usually the newest
  const compared = (result) => outcomeOf(result) === "passes" || result.verdict === "disagrees";
  const known = results.filter((result) => result.known_reason && !result.problem);
  const unverified = results.filter((result) => !result.unit.some(compared));
  const unchecked = runs.flatMap(uncheckedOf);
  return [
    failed.map((run) => newFailures(run, results, state)),
    !failed.length && element("h2", {}, "Nothing fails the gate"),
    byReason("known", "Known failures", known, (result) => result.known_reason, state),
    byReason("never-verified", "What no run verified", unverified, (result) => VERDICTS.get(result.verdict).meaning, state),
    unchecked.length && element("section", { className: "unchecked" }, element("h2", {}, "What was not checked"), unchecked),
  ];
}
