// What each verdict means, best to worst. Each has a symbol, so that nothing rests on colour alone.

const VERDICTS = new Map([
  ["on device", "●", "passes", "It agrees with the CPU, and none of its work left the device."],
  ["agrees", "✓", "passes", "It agrees with the CPU. Where it ran is unknown: the backend cannot tell, or every case is an expected error."],
  ["host fallback", "H", "passes", "It agrees with the CPU, but some of its work ran there."],
  ["unverified", "?", "fails", "Nothing could be compared."],
  ["refused", "R", "fails", "The device raised NotImplementedError."],
  ["disagrees", "≠", "fails", "A value, shape, dtype or exception is not the CPU's."],
  ["crashed", "✖", "fails", "Its worker died or timed out."],
  ["skipped", "S", "uncounted", "PyTorch's test file skips it, or the large suite has no rule for it. It is not counted."],
  ["left out", "C", "uncounted", "PyTorch's test fails on the CPU too. It is not counted."],
].map(([name, symbol, outcome, meaning], rank) => [name, { symbol, outcome, meaning, rank }]));

const NOT_RUN = "not run";
const NOT_RUN_MEANING = "No case ran in this dtype: the CPU does not support it, or the run did not select it.";
const PROBLEM_MEANING = "The baseline does not allow this result. A failure that it lists with a reason is known, and passes.";

const outcomeOf = (result) => VERDICTS.get(result.verdict).outcome;
const colourOf = (verdict) => verdict.replace(" ", "-");

// "agrees" has no placement, so it does not hide a verdict that has one.
function worstVerdict(results) {
  const seen = new Set(results.map((result) => result.verdict));
  if (seen.size > 1) seen.delete("agrees");
  return [...VERDICTS.keys()].findLast((verdict) => seen.has(verdict)) ?? NOT_RUN;
}

function mark(verdict, failsGate = false) {
  const className = `mark ${colourOf(verdict)}${failsGate ? " problem" : ""}`;
  return element("span", { className, ariaHidden: "true" }, VERDICTS.get(verdict)?.symbol ?? "·");
}

const namedMark = (verdict, failsGate) => element("span", { className: "named" }, mark(verdict, failsGate), ` ${verdict}`);

function showKey(verdicts) {
  const entries = [
    ...verdicts.map((verdict) => [() => namedMark(verdict), VERDICTS.get(verdict).meaning]),
    [() => namedMark(NOT_RUN), NOT_RUN_MEANING],
    [() => element("span", { className: "named" }, element("span", { className: "mark problem" }, "\u00a0"), " fails the gate"), PROBLEM_MEANING],
  ];
  const [summary, list] = byId("key").children;
  fill(summary, element("b", {}, "What they mean"), entries.map(([name]) => [" ", name()]));
  fill(list, entries.map(([name, meaning]) => [element("dt", {}, name()), element("dd", {}, meaning)]));
}
