// The plots across steps: totals of each execution of a function, and over them the selected site.

function mostTellingStep(from, to) {
  const some = ownSteps().slice(from, to);
  const first = (flag) => some.find((e) => totals[flag][totalsOf(e, state.device)]);
  return first("marked") ?? first("nan") ?? first("differs") ?? some.find((e) => !leftOut(e)) ?? some[0];
}

function describeStep(e) {
  const t = totalsOf(e, state.device), total = (name) => totals[name][t];
  if (t === NONE) return `${stepOf(e)}\nNot on this device`;
  const some = (flag, text) => total(flag) && `${grouped(total(flag))} ${text}`;
  const ranges = (data.measured ? RUNS : []).map((side) => {
    const counts = [some(`nan-${side}`, "with NaN"), some(`non-finite-${side}`, "with NaN or inf")];
    const text = joined([`${number(total(`${side}.min`))} … ${number(total(`${side}.max`))}`, ...counts], ", ");
    return `${RUNS.length > 1 ? `${side}: ` : ""}${total(side) ? text : "no such step"}`;
  });
  const compared = [some("differs", "differ"), some("close", "close"), some("same", "same"), some("uncompared", "not compared")];
  return joined([
    stepOf(e),
    COMPARES && joined(compared, ", "),
    total("largest") > 0 && `error: median ${number(total("median"), 3)}, largest ${number(total("largest"), 3)}`,
    ...ranges,
    leftOut(e) && `${counted(leftOut(e), "row")} not in this page`,
  ], "\n");
}

const stepAxis = {
  unit: "step",
  zoom: "steps",
  get count() {
    return ownSteps().length;
  },
  get current() {
    return ownSteps().indexOf(state.execution);
  },
  get first() {
    return executions.step[ownSteps()[0]];
  },
  label: (item) => grouped(executions.step[ownSteps()[item]]),
  describe: (from, to) => describeStep(mostTellingStep(from, to)),
  choose: (from, to) => change({ execution: mostTellingStep(from, to) }),
  move: (by) => change({ execution: ownSteps()[clamp(stepAxis.current + by, 0, stepAxis.count - 1)] }, "move"),
};

const selectedTrack = () => sites.track[siteOf(state.record)];

function stepBins(newBins) {
  const all = newBins(), own = newBins(), steps = ownSteps(), track = selectedTrack();
  const device = rows.device[state.record], ours = run.a.site, theirs = run.b.site;
  for (let item = all.from; item < all.to; item++) {
    const e = steps[item], bin = all.of(item), t = totalsOf(e, state.device), end = executions.begin[e + 1];
    if (t !== NONE) all.addTotals(bin, t);
    all.lacking[bin] |= leftOut(e) > 0;
    for (let i = executions.begin[e]; i < end; i++) {
      if (sites.track[ours[i] || theirs[i]] === track && isOn(i, device)) own.addRow(bin, i, true);
    }
  }
  return [all, own];
}

plotPair("steps", stepAxis, {
  shown: () => ownSteps().length > 1,
  reads: () => [executions.series[state.execution], selectedTrack(), rows.device[state.record]],
  binned: stepBins,
  pins: () => data.marks.slice(0, 1).map(([i, text]) => [ownSteps().indexOf(executionOf(i)), text]),
});
