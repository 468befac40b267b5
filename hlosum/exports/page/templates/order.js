// Sorting as `hlosum show --sort` does: the most extreme number first, and unknown ones last.
// Of two runs, the more extreme counts.
function extreme(name, sign, ofSite = false) {
  return (keys) => {
    keys.fill(NaN);
    for (const side of RUNS) {
      const { site } = run[side], column = ofSite ? sites[name] : run[side][name];
      for (let i = 0; i < HELD; i++) {
        const key = site[i] ? sign * column[ofSite ? site[i] : i] : NaN;
        if (key < keys[i] || (keys[i] !== keys[i] && key === key)) keys[i] = key;
      }
    }
  };
}

const each = (key) => (keys) => {
  for (let i = 0; i < HELD; i++) keys[i] = key(i);
};
const bySite = (name) => each((i) => sites[name][run.a.site[i] || run.b.site[i]]);

// Each fills in keys, of which the least goes first.
const SORTS = new Map(Object.entries({
  step: { fill: (keys) => executions.step.forEach((step, e) => keys.fill(step, ...rowsOf(e))) },
  device: { fill: (keys) => keys.set(rows.device) },
  trip: { fill: (keys) => keys.set(rows.trip) },
  site: { fill: bySite("id") },
  op: { fill: bySite("opRank") },
  name: { fill: bySite("nameRank") },
  source: { fill: bySite("sourceRank") },
  checksum: { fill: each((i) => run[sideOf(i)].checksum[2 * i + Number(data.measured)]) },
  min: { fill: extreme("min", 1) },
  max: { fill: extreme("max", -1), descends: true },
  nan: { fill: extreme("nan", -1), descends: true },
  inf: { fill: extreme("inf", -1), descends: true },
  size: { fill: extreme("size", -1, true), descends: true },
  ...(COMPARES && {
    error: { fill: each((i) => (rows.flags[i] & FLAG.differs ? -(rows.error[i] || Number.MIN_VALUE) : -rows.error[i])), descends: true },
  }),
}));

const PROGRAM_ORDER = new Uint32Array(HELD);
for (let i = 0; i < HELD; i++) PROGRAM_ORDER[i] = i;

// Gives the keys bits that sort as unsigned integers do.
function sortable(keys, sign) {
  const words = new Int32Array(keys.buffer);
  for (let i = 0; i < HELD; i++) {
    const key = keys[i] * sign + 0;
    keys[i] = Math.abs(key);
    if (key !== key) [words[2 * i], words[2 * i + 1]] = [0, -1];
    else if (key >= 0) words[2 * i + 1] |= 1 << 31;
    else {
      words[2 * i] = -words[2 * i];
      words[2 * i + 1] = (~words[2 * i + 1] + (words[2 * i] === 0)) & ~(1 << 31);
    }
  }
  return new Uint16Array(keys.buffer);
}

// One stable pass of a radix sort. False if it would move nothing.
function byDigit(digits, position, from, to) {
  const starts = new Uint32Array(0x10001);
  for (let i = 0; i < HELD; i++) starts[digits[4 * i + position] + 1]++;
  if (starts[digits[position] + 1] === HELD) return false;
  for (let digit = 0; digit < 0xffff; digit++) starts[digit + 1] += starts[digit];
  for (let n = 0; n < HELD; n++) to[starts[digits[4 * from[n] + position]]++] = from[n];
  return true;
}

function ordered(sort, reverse) {
  if (!sort) return PROGRAM_ORDER;
  const keys = new Float64Array(HELD);
  SORTS.get(sort).fill(keys);
  const digits = sortable(keys, reverse ? -1 : 1);
  let order = PROGRAM_ORDER.slice(), spare = new Uint32Array(HELD);
  for (let position = 0; position < 4; position++) {
    if (byDigit(digits, position, order, spare)) [order, spare] = [spare, order];
  }
  return order;
}
