// The columns that data.py wrote, and ways to find a row in them.
const data = JSON.parse($("#data").textContent);
const ARRAYS = {
  u1: Uint8Array, i1: Int8Array, u2: Uint16Array, i2: Int16Array,
  u4: Uint32Array, i4: Int32Array, f4: Float32Array, f8: Float64Array,
};
const NONE = -1;

function bytesOf(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return bytes;
}

async function unpacked(packed) {
  const columns = {};
  for (const [name, { type, xor, deflated, text }] of Object.entries(packed)) {
    let bytes = bytesOf(text);
    if (deflated) {
      const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
      bytes = new Uint8Array(await new Response(stream).arrayBuffer());
    }
    const base = xor ? new Uint8Array(columns[`a.${name.slice(2)}`].buffer) : [];
    for (let i = 0; i < base.length; i++) bytes[i] ^= base[i];
    columns[name] = new ARRAYS[type](bytes.buffer);
  }
  return columns;
}

const [rows, sites, executions, totals, edges] = await Promise.all(
  ["rows", "sites", "executions", "totals", "edges"].map((name) => unpacked(data.tables[name])),
);
for (const map of data.heat) map.columns = await unpacked(map.columns);
delete data.tables;

const HELD = rows.flags.length;
const FLAG = Object.fromEntries(data.flags.map((name, n) => [name, 1 << n]));
const COMPARES = data.mode !== "single";
const SIDES = COMPARES ? ["a", "b"] : ["a"];
// The sides whose records are the page's own. A replica's also has a row to itself.
const RUNS = data.mode === "diff" ? SIDES : ["a"];
const DEVICES = [...new Set(totals.device)].filter((device) => device !== NONE).sort((x, y) => x - y);

const ofSide = (columns, side) => Object.fromEntries(
  Object.entries(columns).filter(([name]) => name.startsWith(`${side}.`)).map(([name, x]) => [name.slice(2), x]),
);
const run = { a: { ...ofSide(rows, "a"), device: rows.device, trip: rows.trip }, b: ofSide(rows, "b") };
const marks = new Map(data.marks);

const has = (i, flag) => (rows.flags[i] & FLAG[flag]) !== 0;
const sideOf = (i) => (run.a.site[i] ? "a" : "b");
const siteOf = (i, side = sideOf(i)) => run[side].site[i];
const textOf = (i, field, side) => data.texts[sites[field][siteOf(i, side)]];
const executionOf = (i) => bisect(executions.step.length, (e) => executions.begin[e + 1] > i);
const rowsOf = (e) => [executions.begin[e], executions.begin[e + 1]];
const isOn = (i, device) => device === NONE || rows.device[i] === NONE || rows.device[i] === device;

// Each function's executions, by step.
const series = data.series.map((each) => ({ ...each, executions: [] }));
executions.series.forEach((n, e) => series[n].executions.push(e));
for (const each of series) each.executions.sort((x, y) => executions.step[x] - executions.step[y]);
const seriesOf = (e) => series[executions.series[e]];

// The entry of `totals` for an execution as one device has it, or as all do; or else NONE.
const firstTotals = new Uint32Array(executions.step.length + 1).fill(totals.rows.length);
totals.device.forEach((device, t) => device === NONE && (firstTotals[totals.execution[t]] = t));
function totalsOf(e, device = NONE) {
  const first = firstTotals[e];
  if (device === NONE || firstTotals[e + 1] === first + 1) return first;
  const found = totals.device.subarray(first, firstTotals[e + 1]).indexOf(device);
  return found < 0 ? NONE : first + found;
}
const leftOut = (e) => totals.rows[totalsOf(e)] - (executions.begin[e + 1] - executions.begin[e]);

// The first row of an execution that is at `place` or after it.
function rowAt(e, place) {
  const [begin, end] = rowsOf(e);
  return begin + bisect(end - begin, (n) => rows.place[begin + n] >= place);
}

// The rows of one site and trip, on every device.
function replicasOf(i) {
  const e = executionOf(i), first = rowAt(e, rows.place[i]);
  return Array.from({ length: rowAt(e, rows.place[i] + 1) - first }, (_, n) => first + n);
}
