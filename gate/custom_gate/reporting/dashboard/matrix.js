// Does this op work, in this dtype? A grid, with the details of one cell under its row.

const DTYPE_ORDER = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128".split(" ");
const SHORT_DTYPES = [[/^bfloat/, "bf"], [/^float/, "f"], [/^complex/, "c"], [/^uint/, "u"], [/^int/, "i"], ["_", " "], ["fn", " fn"]];

const shortDtype = (dtype) => SHORT_DTYPES.reduce((text, pair) => text.replace(...pair), dtype);
const dtypePlace = (dtype) => (DTYPE_ORDER.includes(dtype) ? DTYPE_ORDER.indexOf(dtype) : DTYPE_ORDER.length + (dtype === "any"));

const cellContents = new WeakMap();

function matrixCell(group, op, dtype, results) {
  const perRun = runs.map((run) => inRun(results, run));
  const words = perRun.map((some) => worstVerdict(some) + (failsGate(some) ? ", fails the gate" : ""));
  const cell = element("td", { role: "gridcell", tabIndex: -1, title: `${op} ${dtype}: ${words.join(" → ")}` },
    results.length ? perRun.map((some) => mark(worstVerdict(some), failsGate(some))) : mark(NOT_RUN));
  const timed = timingsOf(group, op, dtype);
  if (timed.length) cell.append(ratio(meanSpeed(timed)));
  cell.classList.toggle("blank", !results.length);
  Object.assign(cell.dataset, { dtype: shortDtype(dtype), cell: `${group}|${op}|${dtype}` });
  cellContents.set(cell, { op, dtype, results, timed });
  return cell;
}

function matrixOf([title, results], state) {
  const group = state.differ ? results[0].suite : results[0].area;
  const rows = [...Map.groupBy(results, (result) => result.op)];
  const [shown, more] = shortened(rows, state, title);
  const isLookUp = state.search && !state.differ; // where a dtype that did not run is an answer too
  const dtypes = distinct([...(isLookUp ? DTYPE_ORDER : []), ...results.map((result) => result.dtype)]).sort((a, b) => dtypePlace(a) - dtypePlace(b) || byName(a, b));
  const row = ([op, members]) => element("tr", { role: "row" },
    element("th", { scope: "row", role: "rowheader" }, op),
    dtypes.map((dtype) => matrixCell(group, op, dtype, members.filter((result) => result.dtype === dtype))));
  const headings = dtypes.map((dtype) => element("abbr", { title: dtype }, shortDtype(dtype)));
  const grid = Object.assign(table("matrix", ["Op", ...headings], shown.map(row)), { role: "grid", ariaLabel: title });
  grid.classList.toggle("look-up", Boolean(isLookUp));
  grid.querySelector("td:not(.blank)").tabIndex = 0;
  return element("section", {}, element("h2", {}, `${title}: ${counted(rows.length, "op")}`), grid, more);
}

function matrixView(results, state) {
  const parts = state.differ ? groups(results, (result) => result.suite) : byArea(results);
  if (!parts.length) return element("h2", {}, "No op matches these filters");
  const hint = `A cell has the worst verdict of its suites${runs.length > 1 ? ", for each run in order" : ""}.`;
  return [quiet(`${hint} ${timings.length ? "Under it is the mean speed against the CPU. " : ""}Choose one for its details; arrow keys move.`), parts.map((part) => matrixOf(part, state))];
}

// Where the columns do not fit, each row wraps instead, with a dtype on each cell.
function fitMatrices() {
  for (const grid of document.querySelectorAll(".matrix")) {
    grid.classList.remove("wrapped");
    grid.classList.toggle("wrapped", grid.offsetWidth > grid.parentNode.offsetWidth);
  }
}

function cellDetails(cell) {
  const { op, dtype, results, timed } = cellContents.get(cell);
  const verdictLine = (run) => {
    const own = inRun(results, run), verdict = worstVerdict(own);
    return element("p", {}, run.name && `${run.name}: `, namedMark(verdict, failsGate(own)), `: ${VERDICTS.get(verdict)?.meaning ?? NOT_RUN_MEANING}`);
  };
  const needsLook = (unit) => failsGate(unit) || unit.some((result) => result.detail || result.host_ops.length);
  const rankOf = (unit) => VERDICTS.get(worstVerdict(unit)).rank;
  const units = distinct(results.map((result) => result.unit)).sort((a, b) => needsLook(b) - needsLook(a) || needsLook(a) * (rankOf(b) - rankOf(a)));
  return element("div", { role: "status" },
    element("h3", {}, `${op}, ${dtype === "any" ? "cases without one dtype" : dtype}`),
    results.length ? runs.toReversed().map(verdictLine) : element("p", {}, namedMark(NOT_RUN), `: ${NOT_RUN_MEANING}`),
    units.map((unit, index) => unitLine(element("b", {}, unit[0].suite), unit, !index || needsLook(unit))),
    timed.length && timingTable(timed));
}

// The one cell of its grid that Tab reaches.
function makeTabStop(cell) {
  cell.closest("table").querySelector('[tabindex="0"]').tabIndex = -1;
  cell.tabIndex = 0;
}

function openCell(name) {
  const cell = name && document.querySelector(`[data-cell="${CSS.escape(name)}"]`);
  const top = cell && cell.getBoundingClientRect().top;
  byId("cell")?.remove();
  document.querySelector(".chosen")?.classList.remove("chosen");
  if (!cell) return;
  const row = cell.parentNode;
  row.after(element("tr", { id: "cell" }, element("td", { colSpan: row.cells.length + 1 }, cellDetails(cell))));
  cell.classList.add("chosen");
  makeTabStop(cell);
  scrollBy(0, cell.getBoundingClientRect().top - top); // details that closed above must not move it
  for (const node of [byId("cell"), cell]) node.scrollIntoView({ block: "nearest" });
}

function neighbour(cell, key) {
  const cellsOf = (row) => [...row.querySelectorAll("[data-cell]")].filter((other) => other.checkVisibility());
  const rows = [...cell.parentNode.parentNode.rows].filter((row) => row.id !== "cell");
  const cells = cellsOf(cell.parentNode), column = cells.indexOf(cell);
  const inRow = (step) => {
    const others = cellsOf(rows[Math.min(Math.max(rows.indexOf(cell.parentNode) + step, 0), rows.length - 1)]);
    return others.find((other) => other.cellIndex >= cell.cellIndex) ?? others.at(-1);
  };
  const rowSteps = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10 };
  const inSameRow = { ArrowLeft: cells[column - 1] ?? cell, ArrowRight: cells[column + 1] ?? cell, Home: cells[0], End: cells.at(-1) };
  return key in rowSteps ? inRow(rowSteps[key]) : inSameRow[key];
}

// `choose` takes the name of the cell to open, or "" for none.
function listenToMatrices(parent, choose) {
  const toggle = (cell) => choose(cell.classList.contains("chosen") ? "" : cell.dataset.cell);
  parent.addEventListener("click", ({ target }) => {
    const cell = target.closest("[data-cell]");
    if (cell) toggle(cell);
  });
  parent.addEventListener("focusin", ({ target }) => target.dataset.cell && makeTabStop(target));
  // On the whole page, since a link opens a cell without the keyboard being in it.
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !byId("cell")) return;
    event.preventDefault(); // or the search box would be emptied too
    parent.querySelector(".chosen").focus();
    choose("");
  });
  parent.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (!target.dataset.cell || event.altKey || event.ctrlKey || event.metaKey) return;
    const next = neighbour(target, key);
    if (next) next.focus();
    else if (key === "Enter" || key === " ") toggle(target);
    else return;
    event.preventDefault();
  });
}
