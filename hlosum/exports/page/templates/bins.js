// What a plot draws: for each column, the spans of its items' errors and values, and their flags.
class Spans {
  constructor(count) {
    this.low = new Float64Array(count).fill(Infinity);
    this.high = new Float64Array(count).fill(-Infinity);
  }

  add(bin, low, high) {
    if (low < this.low[bin]) this.low[bin] = low;
    if (high > this.high[bin]) this.high[bin] = high;
  }
}

// For each entry of `totals`, the flags that any of its rows has.
const anyFlags = new Int32Array(totals.rows.length);
for (const [name, flag] of Object.entries(FLAG)) totals[name].forEach((count, t) => count && (anyFlags[t] |= flag));

class Bins {
  // Items `from` up to `to` share at most `most` columns.
  constructor([from, to], most) {
    Object.assign(this, { from, to, count: Math.max(1, Math.min(to - from, most)) });
    for (const name of ["differs", "close", "a", "b"]) this[name] = new Spans(this.count);
    this.flags = new Int32Array(this.count);
    this.lacking = new Uint8Array(this.count); // whether the page lacks some of its rows
  }

  of(item) {
    return Math.floor(((item - this.from) * this.count) / (this.to - this.from));
  }

  items(bin) {
    return [bin, bin + 1].map((n) => this.from + Math.ceil((n * (this.to - this.from)) / this.count));
  }

  // Integers would swamp the floats' ranges, so they count only if `anyType`.
  addRow(bin, i, anyType) {
    const flags = rows.flags[i], error = COMPARES ? rows.error[i] : 0;
    this.flags[bin] |= flags;
    if (error > 0 && error < Infinity) (flags & FLAG.differs ? this.differs : this.close).add(bin, error, error);
    if (!anyType && !(flags & FLAG.float)) return;
    this.a.add(bin, run.a.min[i], run.a.max[i]);
    if (COMPARES) this.b.add(bin, run.b.min[i], run.b.max[i]);
  }

  addTotals(bin, t) {
    this.flags[bin] |= anyFlags[t];
    (totals.differs[t] ? this.differs : this.close).add(bin, totals.median[t], totals.largest[t]);
    this.a.add(bin, totals["a.min"][t], totals["a.max"][t]);
    this.b.add(bin, totals["b.min"][t], totals["b.max"][t]);
  }
}
