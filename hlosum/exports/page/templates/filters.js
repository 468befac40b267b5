// The table's filters. Each is a flag, so `totals` has its count over the whole trace.
const totalOf = (flag, some, device) => some.reduce((sum, e) => sum + (totals[flag][totalsOf(e, device)] ?? 0), 0);
const ALL_EXECUTIONS = [...executions.step.keys()];

const FILTERS = new Map([
  ["rows", "All"],
  COMPARES && ["differs", data.mode === "diff" ? "Differing" : "Differing from a replica"],
  COMPARES && ["uncompared", "Not compared"],
  ...(data.measured ? [["nan", "With NaN"], ["non-finite", "With NaN or inf"]] : []),
  ...(data.mode === "diff" ? SIDES : []).flatMap((side) => [
    [side, `In ${side}`],
    data.measured && [`nan-${side}`, `With NaN in ${side}`],
    data.measured && [`non-finite-${side}`, `With NaN or inf in ${side}`],
  ]),
  marks.size && ["marked", "Marked"],
].filter(Boolean));

// Those of `order` that pass, in that order.
function passing(order, { show, search, device, execution, only }) {
  const [begin, end] = only ? rowsOf(execution) : [0, HELD], flag = FLAG[show] ?? 0, { flags } = rows;
  let kept = new Uint32Array(end - begin), count = 0;
  for (let n = 0; n < HELD; n++) {
    const i = order[n];
    if (i >= begin && i < end && (flags[i] & flag) === flag && isOn(i, device)) kept[count++] = i;
  }
  kept = kept.subarray(0, count);
  for (const test of searchTests(search)) kept = kept.filter((i) => test(i));
  return kept;
}
