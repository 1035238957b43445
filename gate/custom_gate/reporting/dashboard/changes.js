// What changed between the runs, suite by suite?

const changedUnits = (results) => distinct(results.filter((result) => result.differs).map((result) => result.unit));
const changeLine = (unit) => unitLine([element("b", {}, unit[0].op), ` ${unit[0].dtype}`], unit);

function changesView(results, state) {
  const suites = groups(results, (result) => result.suite);
  const lists = suites.map(([suite, members]) => {
    const changed = changedUnits(members).sort((a, b) => failsGate(b) - failsGate(a));
    const [shown, more] = shortened(changed, state);
    return changed.length && element("section", { className: "changes" },
      element("h2", {}, `${suite}: ${counted(changed.length, "change")}`), shown.map(changeLine), more);
  });
  const totals = suites.map(([suite, members]) => {
    const units = distinct(members.map((result) => result.unit));
    const alone = runs.map((run) => units.filter((unit) => unit.length === 1 && unit[0].run === run));
    const compared = units.filter((unit) => unit.length > 1);
    return tableRow(suite, ...[compared, changedUnits(members), ...alone].map((some) => number(some.length)));
  });
  return [
    lists.some(Boolean) ? lists : element("h2", {}, "No changes"),
    element("h2", {}, "What was compared"),
    quiet("These count each op once for each dtype. A change is another verdict, other ops on the CPU, or failing the gate in one run only. What only one run has is not a change."),
    table("numbers", ["Suite", "Compared", "Changed", ...runs.map((run) => `Only ${run.name.toLowerCase()}`)], totals),
  ];
}
