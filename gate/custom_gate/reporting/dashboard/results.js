// The runs, and the ways in which the views group their results.

const { runs, speedRuns, program, aliases, upstreamPrefix, slowSpeed, backwardSuffix } = JSON.parse(byId("data").textContent);

const distinct = (values) => [...new Set(values)];
const keyOf = (...parts) => JSON.stringify(parts);
const byName = new Intl.Collator("en", { numeric: true, ignorePunctuation: true }).compare;
const groups = (items, groupOf) => [...Map.groupBy(items, groupOf)].sort(([a], [b]) => byName(a, b));

// Kept apart everywhere: a sparse product that falls back says nothing of the dense one.
const AREAS = new Map([["dense", "Dense tensors"], ["sparse", "Sparse tensors"], ["tests", "PyTorch's own tests"]]);

function areaOf({ suite, op }) {
  if (suite.startsWith(upstreamPrefix)) return "tests";
  return suite === "sparse" || op.startsWith("sparse.") ? "sparse" : "dense";
}

function byArea(results) {
  const members = Map.groupBy(results, (result) => result.area);
  return [...AREAS].filter(([area]) => members.has(area)).map(([area, title]) => [title, members.get(area)]);
}

runs.forEach((run, index) => {
  run.name = runs.length > 1 ? `Run ${index + 1}` : "";
  for (const result of run.results) Object.assign(result, { run, area: areaOf(result) });
});
const everyResult = runs.flatMap((run) => run.results);
const timings = speedRuns.at(-1)?.timings ?? [];
for (const timing of timings) Object.assign(timing, { area: areaOf(timing), host_ops: [] });

// A unit is one suite, op and dtype, with its result in each run that has one.
const unitsOf = (results) => [...Map.groupBy(results, (result) => keyOf(result.suite, result.op, result.dtype)).values()];
const standingOf = (result) => keyOf(result.verdict, Boolean(result.problem), result.host_ops);

// A unit that only one run has is no difference.
for (const unit of unitsOf(everyResult)) {
  const differs = unit.length > 1 && distinct(unit.map(standingOf)).length > 1;
  for (const result of unit) Object.assign(result, { unit, differs });
}

const inRun = (results, run) => results.filter((result) => result.run === run);
const failsGate = (results) => results.some((result) => result.problem);
