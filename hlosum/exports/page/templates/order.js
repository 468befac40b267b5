// Sorting as `hlosum show --sort` does: the most extreme number first, and unknown ones last.
// Of two runs, the more extreme counts.
function extreme(name, sign) {
  return (keys) => {
    const a = run.a[name], b = run[RUNS.at(-1)][name];
    for (let i = 0; i < keys.length; i++) {
      const x = sign * a[i], y = sign * b[i];
      keys[i] = y < x || x !== x ? y : x;
    }
  };
}

const each = (key) => (keys) => {
  for (let i = 0; i < HELD; i++) keys[i] = key(i);
};
const bySite = (name, sign = 1) => each((i) => sign * sites[name][run.a.site[i] || run.b.site[i]]);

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
  size: { fill: bySite("size", -1), descends: true },
  ...(COMPARES && {
    error: { fill: each((i) => (rows.flags[i] & FLAG.differs ? -(rows.error[i] || Number.MIN_VALUE) : -rows.error[i])), descends: true },
  }),
}));

const PROGRAM_ORDER = new Uint32Array(HELD);
for (let i = 0; i < HELD; i++) PROGRAM_ORDER[i] = i;

// Each key's `n`th word of `size`, with bits that sort as an unsigned integer's do.
function sortable(keys, bits, size, n, sign) {
  const word = new Int32Array(keys.length), top = n === size - 1 ? 1 << 31 : 0, flip = sign < 0 ? -1 : 0;
  for (let i = 0; i < word.length; i++) {
    const key = keys[i], own = bits[size * i + n];
    word[i] = key !== key ? -1 : (key > 0 ? own ^ top : key < 0 ? ~own : top) ^ flip;
  }
  return word;
}

// A stable radix sort by the low half of `word`, and then by the high half.
function byWord(order, word) {
  const low = new Uint32Array(0x10001), high = new Uint32Array(0x10001), count = order.length;
  for (let i = 0; i < count; i++) {
    low[(word[i] & 0xffff) + 1]++;
    high[(word[i] >>> 16) + 1]++;
  }
  for (let digit = 0; digit < 0xffff; digit++) {
    low[digit + 1] += low[digit];
    high[digit + 1] += high[digit];
  }
  const halfway = new Uint32Array(count), digits = new Uint16Array(count), sorted = new Uint32Array(count);
  for (let n = 0; n < count; n++) {
    const i = order[n], at = low[word[i] & 0xffff]++;
    halfway[at] = i;
    digits[at] = word[i] >>> 16;
  }
  for (let n = 0; n < count; n++) sorted[high[digits[n]]++] = halfway[n];
  return sorted;
}

function equal(x, y) {
  for (let i = 0; i < x.length; i++) if (x[i] < y[i] || x[i] > y[i]) return false;
  return true;
}

// Most keys are exact as a float32, which takes half the time.
function ordered(sort, reverse) {
  if (!sort) return PROGRAM_ORDER;
  const keys = new Float64Array(HELD);
  SORTS.get(sort).fill(keys);
  const narrow = new Float32Array(keys), size = equal(keys, narrow) ? 1 : 2;
  const bits = new Int32Array((size === 1 ? narrow : keys).buffer);
  let order = PROGRAM_ORDER;
  for (let n = 0; n < size; n++) order = byWord(order, sortable(keys, bits, size, n, reverse ? -1 : 1));
  return order;
}
