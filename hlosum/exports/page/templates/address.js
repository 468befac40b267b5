// The address holds the state, so a reload, Back and a link all restore it.
const PAUSE_MS = 100; // browsers ignore a page that rewrites its address too often
const MEASURES = new Map(Object.entries({
  rms: "Root mean square",
  largest: "Largest magnitude",
  zeros: "Share of zeros",
  of_limit: "Share of the float16 or float8 limit",
}));

function addressOf({ record, execution, ...rest }) {
  const query = new URLSearchParams({ record, step: executions.step[execution] });
  if (series.length > 1) query.set("function", executions.series[execution]);
  for (const [name, value] of Object.entries(rest)) {
    if (value !== START[name]) query.set(name, Array.isArray(value) ? value.join("-") : value);
  }
  return `#${query}`;
}

// Whatever makes no sense for this page is left at its default.
function stateOf(address) {
  const query = new URLSearchParams(address.slice(1));
  const integer = (name) => (/^\d+$/.test(query.get(name)) ? Number(query.get(name)) : NaN);
  const among = (name, choices, value = query.get(name)) => ([...choices].includes(value) ? value : START[name]);
  const span = (name, count) => {
    const [from, to] = /^(\d+)-(\d+)$/.exec(query.get(name))?.slice(1).map(Number) ?? [];
    return from < to && to <= count ? [from, to] : null;
  };
  const record = integer("record") < HELD ? integer("record") : START.record, own = executionOf(record);
  const candidates = (series[integer("function")] ?? seriesOf(own)).executions;
  const inStep = candidates.filter((e) => executions.step[e] === integer("step"));
  const execution = inStep.includes(own) ? own : inStep[0] ?? own;
  return settled(START, {
    record,
    execution,
    device: among("device", DEVICES, integer("device")),
    show: among("show", FILTERS.keys()),
    search: query.get("search") ?? "",
    only: query.get("only") === "true",
    sort: among("sort", SORTS.keys()),
    reverse: query.get("reverse") === "true",
    zoom: span("zoom", executions.places[execution]),
    steps: span("steps", seriesOf(execution).executions.length),
    measure: among("measure", MEASURES.keys()),
    side: among("side", RUNS),
  });
}

let written = { gesture: undefined, time: 0 }, waiting;

function writeAddress(how, address) {
  waiting = undefined;
  written.time = performance.now();
  try {
    if (address !== location.hash) history[how](null, "", address);
  } catch {
    // A sandboxed frame has no address to write, and the page works without one.
  }
}

listeners.push((gesture) => {
  const continues = gesture && gesture === written.gesture, address = addressOf(state);
  if (waiting) {
    clearTimeout(waiting.timer);
    if (!continues) writeAddress("replaceState", waiting.address);
  }
  written.gesture = gesture;
  if (continues && performance.now() - written.time < PAUSE_MS) {
    waiting = { address, timer: setTimeout(writeAddress, PAUSE_MS, "replaceState", address) };
  } else writeAddress(continues ? "replaceState" : "pushState", address);
});

function readAddress() {
  clearTimeout(waiting?.timer);
  waiting = written.gesture = undefined;
  state = stateOf(location.hash);
  render();
}
