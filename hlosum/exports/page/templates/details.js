// The selected row in full: each run's site, and its values on each device.
function siteFacts(i, side) {
  return {
    op: `#${sites.id[siteOf(i, side)]} ${textOf(i, "place", side)}`,
    line: textOf(i, "code", side),
    name: textOf(i, "stack", side),
    fuses: textOf(i, "fused", side),
  };
}

function facts(i) {
  const e = state.execution, steps = RUNS.map((side) => executions[`${side}.step`][e]);
  const renumbered = steps.length > 1 && !steps.includes(NONE) && steps[0] !== steps[1];
  const own = RUNS.filter((side) => siteOf(i, side)).map((side) => [side, siteFacts(i, side)]);
  const list = [["when", joined([stepOf(e), renumbered && `which is b's step ${steps[1]}`, whereOf(i)], ", ")]];
  for (const name of Object.keys(own[0][1])) {
    const alike = own.every(([, each]) => each[name] === own[0][1][name]);
    list.push(...(alike ? own.slice(0, 1) : own).map(([side, each]) => [alike ? name : `${name} in ${side}`, each[name]]));
  }
  return list.filter(([, text]) => text).flatMap(([label, text]) => [html("dt", {}, label), html("dd", {}, text)]);
}

const deviceButton = (i) => html("button", { onclick: () => select(i), "aria-current": i === state.record }, `device ${rows.device[i]}`);
const against = (i) => (data.mode === "replicas" && siteOf(i, "b") ? `, against device ${run.b.device[i]}` : "");

// Each is a heading, and a cell for a row and a side.
const DETAILS = [
  data.measured && ["type", (i, side) => textOf(i, "type", side)],
  ["checksum", checksum],
  ...(data.measured ? [
    ["min", (i, side) => exact(i, side, "min")],
    ["max", (i, side) => exact(i, side, "max")],
    ["rms", (i, side) => number(run[side].rms[i])],
    ...["nan", "inf", "zeros"].map((name) => [name, (i, side) => grouped(run[side][name][i])]),
  ] : []),
].filter(Boolean);

function valueRows(i, byDevice) {
  return RUNS.map((side, n) => html("tr", { class: joined([tone(i), i === state.record && "selected"], " ") },
    byDevice && !n && html("th", { rowspan: RUNS.length }, deviceButton(i)),
    RUNS.length > 1 && html("th", {}, html("b", { class: side }, side)),
    siteOf(i, side) ? DETAILS.map(([, cell]) => html("td", {}, cell(i, side))) : html("td", { colspan: DETAILS.length }, "no counterpart"),
    COMPARES && !n && html("td", { rowspan: RUNS.length, class: "status" }, comparison(i) + against(i))));
}

view(() => [state.record, state.execution], () => {
  const i = selection();
  $("#details .body").hidden = i === NONE;
  $("#details .note").hidden = i !== NONE;
  $("#details .note").textContent = `This page lacks ${titleOf(state.record)} in this step.\n${describeStep(state.execution)}`;
  $("#details h3 span").textContent = i === NONE ? "" : joined([titleOf(i), marks.get(i)]);
  if (i === NONE) return;
  const replicas = replicasOf(i), byDevice = rows.device[i] !== NONE && DEVICES.length > 1;
  const headings = [byDevice && "device", RUNS.length > 1 && "run", ...DETAILS.map(([name]) => name), COMPARES && "error"];
  $("#details dl").replaceChildren(...facts(i));
  refill($("#details table"), [
    html("tr", {}, headings.filter(Boolean).map((name) => html("th", { scope: "col" }, name))),
    ...replicas.flatMap((k) => valueRows(k, byDevice)),
  ], "[aria-current]");
});
