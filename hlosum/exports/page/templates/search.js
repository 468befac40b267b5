// A search is words, each of which a row must have in something that the page prints of it.
const SEARCHED = ["op", "type", "source", "place", "stack", "code", "fused", "layer"];
let lowered;

// A number after `:` is a line, so `train.py:3` does not match line 31.
function holds(text, word) {
  const whole = /:\d+$/.test(word);
  for (let at = text.indexOf(word); at >= 0; at = text.indexOf(word, at + 1)) {
    if (!whole || !/\d/.test(text[at + word.length] ?? "")) return true;
  }
  return false;
}

function sitesWith(word) {
  if (/^#\d+$/.test(word)) return Uint8Array.from(sites.id, (id, site) => site && id === Number(word.slice(1)));
  lowered ??= data.texts.map((text) => text.toLowerCase());
  const hits = lowered.map((text) => holds(text, word)), columns = SEARCHED.map((field) => sites[field]);
  return Uint8Array.from(sites.id, (_, site) => columns.some((column) => hits[column[site]]));
}

// Spelling out every checksum is slow, so the first six digits are looked for as bits.
function checksumTest(digits, side) {
  const words = run[side].checksum, start = parseInt(digits.slice(0, 6), 16), last = 16 - digits.length;
  return (i) => {
    let high = words[2 * i + 1], low = words[2 * i];
    for (let n = 0; n <= last; n++) {
      if (high >>> 8 === start) return siteOf(i, side) && checksum(i, side).includes(digits);
      high = (high << 4) | (low >>> 28);
      low <<= 4;
    }
    return false;
  };
}

function wordTest(word) {
  const bySite = sitesWith(word), digits = /^(?:0x)?([0-9a-f]{6,16})$/.exec(word)?.[1];
  const ours = run.a.site, theirs = run.b.site ?? ours;
  const marked = data.marks.filter(([, label]) => label.toLowerCase().split(" ").includes(word)).map(([i]) => i);
  const others = digits ? SIDES.map((side) => checksumTest(digits, side)) : [];
  if (marked.length) others.push((i) => marked.includes(i));
  return (i) => bySite[ours[i]] || bySite[theirs[i]] || (others.length > 0 && others.some((test) => test(i)));
}

function momentTest(kind, value) {
  if (kind === "device") return (i) => rows.device[i] === Number(value);
  if (kind === "trip") {
    const trip = data.trips.indexOf(value);
    return (i) => rows.trip[i] === trip;
  }
  const inStep = new Uint8Array(HELD);
  executions.step.forEach((step, e) => step === Number(value) && inStep.fill(1, ...rowsOf(e)));
  return (i) => inStep[i];
}

function searchTests(search) {
  const tests = [];
  const rest = search.toLowerCase().replace(/(?<!\S)(step|device|trip) (\d[\d/]*)(?![^\s,])/g, (_, kind, value) => {
    tests.push(momentTest(kind, value));
    return "";
  });
  const words = rest.split(/\s+/).map((word) => word.replace(/,$|^·$/, "")).filter(Boolean);
  return [...tests, ...words.map(wordTest)];
}
