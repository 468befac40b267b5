// The bar that stays in view: the function, the step, the device, and what is selected.
$("#function").append(...series.map(({ label }, value) => html("option", { value }, label)));
$("#device").append(...DEVICES.map((value) => html("option", { value }, `Device ${value}`)));
$("#function").hidden = series.length < 2;
$("#device").hidden = DEVICES.length < 2;

function goToStep(candidates, step) {
  const away = (e) => Math.abs(executions.step[e] - step);
  change({ execution: candidates.reduce((best, e) => (away(e) < away(best) ? e : best)) });
}

$("#function").onchange = ({ target }) => goToStep(series[target.value].executions, executions.step[state.execution]);
$("#device").onchange = ({ target }) => change({ device: Number(target.value) });
$("#step").onchange = ({ target }) => {
  if (/^\d+$/.test(target.value.trim())) goToStep(ownSteps(), Number(target.value));
  target.value = executions.step[state.execution];
};
$("#earlier").onclick = () => stepAxis.move(-1);
$("#later").onclick = () => stepAxis.move(1);
$("#step").onkeydown = (event) => onKey(event, { ArrowUp: $("#later").onclick, ArrowDown: $("#earlier").onclick });

const markButton = ([i, label]) => html("button", { "data-row": i, title: titleOf(i) }, label === "culprit" ? "Go to the culprit" : `${label}: ${titleOf(i)}`);
$("#toolbar").append(...data.marks.slice(0, 1).map(markButton));
$("#marks").append(...data.marks.slice(1).map(markButton));
for (const button of document.querySelectorAll("[data-row]")) button.onclick = () => select(Number(button.dataset.row));

view(() => [state.record, state.execution, state.device], () => {
  const i = selection(), device = state.device !== NONE && `device ${state.device}`;
  $("#toolbar").hidden = false;
  $("#stepper").hidden = ownSteps().length < 2;
  $("#function").value = executions.series[state.execution];
  $("#step").value = executions.step[state.execution];
  $("#device").value = state.device;
  $("#chosen").textContent = i === NONE ? "The selected site is not in this page at this step" : joined([titleOf(i), textOf(i, "source")]);
  for (const each of document.querySelectorAll(".this-step")) each.textContent = joined([stepOf(state.execution), device], ", ");
  for (const each of document.querySelectorAll(".all-steps")) each.textContent = joined([seriesOf(state.execution).label, device], ", ");
  for (const each of document.querySelectorAll("#frontier [data-row]")) each.ariaCurrent = Number(each.dataset.row) === i;
});
