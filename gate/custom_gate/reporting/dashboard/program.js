// Which ops did my program run, and what does the gate say of them?

const resultsByRow = Map.groupBy(everyResult, (result) => keyOf(result.area, result.op));

const opsAtRealSizes = opsOfSuite("sizes");
const preferring = (items, test) => (items.some(test) ? items.filter(test) : items);

// The gate's results for the op that a program called, in any dtype.
function resultsFor({ op, layout }) {
  const resultsOf = (match) => resultsByRow.get(keyOf(layout, match.op));
  const matches = opsNamed(op).filter(resultsOf);
  // aten's `linear` is OpInfo's, not another suite's `linear.mxfp4`; its `norm` is not `norm.nuc`.
  const inOpInfo = preferring(matches, (match) => opInfoOps.has(match.op));
  const closest = preferring(inOpInfo, (match) => opStems.get(match.op).at(-1) === match.stem);
  return distinct([...closest, ...matches.filter((match) => opsAtRealSizes.has(match.op))].flatMap(resultsOf));
}

function programRow(count) {
  const anyDtype = resultsFor(count);
  const results = anyDtype.filter((result) => result.dtype === count.dtype);
  const concern = count.host_ops.length ? VERDICTS.size : VERDICTS.get(worstVerdict(results))?.rank ?? 0;
  return { ...count, results, concern, names: distinct(anyDtype.map((result) => result.op)) };
}

function verdictsOfRow({ results, names }) {
  if (!names.length) return element("span", { className: "quiet" }, "no result under this name");
  const address = { view: "ops", search: names.map((name) => `=${name}`).join(", ") };
  return [verdictSteps(results), " ", link(address, names[0] + (names.length > 1 ? ` and ${names.length - 1} more` : ""))];
}

function programView() {
  const rows = program.ops.map(programRow).sort((a, b) => b.concern - a.concern || b.calls - a.calls);
  const opsWhere = (test) => distinct(rows.filter(test).map((row) => row.op)).length;
  const line = (row) => tableRow(
    code(row.op), row.dtype + (row.layout === "dense" ? "" : `, ${row.layout}`), counted(row.calls, "call"),
    row.host_ops.length ? [mark("host fallback"), ` fell back in ${row.host_ops.join(", ")}`] : "no fallback",
    verdictsOfRow(row));
  const title = element("h2", {}, code(program.command));
  if (!rows.length) return [title, element("p", {}, "This program never used the device.")];
  return [
    title,
    element("p", { id: "program-totals" },
      `${counted(opsWhere(() => true), "op")}, with ${counted(program.launches, "kernel")} launched and ${counted(program.downloads, "download")}. `,
      `Fell back to the CPU: ${opsWhere((row) => row.host_ops.length)}. `,
      `With a failure in the gate: ${opsWhere((row) => row.results.some((result) => outcomeOf(result) === "fails"))}. `,
      `Without a verdict: ${opsWhere((row) => !row.results.length)}.`),
    quiet("The gate's verdict is the worst of its suites for that dtype, on its own inputs. A backward op has the verdict of its forward op, which includes gradients."),
    table("program", ["Op", "Dtype", "Calls", "In this program", "In the gate"], rows.map(line)),
  ];
}
