// The plots along the program: the chosen execution, with an item for each site and trip.
const anyType = (e) => !totals.float[totalsOf(e)];

// The row of some places that a click means: the most telling, and if it can, on the same device.
function mostTelling(from, to) {
  const end = rowAt(state.execution, to), device = rows.device[state.record];
  let best = NONE, most = -1;
  for (let i = rowAt(state.execution, from); i < end; i++) {
    const score = 4 * has(i, "marked") + 2 * isAlarming(i) + (rows.device[i] === device);
    if (isOn(i, state.device) && score > most) [best, most] = [i, score];
  }
  return best;
}

const programAxis = {
  unit: "record",
  zoom: "zoom",
  get count() {
    return executions.places[state.execution];
  },
  get current() {
    return selection() === NONE ? NONE : rows.place[state.record];
  },
  first: 0,
  label: grouped,
  describe(from, to) {
    const i = mostTelling(from, to);
    if (i === NONE) return leftOut(state.execution) ? "Not in this page" : "Not on this device";
    const more = to - from > 1 && `one of ${grouped(to - from)} here: drag to zoom`;
    return joined([titleOf(i), textOf(i, "source"), COMPARES && comparison(i), ...valuesOfRuns(i), more], "\n");
  },
  choose(from, to) {
    const i = mostTelling(from, to);
    if (i !== NONE) select(i);
  },
  move(by) {
    const [begin, end] = rowsOf(state.execution), own = selection() === NONE ? NONE : state.record;
    const device = state.device === NONE ? rows.device[state.record] : state.device;
    const jumps = !Number.isFinite(by) || own === NONE, step = Math.sign(by) * (Number.isFinite(by) ? 1 : -1);
    for (let i = jumps ? (step > 0 ? begin : end - 1) : own + step; i >= begin && i < end; i += step) {
      if (isOn(i, device) && (jumps || rows.place[i] !== rows.place[own])) return select(i, "move");
    }
  },
};

function programBins(newBins) {
  const bins = newBins(), { execution, device } = state, any = anyType(execution), { place } = rows;
  const held = new Uint32Array(bins.count), first = rowAt(execution, bins.from), end = rowAt(execution, bins.to);
  for (let i = first; i < end; i++) {
    const bin = bins.of(place[i]);
    if (i === first || place[i] !== place[i - 1]) held[bin]++;
    if (isOn(i, device)) bins.addRow(bin, i, any);
  }
  held.forEach((count, bin) => (bins.lacking[bin] = count < bins.items(bin)[1] - bins.items(bin)[0]));
  return [bins];
}

plotPair("program", programAxis, {
  shown: () => true,
  reads: () => [state.execution],
  binned: programBins,
  pins: () => data.marks.slice(0, 1).filter(([i]) => executionOf(i) === state.execution).map(([i, text]) => [rows.place[i], text]),
});
