// How much of each family works? The runs' bars lie one above the other, on one scale.

// Rounded away from the ends, so that 0% and 100% are exact.
function share(part, whole) {
  const percent = part === 0 || part === whole ? (100 * part) / whole : Math.min(Math.max(Math.round((100 * part) / whole), 1), 99);
  return element("span", { title: `${number(part)} of ${number(whole)}` }, `${percent}%`);
}

function coverageCells(results) {
  const cells = [...Map.groupBy(results, (result) => keyOf(result.op, result.dtype)).values()].map(worstVerdict);
  const verdicts = cells.filter((verdict) => VERDICTS.get(verdict).outcome !== "uncounted");
  if (!verdicts.length) return [element("span", { className: "quiet" }, cells.length ? "nothing counted" : NOT_RUN), "", "", ""];
  const countOf = (wanted) => verdicts.filter((verdict) => verdict === wanted).length;
  const parts = [...VERDICTS].filter(([verdict]) => countOf(verdict)).map(([verdict, { symbol }]) => {
    const count = countOf(verdict);
    const part = element("span", { className: colourOf(verdict), title: `${number(count)} ${verdict}` },
      count > verdicts.length / 40 && symbol, count > verdicts.length / 8 && element("span", {}, ` ${number(count)}`));
    part.style.flexGrow = count;
    return part;
  });
  const passes = verdicts.filter((verdict) => VERDICTS.get(verdict).outcome === "passes").length;
  const isPlaced = results.some((result) => result.placement !== "unknown");
  return [
    element("div", { className: "bar", role: "img", ariaLabel: parts.map((part) => part.title).join(", ") }, parts),
    number(verdicts.length),
    share(passes, verdicts.length),
    isPlaced ? share(countOf("host fallback"), verdicts.length) : "unknown",
  ];
}

function coverageRows(name, results) {
  return runs.map((run, index) => {
    const row = tableRow(!index && name, run.name, ...coverageCells(inRun(results, run)));
    return Object.assign(row, { className: index ? "" : "first" });
  });
}

function coverageView(results, state) {
  // A malformed call that is rightly refused says nothing of where an op runs.
  const telling = results.filter((result) => state.suite || result.suite !== "errors" || outcomeOf(result) !== "passes");
  const chart = ([title, members]) => {
    const families = groups(members, (result) => result.family)
      .map(([family, some]) => coverageRows(link({ view: "ops", suite: state.suite, family }, family), some));
    const rows = [coverageRows(element("b", {}, "All"), members), families];
    return element("section", {}, element("h2", {}, title), table("coverage", ["Family", "", "Verdicts", "Count", "Agree", "Fall back"], rows));
  };
  return [
    quiet("Each op counts once for each dtype, with its worst verdict. Malformed calls count only if they fail. Both percentages are of that count. ",
      element("b", {}, "Agree"), " is “on device”, “agrees” and “host fallback” together. ",
      element("b", {}, "Fall back"), " is “host fallback” alone."),
    byArea(telling).map(chart),
  ];
}
