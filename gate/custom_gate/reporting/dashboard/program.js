// Which ops did my program run, what does the gate say of them, and which are slow?

const entriesByRow = Map.groupBy([...everyResult, ...timings], (entry) => keyOf(entry.area, entry.op));

const opsAtRealSizes = opsOfSuite("sizes");
const preferring = (items, test) => (items.some(test) ? items.filter(test) : items);
const SUITES_WITH_GRADIENTS = ["gradients", "large", "compiled", "sparse", "sizes"];
const SLOWEST_SHOWN = 10;

// The gate's results and timings for the op that a program called, in any dtype.
function entriesFor({ op, layout }) {
  const entriesOf = (match) => entriesByRow.get(keyOf(layout, match.op));
  const matches = opsNamed(op).filter(entriesOf);
  // aten's `linear` is OpInfo's, not another suite's `linear.mxfp4`; its `norm` is not `norm.nuc`.
  const inOpInfo = preferring(matches, (match) => opInfoOps.has(match.op));
  const closest = preferring(inOpInfo, (match) => opStems.get(match.op).at(-1) === match.stem);
  return distinct([...closest, ...matches.filter((match) => opsAtRealSizes.has(match.op))].flatMap(entriesOf));
}

function programRow(count) {
  const anyDtype = entriesFor(count);
  // A backward op without an entry of its own runs only where its forward op's gradient is taken.
  const needsGradient = (entry) => count.op.includes("_backward") && !entry.op.includes("_backward");
  const inDtype = anyDtype.filter((entry) => entry.dtype === count.dtype);
  const results = inDtype.filter((entry) => entry.verdict && (!needsGradient(entry) || SUITES_WITH_GRADIENTS.includes(entry.suite)));
  const timed = inDtype.filter((entry) => entry.speed && needsGradient(entry) === entry.label.endsWith(backwardSuffix));
  return { ...count, results, timed, names: distinct(anyDtype.map((entry) => entry.op)) };
}

const PROGRAM_GROUPS = [
  ["Fell back to the CPU", (row) => row.host_ops.length],
  ["With a failure in the gate", (row) => row.results.some((result) => outcomeOf(result) === "fails")],
  ["Without a verdict", (row) => !row.results.length],
  ["The rest", () => true],
];

const addressOfRow = ({ names }, view) => ({ view, search: names.map((name) => `=${name}`).join(", ") });

function verdictsOfRow(row) {
  if (!row.names.length || !runs.length) return element("span", { className: "quiet" }, "no result under this name");
  return [verdictSteps(row.results), " ", link(addressOfRow(row, "ops"), someOf(row.names, 1))];
}

function programTable(title, rows) {
  const speedOf = (row) => (row.timed.length ? link(addressOfRow(row, "speed"), ratio(meanSpeed(row.timed))) : "not timed");
  const line = (row) => tableRow(
    code(row.op), row.dtype + (row.layout === "dense" ? "" : `, ${row.layout}`), counted(row.calls, "call"),
    ...(timings.length ? [speedOf(row)] : []),
    row.host_ops.length ? [mark("host fallback"), ` fell back in ${row.host_ops.join(", ")}`] : "no fallback",
    verdictsOfRow(row));
  const headings = ["Op", "Dtype", "Calls", ...(timings.length ? ["Speed"] : []), "In this program", "In the gate"];
  return rows.length && element("section", { ariaLabel: title }, element("h2", {}, title), table("program", headings, rows.map(line)));
}

function programView() {
  const rankOf = (row) => VERDICTS.get(worstVerdict(row.results))?.rank ?? 0;
  const rows = program.ops.map(programRow).sort((a, b) => rankOf(b) - rankOf(a) || b.calls - a.calls);
  const opsWhere = (test) => distinct(rows.filter(test).map((row) => row.op)).length;
  const title = element("h2", {}, code(program.command));
  if (!rows.length) return [title, element("p", {}, "This program never used the device.")];
  const grouped = Map.groupBy(rows, (row) => PROGRAM_GROUPS.find(([, test]) => test(row)));
  const [fallbacks, failures, ...others] = PROGRAM_GROUPS.map((group) => programTable(group[0], grouped.get(group) ?? []));
  const slowest = rows.filter((row) => row.timed.length).sort((a, b) => meanSpeed(a.timed) - meanSpeed(b.timed));
  return [
    title,
    element("p", { id: "program-totals" },
      `${counted(opsWhere(() => true), "op")}, with ${counted(program.launches, "kernel")} launched and ${counted(program.downloads, "download")}.`,
      PROGRAM_GROUPS.slice(0, -1).map(([name, test]) => ` ${name}: ${opsWhere(test)}.`)),
    quiet("The gate's verdict is the worst of its suites for that dtype, on its own inputs. A backward op counts only the suites that take gradients.",
      timings.length && " Speed is against the CPU on the gate's large cases, not at this program's sizes."),
    fallbacks, failures, programTable("The slowest ops", slowest.slice(0, SLOWEST_SHOWN)), others,
  ];
}
