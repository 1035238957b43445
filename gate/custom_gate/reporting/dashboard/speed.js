// How fast is each case beside the CPU? The distribution, each family's mean, and the slowest first.

const geometricMean = (values) => Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
const meanSpeed = (some) => geometricMean(some.map((timing) => timing.speed));
const ratioText = (speed) => `${speed.toFixed(speed < 0.995 ? 2 : speed < 9.95 ? 1 : 0)}x`;
const ratio = (speed) => element("span", { className: speed < slowSpeed ? "ratio alarm" : "ratio" }, ratioText(speed));
const milliseconds = (seconds) => (seconds * 1e3).toLocaleString("en", { maximumSignificantDigits: 3 });

const timingsByCell = Map.groupBy(timings, (timing) => keyOf(timing.area, timing.op, timing.dtype));
const timingsOf = (area, op, dtype) => timingsByCell.get(keyOf(area, op, dtype)) ?? [];

const caseKey = (timing) => keyOf(timing.suite, timing.op, timing.dtype, timing.case, timing.label);
const earlierTimings = new Map(speedRuns.slice(0, -1).flatMap((run) => run.timings).map((timing) => [caseKey(timing), timing]));

function timingTable(some) {
  const line = (timing) => {
    const earlier = earlierTimings.get(caseKey(timing));
    const name = [element("b", {}, timing.op), ` ${timing.dtype} `, element("span", { className: "quiet" }, timing.label || `case ${timing.case}`)];
    return tableRow(folded(name, () => commandBox(timing.command)), ratio(timing.cpu / timing.device),
      ratio(timing.cpu_alternating / timing.device_alternating), milliseconds(timing.cpu), milliseconds(timing.device),
      ...(earlierTimings.size ? [earlier && ratio(earlier.speed)] : []));
  };
  return table("timings", ["Case", "Alone", "In turns", "CPU ms", "Device ms", ...(earlierTimings.size ? ["Before"] : [])], some.map(line));
}

// Two bins for each doubling. Those at the ends are open.
const BIN_EDGES = Array.from({ length: 17 }, (_, step) => 2 ** (step / 2 - 4));

function histogram(some) {
  const counts = Array(BIN_EDGES.length + 1).fill(0);
  for (const { speed } of some) counts[BIN_EDGES.filter((edge) => edge <= speed).length]++;
  const tallest = Math.max(...counts);
  const bins = counts.map((count, bin) => {
    const [low, high] = [BIN_EDGES[bin - 1], BIN_EDGES[bin]];
    const range = !low ? `under ${ratioText(high)}` : high ? `${ratioText(low)} to ${ratioText(high)}` : `over ${ratioText(low)}`;
    const bar = element("div", { className: high <= 1 ? "disagrees" : "on-device" });
    bar.style.height = count ? `max(2px, ${(8 * count) / tallest}rem)` : 0;
    const tick = bin % 2 === 1 && (low < 1 ? `1/${1 / low}` : `${low}x`);
    return element("div", { title: `${range}: ${counted(count, "case")}` }, element("small", {}, count && String(count)), bar, element("span", {}, tick));
  });
  const description = bins.filter((_, bin) => counts[bin]).map((bin) => bin.title).join("; ");
  return element("div", { className: "histogram", role: "img", ariaLabel: description }, bins);
}

function speedView(some, state) {
  if (!some.length) return element("h2", {}, "No timed case matches these filters");
  const slow = (members) => number(members.filter((timing) => timing.speed < slowSpeed).length);
  const families = groups(some, (timing) => timing.family).map(([family, members]) =>
    tableRow(link({ ...state, family }, family), ratio(meanSpeed(members)), number(members.length), slow(members)));
  const [shown, more] = shortened(some.toSorted((a, b) => a.speed - b.speed), state, "speed");
  const { untimed } = speedRuns.at(-1);
  return [
    element("h2", {}, `${ratioText(meanSpeed(some))} in the geometric mean of ${counted(some.length, "case")}; ${slow(some)} under ${slowSpeed}x`),
    quiet("Speed is the CPU's time over the device's, so under 1x the device is slower. Each case is timed alone and in turns with the CPU, and counts with the lower speed."),
    histogram(some),
    table("numbers", ["Family", "Speed", "Cases", `Under ${slowSpeed}x`], families),
    element("h2", {}, "The slowest first"), timingTable(shown), more,
    untimed.length && folded(`Not timed: ${number(untimed.length)}`, () => untimed.map((text) => element("p", {}, text))),
  ];
}
