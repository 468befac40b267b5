// The one state that every view shows. A view changes it through `change` alone.
const FIRST_RECORD = data.marks[0]?.[0] ?? Math.max(0, executions.begin.find((begin) => begin > 0) - 1);
const START = {
  record: FIRST_RECORD, // the selected row; or, in a step of which the page lacks it, the last one
  execution: executionOf(FIRST_RECORD),
  device: NONE,
  show: "rows",
  search: "",
  only: false, // whether the table keeps to `execution`
  sort: "",
  reverse: false,
  zoom: null, // [from, to), in places along the program
  steps: null, // likewise, in positions among the function's executions
  measure: "rms",
  side: RUNS.at(-1), // of the heat map
};
let state = START;
const views = [];

const ownSteps = () => seriesOf(state.execution).executions;
const selection = () => (executionOf(state.record) === state.execution ? state.record : NONE);

// `draw` runs whenever something in the list that `reads` returns has changed.
function view(reads, draw) {
  let last;
  views.push(() => {
    const now = JSON.stringify(reads());
    if (now !== last) draw();
    last = now;
  });
}

function render() {
  for (const update of views) update();
}

// The row of an execution that is most like `i`: of its site, then on its device, then on its trip.
function counterpart(i, e, device) {
  const [begin, end] = rowsOf(e), track = sites.track[siteOf(i)];
  const own = device === NONE ? rows.device[i] : device;
  let best = NONE, most = 0;
  for (let k = begin; k < end; k++) {
    if (sites.track[run.a.site[k] || run.b.site[k]] !== track) continue;
    const score = 1 + 2 * isOn(k, own) + (rows.trip[k] === rows.trip[i]);
    if (score > most) [best, most] = [k, score];
  }
  if (best !== NONE) return best;
  if (begin === end || (leftOut(e) && executions.series[e] === executions.series[executionOf(i)])) return i;
  const share = rows.place[i] / executions.places[executionOf(i)];
  const near = replicasOf(Math.min(rowAt(e, share * executions.places[e]), end - 1));
  return near.find((k) => isOn(k, own)) ?? near[0];
}

// A span of the same length that includes `at`, within `count` items.
function including(span, at, count) {
  const length = span && span[1] - span[0];
  if (!span || length >= count) return null;
  const from = clamp(at >= span[0] && at < span[1] ? span[0] : at - (length >> 1), 0, count - length);
  return [from, from + length];
}

// The state after `changes`, with the selection, the step, the device and the zooms in agreement.
function settled(before, changes) {
  const next = { ...before, ...changes };
  if ("record" in changes && !("execution" in changes)) {
    next.execution = executionOf(next.record);
    if (!isOn(next.record, next.device)) next.device = rows.device[next.record];
  } else if (executionOf(next.record) !== next.execution || !isOn(next.record, next.device)) {
    next.record = counterpart(next.record, next.execution, next.device);
  }
  if (next.record !== before.record || next.execution !== before.execution) {
    const own = seriesOf(next.execution).executions;
    if (!("zoom" in changes)) next.zoom = including(next.zoom, rows.place[next.record], executions.places[next.execution]);
    if (!("steps" in changes)) next.steps = including(next.steps, own.indexOf(next.execution), own.length);
  }
  return next;
}

const listeners = [];

// A run of changes with one `gesture`, such as typing, is one entry in the browser's history.
function change(changes, gesture) {
  state = settled(state, changes);
  render();
  for (const listener of listeners) listener(gesture);
}

const select = (record, gesture) => change({ record }, gesture);
