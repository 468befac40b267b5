// The table. Only the rows in view exist as elements, and the selected one, which stays at an edge.
const ROW = RUNS.length > 1 ? 34 : 24, viewport = $("#viewport");
let order = PROGRAM_ORDER, shown = order, selectedAt = NONE;

const widest = (texts, most) => Math.min(most, texts.reduce((size, text) => Math.max(size, String(text).length), 0));
const widestText = (field, most) => widest(Array.from(new Set(sites[field]), (n) => data.texts[n]), most);
const largestOf = (column) => column.reduce((most, value) => Math.max(most, value), 0);

// A cell gives a line for one side. Run b's is left out where it repeats a's, unless `both`.
const column = (name, width, cell, more) => ({ name, sort: name, width: Math.max(width, name.length + 1), cell, ...more });
const siteText = (name, most, more) => column(name, widestText(name, most), (i, side) => textOf(i, name, side), more);
const measure = (name, width) => column(name, width, (i, side) => number(run[side][name][i]), { right: true, both: true });
const COLUMNS = [
  series.length > 1 && column("function", widest(series.map(({ label }) => label), 16), (i) => seriesOf(executionOf(i)).label, { sort: "" }),
  executions.step.some(Boolean) &&
    column("step", widest([largestOf(executions.step)], 12), (i, side) => String(executions[`${side}.step`][executionOf(i)]), { right: true }),
  DEVICES.length > 1 && column("device", 3, (i) => (rows.device[i] === NONE ? "all" : String(rows.device[i])), { right: true }),
  data.trips.some(Boolean) && column("trip", widest(data.trips, 16), tripOf, { right: true }),
  column("site", widest([largestOf(sites.id)], 12), (i, side) => String(sites.id[siteOf(i, side)]), { right: true }),
  siteText("op", 26),
  data.measured && siteText("type", 22, { sort: "size" }),
  COMPARES && column("error", 12, comparison, { right: true, kind: "status" }),
  RUNS.length > 1 && column("", 2, (_, side) => html("b", { class: side }, side), { both: true, kind: "run" }),
  ...(data.measured ? [measure("min", 10), measure("max", 10), measure("nan", 6), measure("inf", 6)] : []),
  column("checksum", data.measured ? 16 : 8, checksum, { both: true }),
  widestText("source", 1) && siteText("source", 24),
  siteText("name", 16, { grows: true }),
].filter(Boolean);

function tableCell(i, { cell, both, right, kind }) {
  const lines = RUNS.map((side) => (siteOf(i, side) || kind === "run" ? cell(i, side) : ""));
  const differ = lines.length > 1 && lines.every(Boolean) && lines[0] !== lines[1];
  const listed = both || differ ? lines : [lines.find(Boolean) ?? ""];
  const attributes = { role: "gridcell", class: joined([kind, right && "right", differ && "apart"], " ") };
  return html("div", attributes, listed.map((line) => html("div", {}, line)));
}

function tableRow(i, at, top, kind) {
  return html("div", {
    role: "row", class: joined(["row", tone(i), kind], " "), id: i === state.record && "selected",
    "aria-selected": i === selection(), "aria-rowindex": at !== NONE && at + 2, title: textOf(i, "stack"), style: `top: ${top}px`,
    onclick: () => (kind ? revealSelected() : select(i)),
  }, COLUMNS.map((each) => tableCell(i, each)));
}

function drawRows() {
  const { scrollTop, clientHeight } = viewport, first = Math.max(0, Math.floor(scrollTop / ROW) - 2);
  const inView = Array.from(shown.subarray(first, first + Math.ceil(clientHeight / ROW) + 4), (i, n) => [i, first + n]);
  const top = selectedAt * ROW, below = selectedAt === NONE || top + ROW > scrollTop + clientHeight + 1;
  const pinned = selection() !== NONE && (below || top < scrollTop - 1);
  const listed = inView.filter(([i]) => !(pinned && i === state.record));
  $("#spacer").replaceChildren(...listed.map(([i, at]) => tableRow(i, at, at * ROW)));
  const kind = selectedAt === NONE ? "pinned excluded" : "pinned";
  $("#pinned").replaceChildren(...(pinned ? [tableRow(state.record, selectedAt, below ? clientHeight - ROW : 0, kind)] : []));
}

function revealSelected() {
  if (selectedAt !== NONE) reveal(viewport, selectedAt * ROW, ROW);
  drawRows();
}

// The most extreme first, then the reverse, then program order again.
function heading({ name, sort, right }) {
  if (!sort) return html("div", { role: "columnheader" }, name);
  const active = state.sort === sort, descends = Boolean(SORTS.get(sort).descends) !== state.reverse;
  const next = !active ? { sort, reverse: false } : state.reverse ? { sort: "", reverse: false } : { reverse: true };
  return html("div", { role: "columnheader", class: right && "right", "aria-sort": active && (descends ? "descending" : "ascending") },
    html("button", { "data-sort": sort, onclick: () => change(next) }, name, active && (descends ? "↓" : "↑")));
}

function drawCounts() {
  const some = state.only ? [state.execution] : ALL_EXECUTIONS, total = (flag) => totalOf(flag, some, state.device);
  $("#show").replaceChildren(...Array.from(FILTERS, ([value, text]) => html("option", { value }, `${text} (${grouped(total(value))})`)));
  $("#show").value = state.show;
  const searched = state.search.trim(), matched = searched ? shown.length : total(state.show);
  const lacking = searched ? some.some(leftOut) : matched - shown.length;
  $("#count").textContent = `${grouped(matched)} of ${grouped(total("rows"))}`;
  $("#lacking").textContent = !lacking ? "" : searched ? "Only the rows in this page were searched." : `This page holds ${grouped(shown.length)} of them.`;
}

view(() => [state.sort, state.reverse], () => {
  order = ordered(state.sort, state.reverse);
  refill($("#head"), COLUMNS.map(heading), `[data-sort="${document.activeElement.dataset.sort}"]`);
});

// A new sort is read from its top. Otherwise the table goes to the selected row.
let lastSort;
const filtering = () => [state.show, state.search, state.device, state.only && state.execution];
const listing = () => [state.sort, state.reverse, ...filtering()];
view(listing, () => {
  shown = passing(order, state);
  $("#spacer").style.height = `${(shown.length + 1) * ROW}px`;
  viewport.ariaRowCount = shown.length + 1;
  viewport.scrollTop = 0;
});
view(filtering, drawCounts);
view(() => [...listing(), state.record, state.execution], () => {
  const sort = JSON.stringify([state.sort, state.reverse]), sorted = lastSort && sort !== lastSort && state.sort;
  lastSort = sort;
  selectedAt = selection() === NONE ? NONE : shown.indexOf(state.record);
  $("#excluded").hidden = selection() === NONE || selectedAt !== NONE;
  if (sorted) drawRows();
  else revealSelected();
});
view(() => [state.search, state.only], () => {
  if ($("#search").value !== state.search) $("#search").value = state.search;
  $("#only").checked = state.only;
});

$("#table").style.setProperty("--row", `${ROW}px`);
$("#table").style.setProperty("--columns", COLUMNS.map(({ width, grows }) => (grows ? `minmax(${width}ch, 1fr)` : `${width + 0.2}ch`)).join(" "));
$("#only").parentElement.hidden = ALL_EXECUTIONS.length < 2;
$("#search").oninput = ({ target }) => change({ search: target.value }, "search");
$("#show").onchange = ({ target }) => change({ show: target.value });
$("#only").onchange = ({ target }) => change({ only: target.checked });
viewport.onscroll = drawRows;
viewport.onkeydown = (event) => {
  const page = Math.floor(viewport.clientHeight / ROW) - 1;
  const move = (by) => () => shown.length && select(shown[clamp(selectedAt + by, 0, shown.length - 1)], "move");
  onKey(event, { ArrowUp: move(-1), ArrowDown: move(1), PageUp: move(-page), PageDown: move(page), Home: move(-Infinity), End: move(Infinity) });
};
