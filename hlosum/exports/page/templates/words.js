// How the views spell numbers and rows.
const SIDE_NAMES = data.mode === "replicas" ? { a: "own", b: "replica" } : { a: "a", b: "b" };
const grouped = (count) => String(count).replace(/\B(?=(\d{3})+$)/g, ",");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const joined = (parts, between = " · ") => parts.filter(Boolean).join(between);

function number(value, digits = 4) {
  if (Number.isNaN(value)) return "–";
  if (!Number.isFinite(value)) return "inf";
  const size = Math.abs(value), short = Number(value.toPrecision(digits));
  if (Number.isInteger(value) && size < 1e6) return String(value);
  const fits = size >= 1e-3 && Math.abs(short) < Math.min(10 ** digits, 1e6);
  return fits ? String(short) : short.toExponential().replace("e+", "e");
}

// A record's `min` or `max`, with all the digits that its type needs.
function exact(i, side, name) {
  const value = run[side][name][i], type = textOf(i, "type", side);
  if (Number.isNaN(value)) return "–";
  if (/^(u?int|bool)/.test(type)) return String(BigInt(value) + BigInt(run[side][`${name}Rest`][i]));
  const read = /^(float64|complex128)/.test(type) ? Number : Math.fround;
  let digits = 4;
  while (digits < 17 && read(Number(value.toPrecision(digits))) !== value) digits++;
  return number(value, digits);
}

function checksum(i, side) {
  const word = (n) => run[side].checksum[2 * i + n].toString(16).padStart(8, "0");
  return (data.measured ? word(1) : "") + word(0);
}

function values(i, side) {
  if (!data.measured) return checksum(i, side);
  const { nan, inf, min, max } = run[side];
  const special = joined([nan[i] && `${grouped(nan[i])} NaN`, inf[i] && `${grouped(inf[i])} inf`], ", ");
  return special || `${number(min[i], 3)} … ${number(max[i], 3)}`;
}

const valuesOfRuns = (i) => SIDES.filter((side) => siteOf(i, side)).map(
  (side) => `${COMPARES ? `${SIDE_NAMES[side]}: ` : ""}${values(i, side)}`,
);

function comparison(i) {
  if (has(i, "error-nan")) return "NaNs differ";
  if (has(i, "error-inf")) return "infs differ";
  if (!has(i, "uncompared")) {
    return rows.error[i] > 0 ? number(rows.error[i], 3) : ["same", "close", "differs"].find((flag) => has(i, flag));
  }
  if (data.mode === "replicas") return "not compared";
  if (siteOf(i, "a") && siteOf(i, "b")) return "other shape";
  return SIDES.some((side) => executions[`${side}.step`][executionOf(i)] === NONE) ? `only in ${sideOf(i)}` : "unpaired";
}

// The class that gives a row its colour.
function tone(i) {
  if (marks.has(i)) return "mark";
  if (COMPARES) return ["differs", "same", "close", "uncompared"].find((flag) => has(i, flag));
  return has(i, "nan") ? "nan" : has(i, "non-finite") ? "inf" : "plain";
}

const isAlarming = (i) => (rows.flags[i] & (FLAG.marked | FLAG.differs | FLAG["non-finite"])) !== 0;
const tripOf = (i, side = sideOf(i)) => data.trips[run[side].trip[i]];
const opOf = (i) => `#${sites.id[siteOf(i)]} ${textOf(i, "op")}`;
const whereOf = (i) => joined([tripOf(i) && `trip ${tripOf(i)}`, rows.device[i] !== NONE && DEVICES.length > 1 && `device ${rows.device[i]}`], ", ");
const titleOf = (i) => joined([opOf(i), whereOf(i)], ", ");
const stepOf = (e) => `${seriesOf(e).label}, step ${executions.step[e]}`;
