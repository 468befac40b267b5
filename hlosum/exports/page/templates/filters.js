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
  const tests = searchTests(search);
  if (!only && !flag && device === NONE && !tests.length) return order;
  const passes = new Uint8Array(HELD), kept = new Uint32Array(end - begin);
  for (let i = begin; i < end; i++) passes[i] = (flags[i] & flag) === flag && isOn(i, device) ? 1 : 0;
  for (const test of tests) for (let i = begin; i < end; i++) if (passes[i] && !test(i)) passes[i] = 0;
  let count = 0;
  for (let n = 0; n < HELD; n++) if (passes[order[n]]) kept[count++] = order[n];
  return kept.subarray(0, count);
}
