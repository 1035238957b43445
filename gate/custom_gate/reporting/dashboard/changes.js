// What became worse from the first run to the last, what was fixed, and which ops came or went?

const changedUnits = (results) => distinct(results.filter((result) => result.differs).map((result) => result.unit));
const CHANGES = ["Regressions", "Fixed", "Moved onto the device", "Other changes"];
const [REGRESSED, FIXED, MOVED, OTHER] = CHANGES;

// By verdict first: a known failure that now passes is fixed, though it fails the gate until the baseline is updated.
function changeOf(unit) {
  const before = unit[0], after = unit.at(-1);
  if (outcomeOf(before) === "fails" && outcomeOf(after) === "passes") return FIXED;
  if (outcomeOf(before) === "passes" && outcomeOf(after) !== "passes") return REGRESSED;
  if (before.verdict === "on device" && after.verdict === "host fallback") return REGRESSED;
  if (Boolean(before.problem) !== Boolean(after.problem)) return after.problem ? REGRESSED : FIXED;
  return before.verdict === "host fallback" && after.verdict === "on device" ? MOVED : OTHER;
}

function changeSection(title, units, state) {
  const [shown, more] = shortened(units.toSorted((a, b) => byName(a[0].suite, b[0].suite)), state, title);
  return units.length && element("section", { className: "changes" },
    element("h2", {}, `${title}: ${number(units.length)}`), shown.map((unit) => unitLine(unitName(unit[0]), unit)), more);
}

function onlyIn(run, results) {
  const alone = inRun(results, run).filter((result) => result.unit.length === 1);
  const entry = ([suite, members]) => {
    const ops = [...Map.groupBy(members, (result) => result.op)];
    const line = ([op, some]) => element("p", {}, element("b", {}, op), some.map((result) => [` · ${result.dtype} `, resultMark(result)]));
    return folded([element("b", {}, suite), `: ${someOf(ops.map(([op]) => op), 8)}`], () => ops.map(line));
  };
  return alone.length && element("section", { className: "alone" },
    element("h2", {}, `Only in ${run.name.toLowerCase()}: ${number(alone.length)}`), groups(alone, (result) => result.suite).map(entry));
}

function changesView(results, state) {
  const changed = Map.groupBy(changedUnits(results), changeOf);
  const totals = groups(results, (result) => result.suite).map(([suite, members]) => {
    const units = distinct(members.map((result) => result.unit));
    const alone = runs.map((run) => units.filter((unit) => unit.length === 1 && unit[0].run === run));
    const compared = units.filter((unit) => unit.length > 1);
    return tableRow(suite, ...[compared, changedUnits(members), ...alone].map((some) => number(some.length)));
  });
  return [
    changed.size ? CHANGES.map((title) => changeSection(title, changed.get(title) ?? [], state)) : element("h2", {}, "No changes"),
    runs.map((run) => onlyIn(run, results)),
    element("h2", {}, "What was compared"),
    quiet("These count each op once for each dtype. A change is another verdict, other ops on the CPU, or failing the gate in one run only."),
    table("numbers", ["Suite", "Compared", "Changed", ...runs.map((run) => `Only ${run.name.toLowerCase()}`)], totals),
  ];
}
